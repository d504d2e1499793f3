"""Finds out whether an engine can run another architecture's programs, by running the smallest one.

A list of binfmt handlers could not tell: it may be hidden, or be another machine's.
"""

import io
import struct
import tarfile

from imgbuild.engine.jobs import loaded
from imgbuild.engine.model import Engine, Run
from imgbuild.errors import SurroundingsError
from imgbuild.oci.store import Store
from imgbuild.platforms import AMD64, ARM64

# ELF's number for the machine, and its instructions for exit(0).
_PROGRAMS = {AMD64.name: (62, "31ffb83c0000000f05"), ARM64.name: (183, "000080d2a80b80d2010000d4")}
_START, _HEADERS = 0x400000, 120


def no_emulator(platform: str, engine: str) -> SurroundingsError:
    return SurroundingsError(
        f"there is no emulator for {platform}, so {engine} cannot run that image's programs",
        "Install one (Debian and Ubuntu: `apt-get install qemu-user-static binfmt-support`; GitHub Actions: "
        f"docker/setup-qemu-action), or use a {platform} machine.",
    )


def require_emulator(engine: Engine, platform: str) -> None:
    if platform == engine.native_platform() or platform not in _PROGRAMS:
        return
    store, program, tar = Store(), _program(*_PROGRAMS[platform]), io.BytesIO()
    with tarfile.open(fileobj=tar, mode="w") as archive:
        member = tarfile.TarInfo("exit")
        member.size, member.mode = len(program), 0o755
        archive.addfile(member, io.BytesIO(program))
    settings = {"os": "linux", "architecture": platform.partition("/")[2], "config": {}}
    with loaded(engine, store, store.put_image(settings, [store.put_tar([tar.getvalue()])])) as reference:
        try:
            failed = engine.run(reference, Run(["/exit"])).status != 0
        except SurroundingsError as error:
            if not (failed := "exec format error" in error.message.lower()):
                raise
    if failed:
        raise no_emulator(platform, engine.describe())


def _program(machine: int, instructions: str) -> bytes:
    code = bytes.fromhex(instructions)
    size = _HEADERS + len(code)
    header = struct.pack("<HHIQQQIHHHHHH", 2, machine, 1, _START + _HEADERS, 64, 0, 0, 64, 56, 1, 0, 0, 0)
    segment = struct.pack("<IIQQQQQQ", 1, 5, 0, _START, _START, size, size, 0x10000)
    return b"\x7fELF\x02\x01\x01".ljust(16, b"\0") + header + segment + code
