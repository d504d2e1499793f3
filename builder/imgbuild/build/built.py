"""Finds a spec's built image, whether imgbuild made it or `docker build` did.

Images are tagged by the spec's name alone, so the tag may hold an older state of the spec, or the image of
another folder's spec of that name.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from imgbuild.build.unchanged import fetch_borrowed
from imgbuild.context import Context
from imgbuild.engine.attaching import RunOptions
from imgbuild.engine.failures import NOT_STARTED
from imgbuild.engine.gpus import HIDDEN, Devices
from imgbuild.engine.jobs import load_checked, loaded, require_emulator
from imgbuild.engine.model import Engine, ImageInfo, Run
from imgbuild.errors import BadInput, SurroundingsError
from imgbuild.host import progress
from imgbuild.host.cache import cache_in_use
from imgbuild.host.files import Json
from imgbuild.image.inputs import changed_inputs, describe_changes
from imgbuild.image.parcel import keep_parcel
from imgbuild.image.recipe import choose_platform
from imgbuild.image.root_folder import RootFolder
from imgbuild.oci.compression import in_gzip
from imgbuild.oci.export import export_layout
from imgbuild.oci.joining import joined_image
from imgbuild.oci.model import Descriptor, Image
from imgbuild.oci.records import built_key, decode_path, encode_path, read_record, update_record
from imgbuild.oci.reference import image_tag, image_tags
from imgbuild.oci.store import Store
from imgbuild.probe.images import probe_image, with_gpus_if_possible
from imgbuild.probe.model import ProbeOptions, Receipt
from imgbuild.spec.model import Spec


class NotBuilt(BadInput):
    def __init__(self, spec: Spec, namesake: str | None = None) -> None:
        self.namesake = namesake
        other = f": the image of that name was built from {namesake}" if namesake else ""
        super().__init__(
            f"{spec.name} has not been built{other}", f"Run `imgbuild build {spec.typed}` first."
        )


def note_built(
    store: Store, spec: Spec, image: Image, loaded: bool = True, replaces: str | None = None
) -> None:
    """Remember which spec file gave the image. Its path is no part of the image.

    `replaces` is the ID of the image that keeps the tag in the engine, as this one was not loaded.
    """
    facts = {} if loaded else {"unloaded": True, "replaces": None if replaces == image.id else replaces}
    path = encode_path(spec.path)
    store.write_note(built_key(spec.path, image.platform), image.manifest, {**facts, "path": path})
    update_record(store, image.config, path=path)


def built_image(spec: Spec, context: Context, platform: str | None = None) -> Image:
    """Return the image, in the cache. No engine is installed for this.

    If the engine has another that is as current, that one is copied there.
    """
    platform = choose_platform(spec, platform)
    store, tag = context.store, image_tag(spec.name, platform)
    with cache_in_use():
        fetch_borrowed(context, tag)
        keep_parcel(store, spec)
    try:
        engine = context.engine_if_present()
        in_engine = _inspect(engine, spec, platform, store) if engine else None
    except SurroundingsError:
        if store.get(tag) is None:
            raise
        in_engine = None
    found = _choose(spec, platform, store, in_engine)
    if isinstance(found, Image):
        return found
    if (image := store.get(tag)) and image.id == found.id:
        return image
    with cache_in_use(), progress.step(f"Reading {tag} from {context.engine.describe()}"):
        image = context.engine.export(found.handle, store)
        store.tag(tag, image)
    return image


def run_image(
    spec: Spec,
    context: Context,
    command: Sequence[str],
    platform: str | None = None,
    options: RunOptions | None = None,
) -> int:
    """Run `command` on this process's streams, with the GPU if there is one; return its exit status."""
    engine = context.engine
    with _in_engine(spec, context, platform) as reference:
        require_emulator(engine, choose_platform(spec, platform))
        options = options or RunOptions()

        def start(devices: Devices) -> int:
            hidden = () if devices else tuple(map("=".join, HIDDEN.items()))
            chosen = replace(options, devices=devices, env=(*hidden, *options.env))
            status = engine.attach(reference, command, gpu=bool(devices), options=chosen)
            if devices and status in NOT_STARTED:
                # This raises if the GPUs were the cause. Then the command has not run.
                engine.run(reference, Run(["true"], gpu=True, devices=devices))
            return status

        return with_gpus_if_possible(start, ProbeOptions(options.devices).devices_of(engine), False)[0]


