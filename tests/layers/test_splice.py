import base64
import gzip
import hashlib
import io
import random
import stat
import struct
import tracemalloc
import zipfile
import zlib
from pathlib import Path

import installer
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from installer.destinations import SchemeDictionaryDestination
from installer.sources import WheelFile

from imgbuild.errors import Refused
from imgbuild.host import deflate
from imgbuild.host.tasks import run_tasks, stop_event
from imgbuild.image.splice import PYTHON, group_layers, scheme
from imgbuild.image.wheels import splice_wheel, spliced
from support.layers import SITE, contents, damage, locked, splice, unpacked
from support.wheels import make_wheel

INFO = "demo-1.0.dist-info"
METADATA = {
    f"{INFO}/METADATA": b"Metadata-Version: 2.1\nName: demo\nVersion: 1.0\n",
    f"{INFO}/WHEEL": b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\n",
}
EVERY_KIND = {
    "demo/__init__.py": b"def main():\n    print('hello')\n",
    "demo/empty": b"",
    "demo/tool.sh": b"#!/bin/sh\n",
    'demo/a, "quoted" é.txt': b"x" * 512,
    f"demo/{'deep/' * 20}file": b"ustar prefix",
    f"demo/{'n' * 200}": b"pax",
    "demo-1.0.data/scripts/rewritten.sh": b"#!python -u\nprint(1)\n",
    "demo-1.0.data/scripts/native": b"\x7fELF",
    "demo-1.0.data/headers/demo.h": b"int demo;\n",
    "demo-1.0.data/data/share/demo.1": b".TH\n",
    "demo-1.0.data/platlib/fast.so": b"\x7fELF",
    "demo-1.0.data/purelib/pure.py": b"",
    f"{INFO}/entry_points.txt": b"[console_scripts]\ndemo = demo:main\n[gui_scripts]\nshow = demo:a.b [x]\n",
}
reusing_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


class Pipe(io.BytesIO):
    """zipfile writes data descriptors where it cannot seek."""

    def seek(self, *_):
        raise OSError


def row(name, data, algorithm="sha256"):
    value = base64.urlsafe_b64encode(hashlib.new(algorithm, data).digest()).rstrip(b"=").decode()
    return '"{}",{}={},{}\n'.format(name.replace('"', '""'), algorithm, value, len(data))


def wheel(folder, files, *, rows=None, method=zipfile.ZIP_DEFLATED, level=6, zip64=False, piped=False):
    """`rows` replaces RECORD's lines for `files`. Names that end in .sh are executable."""
    rows = "".join(row(*item) for item in files.items()) if rows is None else rows
    metadata = {name: data for name, data in METADATA.items() if name not in files}
    record = rows + "".join(row(*item) for item in metadata.items()) + f"{INFO}/RECORD,,\n"
    buffer = Pipe() if piped else io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in {**files, **metadata, f"{INFO}/RECORD": record.encode()}.items():
            info = zipfile.ZipInfo(name)
            info.external_attr = (0o100775 if name.endswith(".sh") else 0o100600) << 16
            info.compress_type, info._compresslevel = method, level
            with archive.open(info, "w", force_zip64=zip64) as stream:
                stream.write(data)
    path = folder / "demo-1.0-py3-none-any.whl"
    path.write_bytes(buffer.getvalue())
    return path


def patch_directory(path, offset, layout, change):
    """Change one field of the first member's entry in the central directory."""
    data = bytearray(path.read_bytes())
    at = data.index(b"PK\x01\x02") + offset
    struct.pack_into(layout, data, at, change(*struct.unpack_from(layout, data, at)))
    path.write_bytes(data)
    return path


def assert_refused(store, path, reason):
    with pytest.raises(Refused, match=reason) as caught:
        splice(store, path)
    assert path.name in caught.value.message
    assert store.digests() == []
    assert list((store.root / "incoming").iterdir()) == []


