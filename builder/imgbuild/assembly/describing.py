"""Asks a source for its metadata while a lock is solved, before there is any image."""

from contextlib import ExitStack
from functools import partial

from imgbuild.assembly.jobs import load_builder
from imgbuild.assembly.sources import build_key, describe, failure
from imgbuild.assembly.workspace import Workspace
from imgbuild.cache.folders import Folder
from imgbuild.cache.sealed import read_sealed, sealed
from imgbuild.cache.usage import cache_in_use
from imgbuild.engine.discovery import EngineSource
from imgbuild.files import Json, write_atomic
from imgbuild.oci import Store
from imgbuild.recipe.model import Recipe
from imgbuild.recipe.sources import SourceBuild
from imgbuild.settings import read_settings


def description_of(build: SourceBuild, engines: EngineSource, is_last_try: bool) -> Json:
    """Return `requires`, and `metadata`. That is empty if the build must first be given those."""
    with cache_in_use(), ExitStack() as held:
        outer = Workspace(
            Recipe(build.owner, build.lock, build.platform), Store(), engines, held, read_settings()
        )
        work = outer.for_builder(build)
        path = Folder.SCANS.path() / f"{build_key(work, build)}-description.json"
        found = read_sealed(path) or describe(work, build, partial(load_builder, work, build))
    if not found["metadata"] and (is_last_try or not found["requires"]):
        raise failure(build, "reading the metadata of")
    if found["metadata"]:
        write_atomic(path, sealed(found))
    return found
