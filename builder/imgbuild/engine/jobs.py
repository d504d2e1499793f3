"""Short jobs that any engine does for an image in the cache."""

import io
import struct
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from imgbuild.engine.model import Engine, ImageHost, Run, Sandbox
from imgbuild.engine.temporary import temporary_tag
from imgbuild.errors import SurroundingsError
from imgbuild.host.cache import scratch_dir
from imgbuild.host.files import read_chunks
from imgbuild.host.platforms import AMD64, ARM64
from imgbuild.oci.model import Image, Layer
from imgbuild.oci.store import DamagedLayer, Store


def load_checked(engine: ImageHost, store: Store, image: Image, tag: str) -> None:
    """Load an image. Damage that left a blob's size and times alone shows only when an engine rejects it."""
    try:
        engine.load(store, image, tag)
    except SurroundingsError as error:
        if store.verify(image):
            raise
        raise DamagedLayer from error


@contextmanager
def loaded(engine: ImageHost, store: Store, image: Image) -> Iterator[str]:
    with temporary_tag(engine) as tag:
        load_checked(engine, store, image, tag)
        yield tag


def layer_from_container(
    engine: Sandbox, store: Store, reference: str, run: Run, tar: str, what: str
) -> Layer:
    """Run a command as root, and keep the file `tar` that it writes as a layer."""
    return layer_and_output(engine, store, reference, run, tar, what)[0]


def layer_and_output(
    engine: Sandbox, store: Store, reference: str, run: Run, tar: str, what: str
) -> tuple[Layer, str]:
    with scratch_dir() as work:
        outcome = engine.run(reference, replace(run, user="0:0", receive=(tar, work / "received.tar")))
        if outcome.status:
            tail = "\n".join(f"  {line}" for line in (outcome.stdout + outcome.stderr).splitlines()[-15:])
            raise SurroundingsError(
                f"{what} failed in the container with status {outcome.status}\n{tail}",
                "Check the engine's free disk. Another platform's image also needs qemu-user-static.",
            )
        with tarfile.open(work / "received.tar") as received:
            stream = received.extractfile(received.getmembers()[0])
            assert stream is not None
            return store.put_tar(read_chunks(stream)), outcome.stdout


# Finds out whether an engine can run another architecture's programs, by running the smallest one.
#
# A list of binfmt handlers could not tell: it may be hidden, or be another machine's.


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
