import struct

from imgbuild.image.normalising import normalise_layer
from support.layers import contents, hard_link, member, symlink, tar_layer, unpacked

EPOCH = 1_600_000_000


def normalised(store, *members):
    return normalise_layer(store, tar_layer(store, *members), EPOCH)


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
