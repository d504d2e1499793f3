"""An image that a Dockerfile built on one of imgbuild's, made ready for the gate."""

from dataclasses import dataclass

from imgbuild import probe, progress
from imgbuild.assembly.scripts import write_parcel
from imgbuild.cache.scratch import scratch_dir
from imgbuild.engine import Engine, Run
from imgbuild.errors import BadInput, Refused
from imgbuild.layers.joining import joined_image
from imgbuild.layers.venv import PYTHON
from imgbuild.oci import Image, Store
from imgbuild.paths import shipped
from imgbuild.publish import evidence
from imgbuild.recipe.folders import Files
from imgbuild.registry import Artifact

_FOLDER = ".imgbuild-contents"


@dataclass(frozen=True)
class Child:
    image: Image
    documents: dict[str, Artifact]


def read_child(name: str, reference: str, engine: Engine | None, store: Store) -> Child:
    """Copy the image into the cache, list what it holds, and probe it if it has no receipt."""
    found = engine.inspect(reference) if engine else None
    if not engine or not found:
        raise BadInput(
            f"{engine.describe() if engine else 'no engine'} has no image {reference}",
            "Build it with `docker build` or `podman build`. --engine chooses between the two.",
        )
    if "imgbuild.cuda" not in found.labels:
        raise Refused(
            f"{reference} is not built on an image of imgbuild's, so there is no stack to hold it to",
            "Start its last stage with `FROM localhost/imgbuild/NAME`. `imgbuild audit` checks any image.",
        )
    if not probe.receipts_for(found.id):
        probe.probe_image(engine, found.handle, name=reference)
    with progress.step(f"Listing what {reference} holds"):
        contents = _contents(engine, found.handle, reference)
    image = joined_image(store, engine.export(found.handle, store))
    return Child(image, evidence.child_documents(store, image, name, contents))


def _contents(engine: Engine, handle: str, reference: str) -> bytes:
    """The image's own inventory is its parent's, since nothing in a Dockerfile renews it."""
    templates = shipped("templates")
    files: Files = {
        it.name: it for it in (templates / "child/contents.py", templates / "tools/image/inventory.py")
    }
    with scratch_dir() as folder:
        write_parcel(folder / "files.tar", _FOLDER, files)
        run = Run([PYTHON, "-BE", f"/{_FOLDER}/contents.py"], user="0:0", send=folder / "files.tar")
        outcome = engine.run(handle, run)
    if outcome.status:
        raise Refused(
            f"cannot list what {reference} holds: {outcome.stderr.strip()[-300:]}",
            f"Its {PYTHON} and its package database must stay as the parent has them.",
        )
    return outcome.stdout.encode()