def test_the_layer_is_what_installer_installs(store, tmp_path):
    path, root = wheel(tmp_path, EVERY_KIND), tmp_path / "root"
    destination = SchemeDictionaryDestination(scheme("demo"), PYTHON, "posix", destdir=str(root))
    with WheelFile.open(path) as source:
        installer.install(source, destination, {"INSTALLER": b"imgbuild\n"})
    # purelib and platlib are one folder, which installer does not notice.
    record = root / SITE / INFO / "RECORD"
    record.write_bytes(record.read_bytes().replace(b"\n./", b"\n"))
    expected = {
        str(file.relative_to(root)): (
            0o755 if file.stat().st_mode & stat.S_IXUSR else 0o644,
            file.read_bytes() if file.is_file() else None,
        )
        for file in root.rglob("*")
    }

    found = unpacked(store, splice(store, path))

    assert {name: (info.mode, data) for name, (info, data) in found.items()} == expected
    assert {(info.uid, info.gid, info.mtime) for info, _ in found.values()} == {(0, 0, 315619200)}
    assert found["opt/venv/bin/rewritten.sh"][1] == b"#!/opt/venv/bin/python\nprint(1)\n"
    assert "opt/venv/include/site/python/demo/demo.h" in found


def test_the_digests_are_the_same_everywhere(store):
    """If this must change, raise splice.FORMAT: every registry will be sent every wheel again."""
    layer = splice(store, Path(__file__).parent / "demo-1.0-py3-none-any.whl")

    assert layer.blob.digest == "sha256:0b852079f5b4d5f236c68a3fb099aef989d0eaa9210ce4b24530267f004c6ed4"
    assert layer.diff_id == "sha256:94adf254d3dc93e778c115ad94f1af29f21dca4567f157a5292d342cfa6a54a4"


def test_a_stream_is_copied_and_not_compressed_again(store, tmp_path):
    data = b"".join(b"%d\n" % number for number in range(50_000))
    layer = splice(store, wheel(tmp_path, {"demo/numbers": data}, level=1))

    stream, blob = zlib.compress(data, 1, wbits=-15), store.path(layer.blob.digest).read_bytes()
    copy = blob[blob.index(stream[:100]) :][: len(stream)]
    # Only the bit that marked the last block is cleared.
    assert (int.from_bytes(copy) ^ int.from_bytes(stream)).bit_count() == 1


names = st.lists(st.text("abé 語,.", min_size=1, max_size=60).map("x{}".format), min_size=1, max_size=4)
sizes = st.sampled_from([0, 1, 511, 512, 513, 65535, 65536, deflate.CHUNK - 5, deflate.CHUNK + 1])
bodies = st.binary() | st.builds(
    lambda size, noisy: random.Random(size).randbytes(size) if noisy else bytes(size * 5),
    sizes,
    st.booleans(),
)


@reusing_fixtures
@given(
    files=st.dictionaries(names.map(lambda parts: "/".join(parts) + ".f"), bodies, max_size=5),
    method=st.sampled_from([zipfile.ZIP_DEFLATED] * 3 + [zipfile.ZIP_STORED, zipfile.ZIP_BZIP2]),
    level=st.sampled_from([0, 1, 9]),
    zip64=st.booleans(),
    piped=st.booleans(),
)
def test_any_archive_comes_back_through_gzip_and_tarfile(store, tmp_path, files, method, level, zip64, piped):
    level = level if method == zipfile.ZIP_DEFLATED else 1
    layer = splice(store, wheel(tmp_path, files, method=method, level=level, zip64=zip64, piped=piped))

    found = contents(store, layer)
    assert {name: data for name, data in found.items() if INFO not in name} == {
        f"{SITE}/{name}": data for name, data in files.items()
    }
    assert contents(store, group_layers(store, [layer])) == found


