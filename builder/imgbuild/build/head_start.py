"""Has the engine unpack an image's first layers while the later ones are still being made.

Unpacking is most of a first build, and an engine does it a layer at a time, with cores to spare.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import islice

from imgbuild import layers
from imgbuild.build.assemble import own_steps, python_key
from imgbuild.build.config import Step, stacked
from imgbuild.build.stages import Job
from imgbuild.build.wheels import layer_plan
from imgbuild.engine.jobs import load_checked
from imgbuild.engine.temporary import temporary_tag
from imgbuild.oci import Image

# Each load has a fixed cost, but a failed download is reported only between two loads.
_BATCH_BYTES = 200_000_000


class HeadStart:
    def __init__(self, job: Job, os_stage: Image) -> None:
        self._job = job
        self._os = os_stage
        self._loaded: list[Step] = []

    def __call__(self) -> bool:
        """Load the next batch of layers, and return whether one was ready."""
        job = self._job
        batch: list[Step] = []
        for step in islice(self._ready(), len(self._loaded), None):
            batch.append(step)
            if sum(layer.blob.size for _, layer in batch) >= _BATCH_BYTES:
                self._loaded += batch
                load_checked(job.engine, job.store, stacked(job.store, self._os, self._loaded), self._tag)
                return True
        return False

    def _ready(self) -> Iterator[Step]:
        """The image's layers, up to the first that is yet to be spliced or compiled."""
        store, python = self._job.store, python_key(self._job)
        for wheel in layer_plan(self._job.recipe.stack.wheels).own:
            if not (layer := layers.spliced(store, wheel)):
                return
            bytecode = layers.cached_bytecode(store, python, {wheel: layer})
            yield from own_steps(wheel, layer, (bytecode or {}).get(wheel))
            if bytecode is None:
                return

    @cached_property
    def _tag(self) -> str:
        return self._job.held.enter_context(temporary_tag(self._job.engine))
