import struct
import tarfile

from hypothesis import example, given
from hypothesis import strategies as st

from imgbuild.image.normalising import normalise_layer
from imgbuild.oci.tars import header, header_bytes
from support.layers import contents, hard_link, member, symlink, tar_layer, unpacked

EPOCH = 1_600_000_000


def normalised(store, *members):
    return normalise_layer(store, tar_layer(store, *members), EPOCH)


@given(
    name=st.text("ab/ ~", min_size=1, max_size=120) | st.text(min_size=1, max_size=20),
    mode=st.integers(0, 0o7777),
    size=st.integers(0, 2 * 8**11),
    mtime=st.integers(-9, 2 * 8**11),
    uid=st.integers(0, 2 * 8**7),
)
@example("a" * 100, 0o7777, 8**11 - 1, 8**11 - 1, 8**7 - 1)
@example("a" * 101, 0, 0, 0, 0)
@example("a", 0, 8**11, 0, 0)
@example("a", 0, 0, -1, 0)
def test_a_compact_header_is_the_one_that_tarfile_writes(name, mode, size, mtime, uid):
    info = header(name, mode=mode, size=size, mtime=mtime, owner=(uid, 7))
    try:
        expected = info.tobuf(tarfile.USTAR_FORMAT, "ascii", "strict")
    except ValueError:
        expected = info.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")
    assert header_bytes(info, compact=True) == expected


def test_two_engines_at_two_times_give_one_layer(store):
    tidy = normalised(store, member("srv", mtime=EPOCH + 5), member("srv/a", b"1", mtime=EPOCH + 5))
    littered = normalised(
        store,
        *map(member, ["./", "./dev", "./etc", "./proc", "./run", "./run/secrets", "./sys"]),
        *(member(name, b"") for name in ["./etc/hosts", "./etc/resolv.conf", "./run/secrets/pip"]),
        member("./srv", mtime=EPOCH + 9.5, uname="root"),
        member(
            "./srv/a", b"1", mtime=EPOCH + 9, pax_headers={"atime": "7", "SCHILY.xattr.security.selinux": "x"}
        ),
    )

    assert littered == tidy


def test_the_folder_that_ldconfig_left_empty_goes(store):
    folders = [member("var"), member("var/cache"), member("var/cache/ldconfig", mode=0o700)]
    assert unpacked(store, normalised(store, member("made", b"1"), *folders)).keys() == {"made"}


def test_real_files_at_a_mount_point_stay(store):
    members = [
        member("etc"),
        member("etc/hosts", b"::1 x\n"),
        member("run", mode=0o700),
        member("run/secrets"),
    ]

    assert unpacked(store, normalised(store, *members)).keys() == {"etc", "etc/hosts", "run"}


def test_owners_modes_attributes_links_and_whiteouts_stay(store):
    attributes = {"SCHILY.xattr.security.capability": "\x01\x00\udc80"}
    long = "d" * 150
    found = unpacked(
        store,
        normalised(
            store,
            member("./ping", b"1", uid=3_000_000, gid=7, mode=0o4750, mtime=5, pax_headers=attributes),
            hard_link("./ping6", "./ping"),
            symlink(long, f"../{long}"),
            member("a/.wh.old", b""),
            member("b/.wh..wh..opq", b""),
        ),
    )

    ping = found["ping"][0]
    assert (ping.uid, ping.gid, ping.mode, ping.mtime) == (3_000_000, 7, 0o4750, 5)
    assert attributes.items() <= ping.pax_headers.items()
    assert found["ping6"][0].islnk() and found["ping6"][0].linkname == "ping"
    assert found[long][0].linkname == f"../{long}"
    assert {"a/.wh.old", "b/.wh..wh..opq"} <= found.keys()


def test_bytecode_stays_valid_when_its_source_is_clamped_and_stale_when_it_was(store):
    def bytecode(mtime):
        return b"magi" + struct.pack("<III", 0, mtime, 1) + b"code"

    layer = normalised(
        store,
        member("lib/__pycache__/a.cpython-311.pyc", bytecode(EPOCH + 5)),
        member("lib/__pycache__/b.cpython-311.pyc", bytecode(EPOCH + 1)),
        member("lib/a.py", b"1", mtime=EPOCH + 5),
        member("lib/b.py", b"1", mtime=EPOCH + 5),
    )

    assert contents(store, layer)["lib/__pycache__/a.cpython-311.pyc"] == bytecode(EPOCH)
    assert contents(store, layer)["lib/__pycache__/b.cpython-311.pyc"] == bytecode(EPOCH + 1)


def test_what_repeats_the_layers_below_is_dropped_and_nothing_else(store):
    files = {"same": b"1", "edited": b"1", "opened": b"1", "a.py": b"", "gone": b"", "fresh/again": b""}
    below = tar_layer(store, member("tmp"), member("fresh"), *(member(*it) for it in files.items()))
    layer = tar_layer(
        store,
        member("tmp", mtime=5),
        member("same", b"1", mtime=5),
        member("edited", b"2"),
        member("opened", b"1", mode=0o666),
        member("a.py", b"", mtime=5),
        *(member(name, b"") for name in (".wh.gone", ".wh.never", "new/.wh..wh..opq")),
        *(member(name, b"") for name in ("fresh/.wh..wh..opq", "fresh/again")),
    )
    kept = set(unpacked(store, normalise_layer(store, layer, 9, [below])))
    assert kept == {"edited", "opened", "a.py", ".wh.gone", "fresh/.wh..wh..opq", "fresh/again"}