def test_a_zip64_central_directory_is_read(store, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(zipfile, "ZIP64_LIMIT", 10)
        path = wheel(tmp_path, {"a": b"a" * 99, "b": b"b" * 99}, zip64=True)
    assert b"PK\x06\x06" in path.read_bytes()

    assert contents(store, splice(store, path))[f"{SITE}/b"] == b"b" * 99


def test_every_run_of_zeros_and_every_byte_is_encoded():
    for count in range(1100):
        data = bytes([count % 256]) + bytes(count) + b"\xff"
        assert zlib.decompress(deflate.sparse_run(data) + b"\x03\x00", -15) == data


def test_a_file_costs_under_300_bytes_beyond_its_stream(store, tmp_path):
    path = wheel(tmp_path, {f"demo/include/ATen/ops/operator_{number}.h": b"x" for number in range(500)})

    assert splice(store, path).blob.size < 500 * 300


def test_memory_does_not_grow_with_a_file(store, tmp_path):
    path = wheel(tmp_path, {"demo/zeros": bytes(60_000_000)}, level=1)
    tracemalloc.start()
    try:
        splice(store, path)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert peak < 10_000_000


def test_data_goes_where_the_links_of_the_venv_lead(store, tmp_path):
    files = {"demo-1.0.data/data/lib64/a.so": b"a", "Demo-1.0.data/data/lib/python3.11/site-packages/b": b"b"}

    found = unpacked(store, splice(store, wheel(tmp_path, files)))

    assert {"opt/venv/lib/a.so", f"{SITE}/b"} <= found.keys()
    assert not [name for name in found if "lib64" in name or "python3" in name]


def test_a_wheels_own_bytecode_and_installer_file_are_left_out(store, tmp_path):
    files = {"demo/__pycache__/a.cpython-311.pyc": b"?", f"{INFO}/INSTALLER": b"other\n"}

    found = contents(store, splice(store, wheel(tmp_path, files)))

    assert not [name for name in found if name.endswith(".pyc")]
    assert found[f"{SITE}/{INFO}/INSTALLER"] == b"imgbuild\n"


@pytest.mark.parametrize(
    "rows", [row("a", b"1", "sha512"), f"a,sha256={hashlib.sha256(b'1').hexdigest()},\n\n"]
)
def test_other_spellings_of_a_right_hash_are_accepted(store, tmp_path, rows):
    found = contents(store, splice(store, wheel(tmp_path, {"a": b"1"}, rows=rows)))

    assert row("a", b"1").replace('"', "").encode() in found[f"{SITE}/{INFO}/RECORD"]


def test_metadata_that_was_edited_after_the_build_is_recorded_as_it_is(store, tmp_path):
    name, text = f"{INFO}/METADATA", b"Name: demo\nVersion: 1.0\n"
    stale = row(name, text.replace(b"1.0", b"1.0+cu102"))
    found = contents(store, splice(store, wheel(tmp_path, {name: text}, rows=stale)))

    assert row(name, text).replace('"', "").encode() in found[f"{SITE}/{INFO}/RECORD"]


@pytest.mark.parametrize(
    ("files", "rows", "reason"),
    [
        ({"../a": b"1"}, None, "leaves the folder"),
        ({"/etc/a": b"1"}, None, "leaves the folder"),
        ({"demo-1.0.data/data/../../a": b"1"}, None, "leaves the folder"),
        ({f"{INFO}/entry_points.txt": b"[console_scripts]\n../a = b:c\n"}, None, "leaves the folder"),
        ({f"{INFO}/entry_points.txt": b"[console_scripts]\na = b\n"}, None, "module:function"),
        ({".wh.pip": b""}, None, "whiteout"),
        ({"demo-1.0.data/scripts/python": b"1"}, None, "belongs to the virtual environment"),
        ({"demo-1.0.data/data/lib64": b"1"}, None, "belongs to the virtual environment"),
        ({"demo-1.0.data/other/a": b"1"}, None, "none of the .data folders"),
        ({"a": b"1", "demo-1.0.data/purelib/a": b"2"}, None, "both be installed"),
        ({"a": b"1", "a/b": b"2"}, None, "both a file and a folder"),
        ({"other-1.dist-info/METADATA": b""}, None, "one .dist-info"),
        ({f"{INFO}/WHEEL": b"Wheel-Version: 2.0\n"}, None, "Wheel-Version is 2.0"),
        ({"a": b"1"}, row("a", b"2"), "'a': its content differs"),
        ({"a": b""}, row("a", b"2").replace(",1\n", ",0\n"), "'a': its content differs"),
        ({"a": b"1"}, row("a", b"12"), "has 1 bytes, not 2"),
        ({"a": b"1"}, "", "'a' is not listed"),
        ({"a": b"1"}, "a,,\n", "'a' is not listed with a hash"),
        ({"a": b"1"}, "a,rot13=n,1\n", "unknown kind of hash"),
        ({"a": b"1"}, "a\n", "not a path, a hash and a size"),
        ({}, row("a", b"1"), "not in the wheel"),
    ],
)
def test_a_bad_wheel_is_refused(store, tmp_path, files, rows, reason):
    assert_refused(store, wheel(tmp_path, files, rows=rows), reason)


@pytest.mark.parametrize(
    ("offset", "layout", "change", "reason"),
    [
        (8, "<H", lambda flags: flags | 1, "encrypted"),
        (10, "<H", lambda _: 9, "compression method 9"),
        (20, "<I", lambda size: size + 4, "other bytes follow"),
        (20, "<I", lambda size: size - 4, "ends early"),
        (24, "<I", lambda size: size - 1, "its size is not"),
        (24, "<I", lambda size: size + 1, "its size is not"),
        (42, "<I", lambda start: start + 1, "local header"),
        (46, "c", lambda _: b"b", "holds 'b' twice"),
    ],
)
def test_a_bad_archive_is_refused(store, tmp_path, offset, layout, change, reason):
    files = {"a": b"some text " * 20, "b": b"1"}
    rows = row("a", files["a"]).replace(",200\n", ",\n") + row("b", b"1")

    assert_refused(store, patch_directory(wheel(tmp_path, files, rows=rows), offset, layout, change), reason)


def test_a_changed_byte_is_refused_or_changes_no_file(store, tmp_path):
    path = wheel(tmp_path, {"demo/a.py": b"print('hello')\n" * 9, "demo-1.0.data/scripts/b": b"#!python\n"})
    whole, expected = path.read_bytes(), contents(store, splice(store, path))
    refused = 0
    positions = range(0, len(whole), 3)
    for position in positions:
        path.write_bytes(whole[:position] + bytes([whole[position] ^ 0x85]) + whole[position + 1 :])
        try:
            assert contents(store, splice(store, path)) == expected
        except Refused:
            refused += 1

    assert refused > len(positions) / 2


def test_an_interrupted_splice_leaves_nothing(store, tmp_path):
    path = make_wheel(tmp_path, "demo")

    def interrupted(_):
        stop_event().set()
        with pytest.raises(KeyboardInterrupt):
            splice_wheel(store, locked(path), path)

    run_tasks(interrupted, [None], 1)
    assert store.digests() == []


def test_a_damaged_layer_is_made_again(store, tmp_path):
    path = make_wheel(tmp_path, "demo")
    layer = splice(store, path)
    assert spliced(store, locked(path)) == layer

    damage(store.path(layer.blob.digest))

    assert spliced(store, locked(path)) is None
    assert splice(store, path) == layer
    assert f"{SITE}/demo/__init__.py" in contents(store, layer)


def test_an_engines_copy_does_not_displace_the_spliced_blob(store, tmp_path):
    layer = splice(store, make_wheel(tmp_path, "demo"))

    assert store.put_tar([gzip.decompress(store.path(layer.blob.digest).read_bytes())]) == layer
    assert store.recall(layer.diff_id) == layer
