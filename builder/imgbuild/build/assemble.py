"""Stacks an image's layers from stable to volatile, and wires them together."""

import io
import json
import tarfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

from imgbuild import layers, progress
from imgbuild.build.background import Meanwhile, in_background
from imgbuild.build.config import Step, created_at, finished, runtime_config, stacked
from imgbuild.build.repeats import is_empty, without_repeats
from imgbuild.build.stages import Job, steps_image
from imgbuild.build.wheels import layer_plan
from imgbuild.engine import Run
from imgbuild.engine.jobs import layer_from_container
from imgbuild.lock.model import Wheel
from imgbuild.oci import Descriptor, Image, Layer, read_files
from imgbuild.scratch import scratch_dir

_WORK = ".imgbuild-wiring"
_FACTS = "/opt/imgbuild/facts.json"


@dataclass(frozen=True)
class Parts:
    """Everything in an image that may need the network."""

    os: Image
    wheels: Mapping[Wheel, Layer]
    nvcc: Layer | None
    packages: tuple[Layer, ...]
    cached: tuple[Descriptor, ...]
    """The blobs that these were found by, without which a build would make them again."""


def assemble(job: Job, parts: Parts, epoch: int | None, meanwhile: Meanwhile) -> Image:
    """Make the image in the store."""
    store, spec = job.store, job.recipe.spec
    created = created_at(parts.os.settings) if epoch is None else epoch
    # Every file written from here on is younger than the os stage, so each gets the same time.
    file_time = min(created, created_at(parts.os.settings))

    bytecode = _bytecode(job, parts, meanwhile)
    image = without_repeats(store, stacked(store, parts.os, list(_stack_steps(job, parts, bytecode))))
    stack = job.load(image)
    with progress.step("Wiring the loader"):
        wiring = layers.normalise_layer(store, _wiring_layer(job, stack), file_time)
        image = stacked(store, image, [("loader wiring", wiring)])

    if spec.user or spec.workdir or spec.copy or spec.run or spec.template:
        built = steps_image(job, image, parts.os)
        added = [
            layers.normalise_layer(store, layer, file_time) for layer in built.layers[len(image.layers) :]
        ]
        steps = [("a step of the spec", layer) for layer in added if not is_empty(store, layer)]
        image = without_repeats(store, stacked(store, image, steps))
        config = built.settings["config"]
    else:
        config = runtime_config(image.settings.get("config") or {}, job.recipe)

    return finished(store, image, config, _fact_labels(job, image) | job.recipe.own_labels, created)


def python_key(job: Job) -> str:
    """Bytecode is the same across a minor version's patch releases, and across bases."""
    return f"cpython {job.recipe.stack.python}"


def own_steps(wheel: Wheel, layer: Layer, bytecode: Layer | None) -> Iterator[Step]:
    yield f"{wheel.name} {wheel.version}", layer
    if bytecode:
        yield f"bytecode for {wheel.name}", bytecode


def _bytecode(job: Job, parts: Parts, meanwhile: Meanwhile) -> Mapping[Wheel, Layer]:
    python = python_key(job)
    cached = layers.cached_bytecode(job.store, python, parts.wheels)
    if cached is not None:
        return cached
    task = partial(layers.bytecode_layers, job.store, job.engine, job.load(parts.os), python, parts.wheels)
    return in_background([task], meanwhile)[0]


def _stack_steps(job: Job, parts: Parts, bytecode: Mapping[Wheel, Layer]) -> Iterator[Step]:
    plan = layer_plan(job.recipe.stack.wheels)
    for wheel in plan.own:
        yield from own_steps(wheel, parts.wheels[wheel], bytecode.get(wheel))
    if parts.nvcc:
        yield "nvcc from conda-forge", parts.nvcc
    for layer in parts.packages:
        yield f"apt-get install {' '.join(job.recipe.packages)}", layer
    for group in plan.groups:
        members = [layer for wheel in group for layer in (parts.wheels[wheel], bytecode.get(wheel)) if layer]
        yield ", ".join(f"{w.name} {w.version}" for w in group), layers.group_layers(job.store, members)


def _wiring_layer(job: Job, reference: str) -> Layer:
    """Run the Dockerfile's wiring script, which packs what it wrote: engines export only whole images."""
    with scratch_dir() as folder:
        with tarfile.open(folder / "wiring.tar", "w") as archive:
            for path, content in job.context.under("tools/image/", "image/").items():
                assert isinstance(content, bytes)
                member = tarfile.TarInfo(f"{_WORK}/{path}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
        result = f"/{_WORK}/layer.tar"
        command = ["/opt/venv/bin/python", "-BE", f"/{_WORK}/tools/image/wire.py", f"/{_WORK}/image", result]
        run = Run(command, send=folder / "wiring.tar")
        return layer_from_container(job.engine, job.store, reference, run, result, "wiring the loader")


def _fact_labels(job: Job, image: Image) -> dict[str, str]:
    """The labels that the Dockerfile takes from the lock, as read from the image's own files."""
    facts = json.loads(read_files(job.store, image, [_FACTS])[_FACTS])
    frameworks = [wheel.name for wheel in job.recipe.stack.wheels if wheel.role == "framework"]
    versions = facts["packages"]
    labels = {f"imgbuild.{key}": facts[key] for key in ("cuda", "cudnn", "python", "driver")} | {
        "imgbuild.gpus": ",".join(gpu for gpu, code in facts["gpus"].items() if code != "unsupported"),
        "imgbuild.frameworks": ",".join(
            f"{name}=={versions[name]}" for name in frameworks if name in versions
        ),
    }
    return {name: value for name, value in labels.items() if value}