def probe_built(
    spec: Spec,
    context: Context,
    platform: str | None,
    *,
    require_gpu: bool,
    options: ProbeOptions | None = None,
) -> Receipt:
    """Probe the image. One that was built without loading stays out of the engine."""
    platform, options = choose_platform(spec, platform), options or ProbeOptions()
    engine, store = context.engine, context.store
    tag, sandbox = image_tag(spec.name, platform), None
    keep_parcel(store, spec)
    with ExitStack() as held:
        if _own_note(store, spec, platform).get("unloaded") and not _inspect(engine, spec, platform, store):
            with cache_in_use():
                image = built_image(spec, context, platform)
                sandbox = RootFolder(context, held, gpus=options.devices != ()).showing(image)
                reference = image.id if sandbox else held.enter_context(loaded(engine, store, image))
            warn_if_stale(spec, image)
        else:
            reference = held.enter_context(_in_engine(spec, context, platform))
        return probe_image(sandbox or engine, reference, require_gpu=require_gpu, name=tag, options=options)


def export_image(spec: Spec, context: Context, folder: Path, platform: str | None = None) -> Image:
    store, tag = context.store, image_tag(spec.name, choose_platform(spec, platform))
    if tag not in store.tags():
        # Only an engine can have it, so one that does not work is the error.
        context.engine.describe()
    with cache_in_use():
        image = in_gzip(store, joined_image(store, built_image(spec, context, platform)))
        warn_if_stale(spec, image)
        export_layout(store, image, tag, folder)
    return image


def drop_image(name: str, context: Context, *, dry_run: bool = False) -> list[str]:
    """Untag a built image everywhere, so that the engine and `prune` may free it; return the tags."""
    engine, store = context.engine_if_present(), context.store
    tags = [tag for tag in image_tags(name) if tag in store.tags() or (engine and engine.inspect(tag))]
    if not tags:
        raise BadInput(f"there is no built image called {name}", "`imgbuild list` shows the names.")
    for tag in () if dry_run else tags:
        if engine:
            engine.remove(tag)
        store.untag(tag)
    return tags


@contextmanager
def _in_engine(spec: Spec, context: Context, platform: str | None) -> Iterator[str]:
    """Return a reference to the spec's image that no other process can move."""
    platform = choose_platform(spec, platform)
    engine, store, tag = context.engine, context.store, image_tag(spec.name, platform)
    with ExitStack() as held:
        with cache_in_use():
            in_engine = _inspect(engine, spec, platform, store)
            fetch_borrowed(context, tag, unless=in_engine.id if in_engine else None)
            found = _choose(spec, platform, store, in_engine)
            warn_if_stale(spec, found)
            if isinstance(found, ImageInfo):
                reference = found.handle
            else:
                reference = held.enter_context(loaded(engine, store, found))
                if in_engine is None:
                    load_checked(engine, store, found, tag)
        yield reference


def _inspect(engine: Engine, spec: Spec, platform: str, store: Store) -> ImageInfo | None:
    """Look the spec's tag up in the engine, where it counts unless a later build has passed it by."""
    found = engine.inspect(image_tag(spec.name, platform))
    return found if found and found.id != _own_note(store, spec, platform).get("replaces") else None


def _own_note(store: Store, spec: Spec, platform: str) -> Json:
    return store.read_note(built_key(spec.path, platform)) or {}


def _choose(spec: Spec, platform: str, store: Store, in_engine: ImageInfo | None) -> Image | ImageInfo:
    """Pick, of the images that this spec may have given, the first that is current, or else the first."""
    tagged, note = store.get(image_tag(spec.name, platform)), _own_note(store, spec, platform)
    # With no tag left, the image was dropped, and only waits for `prune`.
    own = store.whole_image(Descriptor.from_json(note)) if note and (tagged or in_engine) else None
    images: dict[str, Image | ImageInfo] = {}
    for found in (in_engine, tagged, own):
        if found:
            images.setdefault(found.id, found)
    namesakes = {id: _other_spec(store, spec, id) for id in images if not (own and id == own.id)}
    possible = [image for image in images.values() if not namesakes.get(image.id)]
    if len(possible) == len(images) == 1:
        return possible[0]
    # Another checkout of the same files is the same spec, if the lock can be compared too.
    for image in images.values() if spec.lock_path.exists() else possible:
        if changed_inputs(spec, image.labels) == []:
            return image
    if not possible:
        raise NotBuilt(spec, next(iter(namesakes.values()), None))
    return possible[0]


def _other_spec(store: Store, spec: Spec, image_id: str) -> str | None:
    """Return the file that the image was built from, if that is another and still exists."""
    record = read_record(store, image_id)
    path = decode_path(record["path"]) if "path" in record else spec.path
    return str(path) if path != spec.path and os.path.exists(path) else None


def warn_if_stale(spec: Spec, image: Image | ImageInfo) -> None:
    if changes := changed_inputs(spec, image.labels):
        progress.warn(
            f"the image of {spec.name} is not that of the spec as it stands:\n{describe_changes(changes)}\n"
            f"`imgbuild build {spec.typed}` brings it up to date."
        )
