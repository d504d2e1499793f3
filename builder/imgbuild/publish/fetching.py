"""Brings a published image into an engine, always by digest."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from imgbuild import probe
from imgbuild.engine.emulation import require_emulator
from imgbuild.engine.model import Engine
from imgbuild.errors import BadInput, SurroundingsError
from imgbuild.oci.model import Image
from imgbuild.platforms import own_platform
from imgbuild.probe import Receipt
from imgbuild.progress import say, step, warn
from imgbuild.publish.evidence import receipt_artifact
from imgbuild.publish.names import find_reference
from imgbuild.publish.verifying import Verdict, choose_image, find_images
from imgbuild.registry import LoginNeeded, Reference, Repository, attach


def pull_release(verdict: Verdict, engine: Engine) -> None:
    reference = verdict.reference
    handle = _pull(reference, verdict.evidence.image, engine)
    if reference.tag:
        engine.tag(handle, str(reference.with_tag(reference.tag)))
    say(f"Pulled {reference} into {engine.describe()}")


def probe_reference(
    ref: Reference | str,
    engine: Engine,
    require_gpu: bool = False,
    *,
    platform: str | None = None,
    remove: bool = False,
    options: probe.ProbeOptions | None = None,
) -> Receipt:
    """Probe a staged or released image and attach the receipt, be it a pass or a failure.

    With `remove`, the engine does not keep the image, unless it had it before.
    """
    reference = find_reference(ref) if isinstance(ref, str) else ref
    with Repository(reference, cached=True) as repository:
        image = find_image(repository, reference, platform, own_platform())
    pinned = reference.with_digest(image.manifest.digest)
    require_emulator(engine, image.platform)
    options = replace(options or probe.ProbeOptions(), passed_before=True)
    with ExitStack() as stack:
        if remove and not (engine.inspect(image.id) or engine.inspect(image.manifest.digest)):
            stack.callback(engine.remove, str(pinned))
        handle = _pull(reference, image, engine)
        receipt = probe.probe_image(
            engine, handle, require_gpu=require_gpu, name=str(pinned), options=options
        )
    attach_receipts(reference, image, [receipt])
    return receipt


def find_image(repository: Repository, reference: Reference, platform: str | None, default: str) -> Image:
    image = choose_image(find_images(repository, reference)[1], platform or default)
    if platform and not f"{platform}/".startswith(f"{image.platform}/"):
        raise BadInput(f"{reference} has no image for {platform}", "`imgbuild verify` lists its platforms.")
    return image


def attach_receipts(reference: Reference, image: Image, receipts: Sequence[Receipt]) -> None:
    pinned = reference.with_digest(image.manifest.digest)
    # A runner that has lost its GPU says nothing about the image.
    telling = [receipt for receipt in receipts if not receipt.lacked_gpu]
    if len(telling) < len(receipts):
        warn(f"no GPU check ran, so no receipt was attached to {pinned}")
    if not telling:
        return
    try:
        with Repository(reference, push=True, cached=True) as repository:
            attach(repository, image.manifest, list(map(receipt_artifact, telling)))
    except LoginNeeded:
        warn(f"the receipt is kept here only: attaching it needs `docker login {reference.registry}`")
    except SurroundingsError as error:
        status = "passed" if all(it.status == "passed" for it in telling) else "failed"
        message = f"the probe {status}, but its receipt could not be attached: {error.message}"
        raise SurroundingsError(message, error.remedy) from None
    else:
        say(f"Attached {'the receipt' if len(telling) == 1 else f'{len(telling)} receipts'} to {pinned}")


def _pull(reference: Reference, image: Image, engine: Engine) -> str:
    pinned = str(reference.with_digest(image.manifest.digest))
    with step(f"Pulling {pinned}"):
        engine.pull(pinned)
    pulled = engine.inspect(pinned)
    if pulled is None or pulled.id != image.id:
        raise SurroundingsError(
            f"{engine.describe()} did not get the image {image.id} for {pinned}",
            "Check the engine's registry mirrors.",
        )
    return pulled.handle
