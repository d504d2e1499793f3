"""Every layer is one gzip member, whatever streams it is made from."""

import gzip
import hashlib
import io
import random
import struct
import tarfile
import zlib
from pathlib import Path

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from imgbuild.context import Context
from imgbuild.fetch.binaries import Scan, store_scan
from imgbuild.host import deflate
from imgbuild.host.deflate import BadStream
from imgbuild.host.files import read_chunks
from imgbuild.image.splice import group_layers
from imgbuild.image.wheels import spliced
from imgbuild.oci.joining import joined_image, joined_layer
from imgbuild.oci.model import LAYER_GZIP, Layer, digest_of
from imgbuild.oci.store import DamagedLayer, Store
from support.layers import SETTINGS, locked, member, one_member, splice, tar_layer
from support.wheels import make_wheel

DEMO = Path(__file__).parent / "demo-1.0-py3-none-any.whl"
reusing_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])

texts = st.builds(
    lambda seed, size, letters: bytes(random.Random(seed).choices(range(letters), k=size)),
    st.integers(0, 999),
    st.sampled_from([0, 1, 30, 700, 70_000]),
    st.sampled_from([1, 5, 256]),
)


@st.composite
def streams(draw):
    """Raw DEFLATE with stored, fixed and dynamic blocks, and the empty ones that flushing leaves."""
    strategy = draw(st.sampled_from([zlib.Z_DEFAULT_STRATEGY, zlib.Z_FIXED, zlib.Z_HUFFMAN_ONLY]))
    deflater = zlib.compressobj(draw(st.sampled_from([0, 1, 9])), wbits=-15, memLevel=1, strategy=strategy)
    flushes = st.sampled_from([zlib.Z_NO_FLUSH, zlib.Z_BLOCK, zlib.Z_PARTIAL_FLUSH, zlib.Z_SYNC_FLUSH])
    parts = draw(st.lists(st.tuples(texts, flushes), max_size=3))
    packed = b"".join(deflater.compress(data) + deflater.flush(flush) for data, flush in parts)
    return packed + deflater.flush(), b"".join(data for data, _ in parts)


def gzipped(stream, data, header=deflate.GZIP_HEADER):
    return header + stream + struct.pack("<II", zlib.crc32(data), len(data) & 0xFFFFFFFF)


def split_layer(store, members, tar):
    return Layer(store.put(LAYER_GZIP, members), digest_of(tar))


def fixed_block(last, nine_bit_codes):
    """Ten bits, and nine for each byte: so one more byte moves the block's end by one bit."""
    return f"{last}10" + "110010000" * nine_bit_codes + "0000000"


