"""The commands lock and show."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from imgbuild.cli.options import AllOption, Database, JsonOption, SpecArgument, SpecsArgument, chosen_specs
from imgbuild.cli.output import print_json, print_table
from imgbuild.errors import BadInput, Refused

if TYPE_CHECKING:
    from imgbuild.lock import Stack
    from imgbuild.solve.update import Outcome
    from imgbuild.spec.model import Spec

commands = typer.Typer()


@commands.command()
def lock(
    names: SpecsArgument = None,
    everything: AllOption = False,
    check: Annotated[
        bool, typer.Option("--check", help="Write nothing; fail if a lock is out of date. Needs no network.")
    ] = False,
    upgrade: Annotated[bool, typer.Option("--upgrade", "-U", help="Move every pin that may move.")] = False,
    packages: Annotated[
        list[str] | None,
        typer.Option(
            "--upgrade-package",
            "-P",
            metavar="NAME",
            help="Move one package, or cudnn, nccl, cuda, nvcc, python or base. May be repeated.",
        ),
    ] = None,
    as_json: JsonOption = False,
    vulnerable: Annotated[
        bool, typer.Option("--upgrade-vulnerable", help="Take the fixes for known vulnerabilities that fit.")
    ] = False,
    database: Database = None,
) -> None:
    """Solve specs, and write NAME.lock beside each."""
    from imgbuild.solve.pins import Upgrade
    from imgbuild.solve.update import update_locks

    if check and (upgrade or packages or vulnerable):
        raise BadInput("--check changes nothing, so it cannot upgrade", "Run the two one after the other.")
    if vulnerable and (upgrade or packages):
        raise BadInput("--upgrade-vulnerable moves nothing else", "Run the two one after the other.")
    if database is not None and not vulnerable:
        raise BadInput("--database is for --upgrade-vulnerable", "Pass that too.")
    specs = chosen_specs(names, everything)
    if vulnerable:
        _upgrade_vulnerable(specs, database, as_json)
        return
    if check:
        _check(specs, as_json)
        return

    reports = []
    try:
        for spec, outcome in update_locks(specs, Upgrade(upgrade, tuple(packages or ()))):
            reports.append(_report(spec, outcome))
            if not as_json:
                _print_outcome(spec, outcome)
    finally:
        if as_json and reports:
            print_json(reports)


def _upgrade_vulnerable(specs: "Sequence[Spec]", database: str | None, as_json: bool) -> None:
    from imgbuild.advisories.fixes import upgrade_vulnerable
    from imgbuild.advisories.scanning import find_database
    from imgbuild.cli.security import print_finding

    reports = []
    for spec in sorted(specs, key=lambda spec: len(spec.ancestors)):
        outcome, left = upgrade_vulnerable(spec, find_database(database))
        reports.append(_report(spec, outcome) | {"vulnerable": [it.model_dump(mode="json") for it in left]})
        if not as_json:
            _print_outcome(spec, outcome)
            for finding in left:
                print_finding(finding, "  ")
    if as_json:
        print_json(reports)
    else:
        print("OS packages are not locked. `imgbuild build --refresh-os` takes their fixes.")


def _check(specs: "Sequence[Spec]", as_json: bool) -> None:
    from imgbuild.solve.pins import lock_status

    found = [(spec.name, lock_status(spec)) for spec in specs]
    if as_json:
        print_json(
            [
                {"name": name, "status": each.state, "changes": list(map(asdict, each.changes))}
                for name, each in found
            ]
        )
    else:
        print("\n".join(str(status) for _, status in found))
    if drifted := [name for name, status in found if status.state != "current"]:
        raise Refused(f"out of date: {', '.join(drifted)}", "Run the same command without --check.")


def _report(spec: "Spec", outcome: "Outcome") -> dict[str, Any]:
    return {
        "name": spec.name,
        "status": outcome.state,
        "path": str(spec.lock_path),
        "changes": list(map(asdict, outcome.changes)),
        "held": list(map(asdict, outcome.holds)),
    }


def _print_outcome(spec: "Spec", outcome: "Outcome") -> None:
    stack = outcome.lock.platforms[spec.platforms[0]]
    versions = f"CUDA {stack.cuda}, cuDNN {stack.cudnn or 'none'}, Python {stack.python}"
    lines = [f"{spec.name}: {outcome.state} ({versions}, {len(stack.files)} files)"]
    print("\n".join([*lines, *(f"  {each}" for each in (*outcome.changes, *outcome.holds))]), flush=True)


@commands.command()
def show(name: SpecArgument, as_json: JsonOption = False) -> None:
    """One image's resolved stack."""
    from imgbuild.solve.update import ensure_lock
    from imgbuild.spec.loading import load_spec

    spec = load_spec(name)
    found = ensure_lock(spec)
    if as_json:
        platforms = {platform: _facts(found.platforms[platform]) for platform in spec.all_platforms}
        about = {"name": spec.name, "description": spec.description, "flavor": spec.flavor}
        base = {"base": found.base.reference, "base_digest": found.base.digest}
        print_json(about | base | platforms[spec.platforms[0]] | {"platforms": platforms})
        return

    print(spec.name + (f": {spec.description}" if spec.description else ""))
    for platform in spec.all_platforms:
        base_text = f"{found.base.reference} ({found.base.digest or 'no digest pinned'})"
        _print_stack(found.platforms[platform], [("Platform", platform), ("Base", base_text)])


def _facts(stack: "Stack") -> dict[str, Any]:
    from imgbuild.fetch.claims import claimed_gpus, newer_drivers

    return {
        "cuda": stack.cuda,
        "cudnn": stack.cudnn,
        "python": stack.python,
        "driver": stack.driver,
        "ptx_driver": stack.ptx_driver,
        "gpus": claimed_gpus(stack),
        "gpu_drivers": newer_drivers(stack),
        "download_size": stack.download_size,
        "packages": dict(sorted(stack.packages.items())),
        "sources": {
            it.name: it.model_dump(include={"kind", "sha256", "commit", "gpus"}) for it in stack.sources
        },
        "conda": {package.name: package.version for package in stack.conda},
        "system": stack.system,
    }


def _print_stack(stack: "Stack", rows: list[tuple[str, str]]) -> None:
    from imgbuild.check.gpus import describe_gpus
    from imgbuild.fetch.claims import claimed_gpus, newer_drivers
    from imgbuild.host.progress import format_size

    ptx = f"{stack.ptx_driver} to compile PTX" if stack.ptx_driver else "the driver for PTX is not known"
    rows += [("CUDA", stack.cuda), ("cuDNN", stack.cudnn or "none"), ("Python", stack.python)]
    rows += [("Driver", f"{stack.driver} or newer; {ptx}"), ("GPUs", describe_gpus(claimed_gpus(stack)))]
    rows += [("Need that PTX", " ".join(newer_drivers(stack)))] if newer_drivers(stack) else []
    rows += [("Download", f"{format_size(stack.download_size)} in {len(stack.files)} files")]
    rows += [("OS packages", " ".join(stack.system))] if stack.system else []
    print()
    print_table(rows, "  ")
    print()
    roles = [getattr(file, "role", "built from source") for file in stack.files]
    files = zip(stack.files, roles, strict=True)
    print_table([(file.name, file.version, format_size(file.size), role) for file, role in files], "  ")
