"""Tiny wheels."""

import base64
import hashlib
import struct
import zipfile


def make_wheel(
    folder, name, version="1.0", files=None, *, requires=(), tag="py3-none-any", scripts=None, metadata=""
):
    """Write a valid wheel and return its path. `files` maps paths to text or bytes."""
    stem = f"{name.replace('-', '_')}-{version}"
    info = f"{stem}.dist-info"
    members = (
        {f"{name.replace('-', '_')}/__init__.py": f"VERSION = {version!r}\n"} if files is None else files
    )
    needs = "".join(f"Requires-Dist: {requirement}\n" for requirement in requires)
    members = {
        **members,
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}{metadata}",
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nGenerator: tests\nRoot-Is-Purelib: true\nTag: {tag}\n",
    }
    if scripts:
        lines = "".join(f"{script} = {target}\n" for script, target in scripts.items())
        members[f"{info}/entry_points.txt"] = f"[console_scripts]\n{lines}"
    contents = {path: data.encode() if isinstance(data, str) else data for path, data in members.items()}
    record = "".join(f"{path},sha256={_hash(data)},{len(data)}\n" for path, data in contents.items())
    contents[f"{info}/RECORD"] = f"{record}{info}/RECORD,,\n".encode()

    folder.mkdir(parents=True, exist_ok=True)
    wheel = folder / f"{stem}-{tag}.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for path, data in contents.items():
            member = zipfile.ZipInfo(path)
            member.external_attr = 0o100644 << 16
            archive.writestr(member, data, zipfile.ZIP_DEFLATED)
    return wheel


def _hash(data):
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()


def elf(links=(), opens=(), executable_stack=False, padding=0):
    """The bytes of a library, put together without a compiler."""
    strings = b"".join(name.encode() + b"\0" for name in ("", *links, *opens))
    table, address = 64 + 3 * 56 + padding, 0x400000
    entries = [(1, strings.index(name.encode())) for name in links] + [(5, address + table), (0, 0)]
    dynamic = b"".join(struct.pack("<qQ", *entry) for entry in entries)
    end = table + len(strings)
    segments = [
        (1, 4, 0, address, end),
        (2, 6, end, 0, len(dynamic)),
        (0x6474E551, 6 + executable_stack, 0, 0, 0),
    ]
    header = b"\x7fELF\x02\x01" + struct.pack("<26xQ14xHH6x", 64, 56, 3)
    return (
        header
        + b"".join(struct.pack("<IIQQ8xQ16x", *each) for each in segments)
        + bytes(padding)
        + strings
        + dynamic
    )


def fat_binary(containers):
    """The bytes of a .nv_fatbin section. Each container is a set of `Code`."""

    def entry(code):
        flags = {"": 0, "a": 1 << 20, "f": 1 << 21}[code.suffix]
        return struct.pack("<H2xIQ12xI8xQ16x", 1 if code.is_ptx else 2, 64, 8, code.sm, flags) + b"payload."

    bodies = [b"".join(map(entry, sorted(container))) for container in containers]
    return b"".join(struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(body)) + body for body in bodies)
