"""The catalog, as a Markdown table and as one HTML page that needs nothing else.

Each spec has a row. A published image speaks for itself; otherwise its lock does.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Literal

from packaging.version import Version

from imgbuild.check.gpus import ARCHITECTURES, gpu_number
from imgbuild.context import Context
from imgbuild.errors import BadInput, Refused
from imgbuild.fetch.claims import newer_drivers
from imgbuild.host.files import rewrite
from imgbuild.host.progress import format_size
from imgbuild.lock import Stack
from imgbuild.oci.reference import Reference, image_tag
from imgbuild.oci.repository import Repository, read_images
from imgbuild.oci.store import Store
from imgbuild.probe.gate import Proof, receipts_for
from imgbuild.project.bake import render_template
from imgbuild.publish.attachments import Attachments, read_attachments
from imgbuild.solve.update import ensure_lock
from imgbuild.spec.model import Spec

State = Literal["gpu", "partly", "failed", "none"]
_START, _END = "<!-- catalog:start -->", "<!-- catalog:end -->"
_HEADINGS = ("Image", "CUDA", "cuDNN", "Python", "Frameworks", "GPUs (sm)", "Driver", "Size", "Validation")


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
    specs: Sequence[Spec], context: Context, repository: Reference | None, *, local: bool
) -> list[Entry]:
    """Describe each spec for the catalog.

    With neither `repository` nor `local`, the result depends on the specs and locks alone.
    """
    specs = sorted(specs, key=lambda spec: spec.name)
    here = partial(_built, store=context.store) if local else _locked
    if repository is None:
        return list(map(here, specs))
    with context.repository(repository) as client:
        published = client.in_parallel(lambda spec: _published(spec, client), specs)
    return [entry or _unpublished(here(spec)) for spec, entry in zip(specs, published, strict=True)]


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
        gpus=tuple(sorted(stack.gpus, key=gpu_number)),
        driver=stack.driver,
        size=stack.download_size,
        size_is_exact=False,
        state="none",
        validation="not validated",
        commands=(f"imgbuild pull {spec.name}", f"imgbuild build {spec.name}"),
        accepted=spec.accept,
        gpu_drivers=newer_drivers(stack),
    )


def _unpublished(entry: Entry) -> Entry:
    validation = entry.validation if entry.size_is_exact else "not published"
    return replace(entry, validation=validation, commands=(f"imgbuild build {entry.name}",))


def _built(spec: Spec, store: Store) -> Entry:
    tags = (image_tag(spec.name, platform) for platform in spec.platforms)
    image = next(filter(None, map(store.get, tags)), None)
    if image is None:
        return _locked(spec)
    attachments = Attachments(image, {}, tuple(receipts_for(image.id)))
    state, validation = _validation(attachments.proof(spec))
    return replace(
        _entry(spec, ensure_lock(spec, locked=True).platforms[image.platform]),
        size=attachments.size,
        size_is_exact=True,
        state=state,
        validation=f"built here: {validation}",
    )


def _published(spec: Spec, client: Repository) -> Entry | None:
    top = client.get_manifest(spec.name)
    if top is None:
        return None
    images = read_images(client, top)
    attachments = [read_attachments(client, image) for image in images]
    verdicts = [_validation(item.proof()) for item in attachments]
    state, validation = min(
        verdicts, key=lambda verdict: ("failed", "none", "partly", "gpu").index(verdict[0])
    )
    first = attachments[0]
    return replace(
        _entry(spec, first.stack) if first.stack else _locked(spec),
        platforms=tuple(image.platform for image in images),
        size=first.size,
        size_is_exact=True,
        state=state,
        validation=validation,
        commands=(f"docker pull {client.reference.with_tag(spec.name)}",),
        accepted={name: why for item in attachments for name, why in item.proof().accepted.items()},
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


def write_catalog(entries: Sequence[Entry], folder: Path) -> list[Path]:
    pages = {folder / "catalog.md": markdown_table(entries), folder / "index.html": html_page(entries)}
    for path, text in pages.items():
        rewrite(path, text)
    return list(pages)


def markdown_table(entries: Sequence[Entry]) -> str:
    rows = [_HEADINGS, ("---",) * len(_HEADINGS)]
    rows += [
        (
            f"`{entry.name}`",
            entry.cuda,
            entry.cudnn or "none",
            entry.python,
            ", ".join(f"{name} {version}" for name, version in entry.frameworks.items()) or "none",
            _gpus(entry),
            f"≥ {_drivers(entry)}",
            _size(entry),
            "; ".join(
                [entry.validation, *(f"accepts {name}: {why}" for name, why in entry.accepted.items())]
            ),
        )
        for entry in entries
    ]
    # A published image's cells come from its registry.
    return "".join("| " + " | ".join(re.sub(r"[|<\[\n]", " ", cell) for cell in row) + " |\n" for row in rows)


def update_table(entries: Sequence[Entry], document: Path, *, check: bool = False) -> None:
    """Put the table between the document's two markers, or with `check` refuse if it is not there."""
    text = document.read_bytes().decode(errors="surrogateescape") if document.is_file() else ""
    before, start, rest = text.partition(_START)
    _, end, after = rest.partition(_END)
    if not (start and end):
        raise BadInput(f"{document} has no place for the table", f"Put the lines {_START} and {_END} in it.")
    wanted = f"{before}{start}\n{markdown_table(entries)}{end}{after}"
    if check and wanted != text:
        raise Refused(f"the table in {document} is out of date", f"Run `imgbuild catalog --into {document}`.")
    if wanted != text:
        rewrite(document, wanted.encode(errors="surrogateescape"))


def html_page(entries: Sequence[Entry]) -> str:
    gpus = sorted({gpu for entry in entries for gpu in entry.gpus}, key=gpu_number)
    cards = {row.name: ", ".join(row.cards.split(", ")[:4]) for row in ARCHITECTURES}
    lines = {".".join(entry.cuda.split(".")[:parts]) for entry in entries for parts in (1, 2)}
    return render_template(
        "catalog.html.j2",
        entries=entries,
        frameworks=sorted({name for entry in entries for name in entry.frameworks}),
        cuda_lines=sorted(lines, key=lambda line: (Version(line), len(line))),
        gpus={gpu: cards.get(gpu, "") for gpu in gpus},
        size=_size,
        gpu_list=_gpus,
        drivers=_drivers,
    )


def _gpus(entry: Entry) -> str:
    return " ".join(gpu.removeprefix("sm_") for gpu in entry.gpus)


def _drivers(entry: Entry) -> str:
    gpus = " ".join(gpu.removeprefix("sm_") for gpu in entry.gpu_drivers)
    return entry.driver + (f"; {max(entry.gpu_drivers.values())} for sm {gpus}" if gpus else "")


def _size(entry: Entry) -> str:
    return format_size(entry.size) + ("" if entry.size_is_exact else " + OS")
