"""Has the engine unpack an image's first layers while the later ones are still being made.

Unpacking is most of a first build, and an engine does it a layer at a time, with cores to spare.
"""

from functools import cached_property
from itertools import accumulate

from imgbuild.assembly.jobs import cached_prefix
from imgbuild.assembly.workspace import Workspace
from imgbuild.engine.jobs import load_checked
from imgbuild.engine.temporary import temporary_tag
from imgbuild.recipe.part import Draft
from imgbuild.recipe.parts.system import OsStage

# Each load has a fixed cost, but a failed download is reported only between two loads.
BATCH_BYTES = 200_000_000


class EarlyUnpacking:
    def __init__(self, work: Workspace) -> None:
        self._work = work
        self._loaded = 0

    def __call__(self) -> bool:
        """Load the next batch of the layers that are ready, and return whether there was one."""
        work = self._work
        draft, _, whole = cached_prefix(work)
        waiting = draft.steps[self._loaded :] if OsStage.name in whole else []
        for count, size in enumerate(accumulate(step.layer.blob.size for step in waiting), 1):
            if size >= BATCH_BYTES:
                self._loaded += count
                image = work.image_of(Draft(draft.start, draft.steps[: self._loaded]))
                load_checked(work.engine, work.store, image, self._tag)
                return True
        return False

    @cached_property
    def _tag(self) -> str:
        return self._work.held.enter_context(temporary_tag(self._work.engine))
