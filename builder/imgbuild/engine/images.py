"""What Docker's and Podman's descriptions of an image have in common."""

import operator
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from itertools import takewhile

from imgbuild import progress
from imgbuild.engine.model import ImageInfo
from imgbuild.errors import BadInput, SurroundingsError
from imgbuild.oci.model import Image, Json, Layer

_OWN = "localhost/imgbuild"


def handle_of(found: Json) -> str:
    return "sha256:" + str(found["Id"]).removeprefix("sha256:")


def is_image(found: Json | None, handle: str) -> bool:
    return found is not None and handle_of(found) == handle


def diff_ids_of(found: Json) -> tuple[str, ...]:
    return tuple(found["RootFS"].get("Layers") or ())


def platform_of(found: Json) -> str:
    return f"{found['Os']}/{found['Architecture']}"


def image_info(found: Json, image_id: str) -> ImageInfo:
    return ImageInfo(
        image_id, handle_of(found), platform_of(found), found["Config"] or {}, diff_ids_of(found)
    )


def check_reference(reference: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9\[][\w.:/@\[\]-]*", reference) or ".." in reference.split("/"):
        raise BadInput(
            f"{reference!r} is not the name of an image", "Write it as REPOSITORY:TAG, or give its ID."
        )


def absent(reference: str) -> SurroundingsError:
    return SurroundingsError(f"the engine has no image {reference}", "Build or pull it first.")


def beyond_chains(image: Image, chains: Iterable[Sequence[str]]) -> Sequence[Layer]:
    """Return the layers after the longest prefix that `image` shares with one of these lists of diff IDs."""
    wanted = [layer.diff_id for layer in image.layers]
    matches = (map(operator.eq, wanted, chain) for chain in chains)
    shared = max((sum(takewhile(bool, match)) for match in matches), default=0)
    return image.layers[shared:]


def unpacking(
    engine: str, layers: Sequence[Layer], *, counted: bool
) -> AbstractContextManager[progress.Advance]:
    """Show the progress of a load, which is `counted` if the bytes pass through this process."""
    if not layers:
        return nullcontext(lambda _: None)
    size = sum(blob.size for blob in {layer.blob for layer in layers})
    what = f"{len(layers)} layer{'s' if len(layers) > 1 else ''} ({progress.format_size(size)})"
    return progress.step(f"Unpacking {what} in {engine}", size if counted else None)


def send_lacking(image: Image, lacking: Sequence[Layer], send: Callable[[Sequence[Layer]], None]) -> None:
    """Send those layers, and if that fails, all. Another process may have removed the others."""
    if len(lacking) < len(image.layers):
        try:
            return send(lacking)
        except SurroundingsError as error:
            progress.say(f"Trying again, since {error.message}")
    return send(image.layers)


@contextmanager
def replacing(tag: str, look: Callable[[str], Json | None], remove: Callable[[str], None]) -> Iterator[None]:
    """Drop the image that loses its last name when the block moves one of imgbuild's own tags.

    That comes last, so the new image has by then taken over the layers that the two share.
    """
    before = look(tag) if tag.startswith(_OWN) else None
    yield
    drop_replaced(tag, before, look, remove)


def drop_replaced(
    tag: str, before: Json | None, look: Callable[[str], Json | None], remove: Callable[[str], None]
) -> None:
    after = look(handle_of(before)) if before and tag.startswith(_OWN) else None
    if after and not after.get("RepoTags"):
        pinned = [name for name in after.get("RepoDigests") or () if not name.startswith((_OWN, "moby-"))]
        if not pinned:
            # The engine refuses while a container or another image needs it.
            with suppress(SurroundingsError):
                remove(handle_of(after))
