"""The commands that describe specs and releases: show, diff and history."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from imgbuild.check.gpus import describe_gpus
from imgbuild.cli.options import (
    AsJson,
    Platform,
    Signatures,
    complete_names,
    is_published,
    parents,
    print_json,
    print_table,
)
from imgbuild.context import Context
from imgbuild.errors import BadInput
from imgbuild.fetch.claims import newer_drivers
from imgbuild.host.files import Json
from imgbuild.host.progress import format_size, printable
from imgbuild.lock import Stack
from imgbuild.publish.contents import Contents, published_contents, spec_contents, with_sizes
from imgbuild.publish.diffing import compare
from imgbuild.publish.history import read_history
from imgbuild.publish.references import find_reference, find_repository
from imgbuild.publish.signing import find_trust
from imgbuild.spec.finding import SUFFIXES, image_name
from imgbuild.spec.loading import load_spec

_LARGEST = 5
_HELP = "An image's name, a .yaml file, or a registry reference."


def show(
    target: Annotated[str, Argument(metavar="SPEC|REF", help=_HELP, autocompletion=complete_names)],
    *,
    offline: Annotated[
        bool, Option("--offline", help="Ask no index for the sizes of a spec that has not been built.")
    ] = False,
    signatures: Signatures,
    as_json: AsJson = False,
) -> None:
    context = Context(offline=offline)
    found = with_sizes(_contents(target, context, None, signatures), context)
    lock, spec, sizes = found.lock, found.spec, found.sizes()
    platforms = {it: lock.platforms[it] for it in (spec.all_platforms if spec else lock.platforms)}
    parent = str(lock.built_on) if lock.built_on else None
    if as_json:
        facts = {platform: _facts(stack) for platform, stack in platforms.items()}
        about = {"name": found.name, "description": found.rules.description, "flavor": found.rules.flavor}
        base = {"base": lock.base.reference, "base_digest": lock.base.digest, "parent": parent}
        locations = {name: it.location for name, it in spec.models.items()} if spec else {}
        more = {
            "reference": str(found.reference) if found.reference else None,
            "models": {locations.get(it.name, it.name): it.version for it in lock.models},
            "sizes": sizes,
            "platforms": facts,
        }
        print_json(about | base | facts[spec.platforms[0] if spec else found.platform] | more)
        return

    print(printable(found.name + (f": {found.rules.description}" if found.rules.description else "")))
    origin = [("Base", f"{lock.base.reference} ({lock.base.digest or 'no digest pinned'})")]
    origin += [(title, str(it)) for title, it in (("Parent", parent), ("Image", found.reference)) if it]
    for platform, stack in platforms.items():
        _print_stack(stack, [("Platform", platform), *origin], sizes if platform == found.platform else None)
    rows = [(it.name, it.version[:12], format_size(it.size), "model", it.license) for it in lock.models]
    _print_rows(rows)
    _print_rows(_other_sizes(sizes))
    if spec and not found.image:
        print(f"\nThe sizes of the OS packages and of the image show after `imgbuild build {spec.typed}`.")


def diff(
    old: Annotated[str, Argument(metavar="A", help=_HELP, autocompletion=complete_names)],
    new: Annotated[str, Argument(metavar="B", help="The same.", autocompletion=complete_names)],
    *,
    platform: Platform = None,
    signatures: Signatures,
    as_json: AsJson = False,
) -> None:
    context = Context()
    found = compare(*(_contents(it, context, platform, signatures) for it in (old, new)))
    print_json(found.to_json()) if as_json else print(found.markdown())


def history(
    target: Annotated[
        str,
        Argument(
            metavar="NAME|REF", help="An image's name, or any of its releases.", autocompletion=complete_names
        ),
    ],
    repository: Annotated[
        str | None,
        Option("--repository", "--to", metavar="REGISTRY/REPO", help="Default: IMGBUILD_REPOSITORY."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    name = image_name(Path(target).stem) if target.lower().endswith(SUFFIXES) else target
    is_bare = repository is not None and "/" not in name
    releases = read_history(
        find_reference(f"{find_repository(repository)}:{name}" if is_bare else name), Context()
    )
    if as_json:
        print_json(releases)
        return
    rows = [
        (it["created"][:16].replace("T", " "), it["digest"][:19], _receipts(it), " ".join(it["tags"]))
        for it in releases
    ]
    print_table([("RELEASED (UTC)", "DIGEST", "RECEIPTS", "TAGS"), *rows])


def _contents(target: str, context: Context, platform: str | None, signatures: Signatures) -> Contents:
    if is_published(target):
        if context.offline:
            raise BadInput(f"{target} is in a registry, which --offline forbids", "Drop that option.")
        return published_contents(find_reference(target), context, platform, find_trust(*signatures))
    return spec_contents(load_spec(target, parents(context)), context, platform)


def _receipts(release: Json) -> str:
    receipts = release["receipts"]
    status = "passed" if receipts and all(it["status"] == "passed" for it in receipts) else "not passed"
    gpus = ", ".join(dict.fromkeys(gpu for it in receipts for gpu in it["gpus"]))
    return printable(
        status + (f" on {gpus}" if gpus else "") + (", GPU waived" if release["gpu_waived"] else "")
    )


def _facts(stack: Stack) -> Json:
    return {
        "cuda": stack.cuda,
        "cudnn": stack.cudnn,
        "bundled_by": stack.bundled_by or None,
        "python": stack.python,
        "driver": stack.driver,
        "ptx_driver": stack.ptx_driver,
        "gpus": stack.gpus,
        "gpu_drivers": newer_drivers(stack),
        "download_size": stack.download_size,
        "packages": dict(sorted(stack.packages.items())),
        "sources": {
            it.name: it.model_dump(include={"kind", "sha256", "commit", "gpus"}) for it in stack.sources
        },
        "conda": {package.name: package.version for package in stack.conda},
        "system": stack.system,
    }


def _print_stack(stack: Stack, rows: list[tuple[str, str]], sizes: Json | None) -> None:
    ptx = f"{stack.ptx_driver} to compile PTX" if stack.ptx_driver else "the driver for PTX is not known"
    inside = f", inside {stack.bundled_by}" if stack.bundled_by else ""
    rows += [("CUDA", stack.cuda + inside), ("cuDNN", (stack.cudnn or "none") + inside)]
    rows += [("Python", stack.python)]
    rows += [("Driver", f"{stack.driver} or newer; {ptx}"), ("GPUs", describe_gpus(stack.gpus))]
    rows += [("Need that PTX", " ".join(newer_drivers(stack)))] if newer_drivers(stack) else []
    rows += [("Download", f"{format_size(stack.download_size)} in {len(stack.files)} files")]
    rows += [("OS packages", " ".join(stack.system))] if stack.system else []
    rows += [("Image size", f"{format_size(sizes['image'])} compressed")] if sizes and sizes["image"] else []
    _print_rows(rows)

    files = [
        (it.name, it.version, format_size(it.size), getattr(it, "role", "built from source"))
        for it in stack.files
    ]
    if not (sizes and any(it["unpacked"] for it in sizes["packages"])):
        _print_rows(files)
        return
    roles = {it.name: it.role for it in stack.wheels} | {it.name: "built from source" for it in stack.sources}
    packages = [
        (
            *(it["name"], it["version"], _size(it["download"]), roles.get(it["name"], "not locked")),
            *(_size(it["unpacked"]), _some(it["needed_by"])),
        )
        for it in sizes["packages"]
    ]
    conda = [(*row, "-", "") for row in files[len(files) - len(stack.conda) :]]
    _print_rows([("PACKAGE", "VERSION", "DOWNLOAD", "ROLE", "UNPACKED", "NEEDED BY"), *packages, *conda])


def _other_sizes(sizes: Json) -> list[tuple[str, ...]]:
    def largest(by_name: dict[str, int]) -> str:
        ranked = sorted(by_name, key=lambda name: -by_name[name])[:_LARGEST]
        return ", ".join(f"{name} {format_size(by_name[name])}" for name in ranked)

    system = {it["name"]: it["unpacked"] for it in sizes["os"] if it["unpacked"]}
    rows = [(f"{len(system)} OS packages", _size(sum(system.values())), largest(system))] if system else []
    rows += [
        (f"{it['files']} copied to {it['target']}", format_size(it["size"]), largest(it["largest"]))
        for it in sizes["copied"]
    ]
    return [*rows, *([("The spec's steps", _size(sizes["steps"]), "compressed")] if sizes["steps"] else [])]


def _size(size: int | None) -> str:
    return "-" if size is None else format_size(size)


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")


def _print_rows(rows: Sequence[Sequence[str]]) -> None:
    """A published image's text is someone else's."""
    if rows:
        print()
        print_table([list(map(printable, row)) for row in rows], "  ")
