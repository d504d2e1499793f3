"""One row of the catalog for each spec. A published image speaks for itself; otherwise its lock does."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from imgbuild import render
from imgbuild.lock.model import Stack
from imgbuild.nvidia.gpus import gpu_architecture
from imgbuild.oci.store import Store
from imgbuild.publish import Evidence, Proof, remote_evidence, stored_receipts
from imgbuild.recipe.claims import claimed_gpus, newer_drivers
from imgbuild.registry import Reference, Repository, read_images
from imgbuild.solve import ensure_lock
from imgbuild.spec.model import Spec

State = Literal["gpu", "partly", "failed", "none"]


@dataclass(frozen=True)
class Entry:
    name: str
    description: str
    flavor: str
    platforms: tuple[str, ...]
    cuda: str
    cudnn: str | None
    python: str
    frameworks: dict[str, str]
    gpus: tuple[str, ...]
    driver: str
    size: int
    """What a pull downloads, or only the locked files if `size_is_exact` is false."""
    size_is_exact: bool
    state: State
    validation: str
    commands: tuple[str, ...]
    accepted: dict[str, str] = field(default_factory=dict)
    """The reason for each failure that the spec accepts."""
    gpu_drivers: dict[str, str] = field(default_factory=dict)
    """For the GPUs that need a newer one than `driver`."""


def catalog_entries(
    specs: Sequence[Spec], repository: Reference | None = None, *, local: bool = False
) -> list[Entry]:
    """Describe each spec for the catalog.

    With neither `repository` nor `local`, the result depends on the specs and locks alone.
    """
    specs = sorted(specs, key=lambda spec: spec.name)
    if repository is None:
        return [_built(spec) if local else _locked(spec) for spec in specs]
    with Repository(repository, cached=True) as client:
        published = client.in_parallel(lambda spec: _published(spec, client), specs)
    return [entry or _unpublished(spec, local) for spec, entry in zip(specs, published, strict=True)]


def _locked(spec: Spec) -> Entry:
    return _entry(spec, ensure_lock(spec, locked=True).platforms[spec.platforms[0]])


def _entry(spec: Spec, stack: Stack) -> Entry:
    return Entry(
        name=spec.name,
        description=spec.description,
        flavor=spec.flavor,
        platforms=spec.platforms,
        cuda=stack.cuda,
        cudnn=stack.cudnn,
        python=stack.python,
        frameworks=stack.frameworks,
        gpus=tuple(sorted(claimed_gpus(stack), key=lambda gpu: (len(gpu), gpu))),
        driver=stack.driver,
        size=stack.download_size,
        size_is_exact=False,
        state="none",
        validation="not validated",
        commands=(f"imgbuild pull {spec.name}", f"imgbuild build {spec.name}"),
        accepted=spec.accept,
        gpu_drivers=newer_drivers(stack),
    )


def _unpublished(spec: Spec, local: bool) -> Entry:
    entry = _built(spec) if local else _locked(spec)
    validation = entry.validation if entry.size_is_exact else "not published"
    return replace(entry, validation=validation, commands=(f"imgbuild build {spec.name}",))


def _built(spec: Spec) -> Entry:
    tags = (render.image_tag(spec.name, platform) for platform in spec.platforms)
    image = next(filter(None, map(Store().get, tags)), None)
    if image is None:
        return _locked(spec)
    evidence = Evidence(image, {}, stored_receipts(image))
    state, validation = _validation(evidence.proof(map(gpu_architecture, spec.tested_on)))
    return replace(
        _entry(spec, ensure_lock(spec, locked=True).platforms[image.platform]),
        size=evidence.size,
        size_is_exact=True,
        state=state,
        validation=f"built here: {validation}",
    )


def _published(spec: Spec, client: Repository) -> Entry | None:
    top = client.get_manifest(spec.name)
    if top is None:
        return None
    images = [remote.image for remote in read_images(client, top)]
    evidence = [remote_evidence(client, image) for image in images]
    verdicts = [_validation(item.proof()) for item in evidence]
    state, validation = min(
        verdicts, key=lambda verdict: ("failed", "none", "partly", "gpu").index(verdict[0])
    )
    first = evidence[0]
    return replace(
        _entry(spec, first.stack) if first.stack else _locked(spec),
        platforms=tuple(image.platform for image in images),
        size=first.size,
        size_is_exact=True,
        state=state,
        validation=validation,
        commands=(f"docker pull {client.reference.with_tag(spec.name)}",),
        accepted={name: why for item in evidence for name, why in item.proof().accepted.items()},
    )


def _validation(proof: Proof) -> tuple[State, str]:
    passed_on = f"passed on {', '.join(proof.passed_on)}"
    if proof.failures:
        return "failed", "a probe failed"
    if proof.objection(waive_gpu=True):
        return "none", "not validated"
    if not proof.missing:
        return "gpu", passed_on
    if proof.passed_on:
        return "partly", f"{passed_on}, not run on {', '.join(proof.missing)}"
    return "partly", "passed without a GPU"