@pytest.mark.parametrize("read_size", [1, 4096])
def test_a_last_block_may_start_and_end_at_any_bit(read_size):
    alignments = set()
    for before in range(8):
        for inside in range(8):
            first = fixed_block(0, before)
            bits = first + fixed_block(1, inside)
            alignments.add((len(first) % 8, len(bits) % 8))
            # What fills the last byte is of no meaning, and need not be zeros.
            stream = int((bits + "1" * (-len(bits) % 8))[::-1], 2).to_bytes((len(bits) + 7) // 8, "little")
            runs = [pair for _ in range(2) for pair in deflate.copied_run(io.BytesIO(stream), read_size)]
            blob = b"".join(packed for packed, _ in deflate.gzip_member(runs))
            assert one_member(blob) == zlib.decompress(stream, -15) * 2 == b"\x90" * (before + inside) * 2
    assert len(alignments) == 64


@given(stream=streams(), read_size=st.sampled_from([3, 17, 4096]), tail=st.binary())
def test_copying_finds_the_exact_end_of_a_stream(stream, read_size, tail):
    packed, data = stream
    source = io.BytesIO(b"ab" + packed + tail)
    source.seek(2)

    run, plain = map(b"".join, zip(*deflate.copied_run(source, read_size), strict=True))

    assert (source.read(), plain) == (tail, data)
    assert zlib.decompress(run + b"\x03\x00", -15) == data
    assert len(packed) <= len(run) <= len(packed) + 5


def test_a_stream_that_refers_to_bytes_before_its_start_is_refused():
    """Alone it is invalid. Joined, it would quietly copy from the file before it."""
    deflater = zlib.compressobj(wbits=-15, zdict=b"earlier text")
    with pytest.raises(BadStream, match="too far back"):
        list(deflate.copied_run(io.BytesIO(deflater.compress(b"earlier text") + deflater.flush())))


@reusing_fixtures
@given(st.lists(streams(), min_size=1, max_size=5))
@example([(b"\x03\x00", b""), (b"\x01\x00\x00\xff\xff", b""), (b"\x01\x01\x00\xfe\xffx", b"x")])
def test_any_members_join_into_one_that_zlib_and_tarfile_read_whole(store, files):
    members, tar = [], b""
    for number, (stream, data) in enumerate(files):
        header, padding = member(f"f{number}", data)[0].tobuf(), bytes(-len(data) % 512)
        members += [gzip.compress(header), gzipped(stream, data), gzip.compress(padding)]
        tar += header + data + padding
    split = split_layer(store, [*members, gzip.compress(bytes(1024))], tar + bytes(1024))

    joined = joined_layer(store, split)

    blob = store.read(joined.blob)
    assert (joined.diff_id, one_member(blob)) == (split.diff_id, tar + bytes(1024))
    with tarfile.open(fileobj=io.BytesIO(blob), mode="r|gz") as archive:
        assert [archive.extractfile(info).read() for info in archive] == [data for _, data in files]


def test_the_optional_fields_of_a_gzip_header_are_skipped(store):
    header = b"\x1f\x8b\x08\x1e\0\0\0\0\0\xff" + b"\x06\0SG\x02\0\x1f\x8b" + b"name\0" + b"\0"
    header += struct.pack("<H", zlib.crc32(header) & 0xFFFF)
    part = gzipped(zlib.compress(b"data", wbits=-15), b"data", header)

    joined = joined_layer(store, split_layer(store, [part, part, bytes(20)], b"datadata"))

    assert one_member(store.read(joined.blob)) == b"datadata"


@pytest.mark.extended
def test_a_layer_of_over_4_gib_is_read_to_its_end(store):
    piece, count = bytes(1 << 24), 257
    info, _ = member("large", b"")
    info.size = len(piece) * count
    ending = member("last", b"end")[0].tobuf() + b"end".ljust(512 + 1024, b"\0")
    deflater, diff = zlib.compressobj(wbits=-15), hashlib.sha256()
    crc = 0
    diff.update(info.tobuf())
    for _ in range(count):
        diff.update(piece)
        crc = zlib.crc32(piece, crc)
    diff.update(ending)
    # One stream holds the whole file, so its own size and its positions pass 32 bits too.
    stream = (deflater.compress(piece) + deflater.flush(zlib.Z_FULL_FLUSH)) * count + deflater.flush()
    large = deflate.GZIP_HEADER + stream + struct.pack("<II", crc, info.size & 0xFFFFFFFF)
    members = [gzip.compress(info.tobuf()), large, gzip.compress(ending)]

    joined = joined_layer(store, Layer(store.put(LAYER_GZIP, members), f"sha256:{diff.hexdigest()}"))

    blob, inflater = store.read(joined.blob), zlib.decompressobj(31)
    size = sum(len(inflater.decompress(blob[at : at + 256])) for at in range(0, len(blob), 256))
    assert (size, inflater.eof, inflater.unused_data) == (512 + info.size + len(ending), True, b"")
    with tarfile.open(fileobj=io.BytesIO(blob), mode="r|gz", bufsize=256) as archive:
        sizes = {it.name: sum(map(len, read_chunks(archive.extractfile(it)))) for it in archive}
    assert sizes == {"large": info.size, "last": 3}


def test_a_layer_of_one_member_keeps_its_blob(store):
    image = store.put_image(SETTINGS, [tar_layer(store, member("a", b"1"))])
    assert joined_image(store, image) == image


@pytest.mark.parametrize(
    "second", [gzip.compress(b"other"), gzip.compress(b"two")[:12]], ids=["other", "cut"]
)
def test_a_split_layer_that_is_not_its_tar_is_dropped(store, second):
    with pytest.raises(DamagedLayer):
        joined_layer(store, split_layer(store, [gzip.compress(b"one"), second], b"onetwo"))
    assert store.digests() == []


def test_a_layer_cached_in_format_1_becomes_the_blob_that_the_wheel_gives(store, tmp_path):
    fresh = splice(Store(tmp_path / "fresh"), DEMO)
    old = Layer(store.put(LAYER_GZIP, [DEMO.with_name("demo-format-1.tar.gz").read_bytes()]), fresh.diff_id)
    assert old.blob.digest == "sha256:03e58ca10a8a5f147efa8e7aa7b2762c1d28467682087794ce357ef1689f0643"
    store.remember(f"wheel 1 {locked(DEMO).sha256}", old)
    store_scan(locked(DEMO).sha256, Scan(libraries={}, binaries=[]))
    image = store.put_image(SETTINGS, [old])

    assert spliced(Context().store, locked(DEMO)) == store.recall(fresh.diff_id) == fresh
    assert (joined_image(store, image).id, joined_image(store, image).layers) == (image.id, (fresh,))
    assert group_layers(store, [old]).diff_id == group_layers(store, [fresh]).diff_id


def test_damage_beneath_the_file_system_does_not_reach_a_group(store, tmp_path, monkeypatch):
    layer = splice(store, make_wheel(tmp_path, "a", files={"a.txt": "x" * 99}))
    monkeypatch.setattr("imgbuild.oci.store._identity", lambda _: b"never changes")
    assert store.has(layer.blob)
    path = store.path(layer.blob.digest)
    path.write_bytes(path.read_bytes().replace(b"imgbuild\n", b"imgbuilt\n"))
    assert store.has(layer.blob)

    with pytest.raises(DamagedLayer):
        group_layers(store, [layer])
