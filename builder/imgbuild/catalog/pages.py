"""The catalog as a Markdown table and as one HTML page that needs nothing else."""

import re
from collections.abc import Sequence
from pathlib import Path

from packaging.version import Version

from imgbuild.catalog.entries import Entry
from imgbuild.catalog.templating import render_template
from imgbuild.errors import BadInput, Refused
from imgbuild.files import rewrite
from imgbuild.nvidia.gpus import ARCHITECTURES
from imgbuild.progress import format_size

_START, _END = "<!-- catalog:start -->", "<!-- catalog:end -->"
_HEADINGS = ("Image", "CUDA", "cuDNN", "Python", "Frameworks", "GPUs (sm)", "Driver", "Size", "Validation")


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
    gpus = sorted({gpu for entry in entries for gpu in entry.gpus}, key=lambda gpu: (len(gpu), gpu))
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
