"""The commands about specs and locks: init, schema, lock, render, bake and matrix."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from imgbuild.advisories.fixes import upgrade_vulnerable
from imgbuild.advisories.policy import Vulnerability
from imgbuild.advisories.scanning import find_database
from imgbuild.check.gpus import describe_gpus
from imgbuild.cli.options import (
    AsJson,
    Database,
    EngineChoice,
    Locked,
    Platform,
    Signatures,
    SpecName,
    Specs,
    parents,
    print_json,
)
from imgbuild.context import Context
from imgbuild.errors import BadInput, Refused
from imgbuild.image.folders import write_context
from imgbuild.image.render import render_context
from imgbuild.project.bake import check_bake, ci_matrix, write_bake
from imgbuild.publish.diffing import following_status
from imgbuild.publish.parents import Parents
from imgbuild.publish.signing import find_trust
from imgbuild.solve.pins import Upgrade
from imgbuild.solve.update import Outcome, ensure_lock, update_locks
from imgbuild.spec.document import json_schema
from imgbuild.spec.loading import load_spec, project_specs
from imgbuild.spec.model import Spec

_upgrade_option = partial(Option, rich_help_panel="Upgrading")


def init(
    name: Annotated[str | None, Argument(metavar="[NAME]", help="The default is the project's name.")] = None,
    *,
    files: Annotated[
        list[str] | None,
        Option(
            "--file", metavar="FILE", help="Read this, in place of the file that is found. May be repeated."
        ),
    ] = None,
    parent: Annotated[
        str | None,
        Option(
            "--from",
            metavar="IMAGE",
            help="The spec or published image to extend, or another image as the base.",
        ),
    ] = None,
    cuda: Annotated[str | None, Option(metavar="VERSION", help="The CUDA to build on.")] = None,
    driver: Annotated[
        str | None, Option(metavar="VERSION", help="The oldest driver that must run it.")
    ] = None,
    engine: EngineChoice = None,
    as_json: AsJson = False,
) -> None:
    # No other command needs the readers of Dockerfiles and the like.
    from imgbuild.project.init import init_spec

    done = init_spec(
        name, files=files or (), parent=parent, cuda=cuda, driver=driver, context=Context(engine)
    )
    stack = done.stack
    if as_json:
        about = {"name": done.path.stem, "path": str(done.path), "extends": done.extends}
        needs = {key: getattr(stack, key, None) for key in ("python", "cuda", "driver", "gpus")}
        paths = {"read": done.read, "unread": done.unread, "written": list(map(str, done.written))}
        print_json(about | needs | paths | {"not_carried_over": done.left})
        return
    others = f" Not read: {', '.join(done.unread)}; choose with --file." if done.unread else ""
    print(f"Read {', '.join(done.read)}.{others}")
    if done.left:
        print("\n  ".join(["Not carried over:", *done.left]))
    written = ", ".join(os.path.relpath(path) for path in done.written)
    print(f"Wrote {written}{f', on {done.extends}' if done.extends else ''}.")
    if stack:
        versions = f"Python {stack.python} and CUDA {stack.cuda}"
        print(f"It has {versions}, and needs driver {stack.driver} or newer.")
        print(f"GPUs: {describe_gpus(stack.gpus)}")
    print(f"Now run: imgbuild build {done.path.stem}")


def schema(as_json: Annotated[bool, Option("--json", hidden=True)] = True) -> None:
    print_json(json_schema())


def lock(
    *,
    chosen: Specs,
    check: Annotated[
        bool,
        Option(
            "--check",
            help="Write nothing; fail if a lock is out of date. Asks only a published parent's registry.",
        ),
    ] = False,
    upgrade: Annotated[
        bool, _upgrade_option("--upgrade", "-U", help="Move every pin that may move.")
    ] = False,
    packages: Annotated[
        list[str] | None,
        _upgrade_option(
            "--upgrade-package",
            "-P",
            metavar="NAME",
            help="Move one package or model, or cudnn, nccl, cuda, nvcc, python or base. May be repeated.",
        ),
    ] = None,
    vulnerable: Annotated[
        bool,
        _upgrade_option("--upgrade-vulnerable", help="Take the fixes for known vulnerabilities that fit."),
    ] = False,
    database: Database = None,
    signatures: Signatures,
    as_json: AsJson = False,
) -> None:
    if check and (upgrade or packages or vulnerable):
        raise BadInput("--check changes nothing, so it cannot upgrade", "Run the two one after the other.")
    if vulnerable and (upgrade or packages):
        raise BadInput("--upgrade-vulnerable moves nothing else", "Run the two one after the other.")
    if database is not None and not vulnerable:
        raise BadInput("--database is for --upgrade-vulnerable", "Pass that too.")
    context, moving = Context(), Upgrade(upgrade, tuple(packages or ()))
    following = chosen.paths() if upgrade or moving.names("base") else ()
    finder = Parents(context, find_trust(*signatures), is_locking=not check, following=following)
    specs = chosen.load(finder)
    if signatures != Signatures() and not any(spec.published for spec in specs):
        raise BadInput("there is no published parent whose signature to check", "Drop the key.")
    if vulnerable:
        _upgrade_vulnerable(specs, database, context, as_json)
    elif check:
        _check(
            specs,
            replace(finder, following=[it.path for spec in specs for it in (spec, *spec.ancestors)]),
            as_json,
        )
    else:
        _update(specs, moving, context, as_json)


def render(
    name: SpecName,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="DIR", help="The default is build/NAME.")
    ] = None,
    locked: Locked = False,
    platform: Platform = None,
    as_json: AsJson = False,
) -> None:
    context = Context()
    spec = load_spec(name, parents(context))
    found = ensure_lock(spec, locked=locked, context=context)
    files = render_context(spec, found, platform=platform, indexes=lambda: context.indexes)
    folder = output or Path("build", spec.name)
    write_context(files, folder)
    if as_json:
        print_json({"name": spec.name, "context": str(folder), "files": sorted(files)})
    else:
        print(folder)


def bake(
    check: Annotated[bool, Option("--check", help="Write nothing; exit 1 if a file would change.")] = False,
    as_json: AsJson = False,
) -> None:
    targets = (check_bake if check else write_bake)(project_specs(parents()), Path(), Context())
    if as_json:
        print_json({"targets": targets})
    else:
        print(f"bake.hcl and contexts/ are {'up to date' if check else 'written'}: {len(targets)} targets")


def matrix(
    changed_since: Annotated[
        str | None, Option(metavar="REV", help="Only images whose inputs differ from this git revision.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Indent the JSON, which is otherwise one line.")] = False,
    runners: Annotated[
        str, Option(metavar="LIST", help="The GPUs that there are runners for, such as sm_75,sm_120.")
    ] = "",
) -> None:
    offered = [name for name in runners.split(",") if name.strip()]
    print(
        json.dumps(ci_matrix(project_specs(parents()), changed_since, offered), indent=2 if as_json else None)
    )


def _update(specs: Sequence[Spec], upgrade: Upgrade, context: Context, as_json: bool) -> None:
    reports = []
    try:
        for spec, outcome in update_locks(specs, upgrade, context):
            reports.append(_report(spec, outcome))
            if not as_json:
                _print_outcome(spec, outcome)
    finally:
        if as_json and reports:
            print_json(reports)


def _upgrade_vulnerable(specs: Sequence[Spec], database: str | None, context: Context, as_json: bool) -> None:
    reports = []
    for spec in sorted(specs, key=lambda spec: len(spec.ancestors)):
        outcome, left = upgrade_vulnerable(spec, find_database(database), context=context)
        reports.append(_report(spec, outcome) | {"vulnerable": [it.model_dump(mode="json") for it in left]})
        if not as_json:
            _print_outcome(spec, outcome)
            for finding in left:
                print_finding(finding, "  ")
    if as_json:
        print_json(reports)
    else:
        print("OS packages are not locked. `imgbuild build --refresh-os` takes their fixes.")


def _check(specs: Sequence[Spec], following: Parents, as_json: bool) -> None:
    today = [load_spec(spec.path, following) if spec.published else spec for spec in specs]
    found = [(spec.name, following_status(spec, now)) for spec, now in zip(specs, today, strict=True)]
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
        has_moved = any(spec.published != now.published for spec, now in zip(specs, today, strict=True))
        remedy = "Run the same command without --check."
        remedy += (
            " Add `--upgrade-package base` to follow a parent's tag, or --upgrade to move every pin."
            * has_moved
        )
        raise Refused(f"out of date: {', '.join(drifted)}", remedy)


def _report(spec: Spec, outcome: Outcome) -> dict[str, Any]:
    return {
        "name": spec.name,
        "status": outcome.state,
        "path": str(spec.lock_path),
        "changes": list(map(asdict, outcome.changes)),
        "held": list(map(asdict, outcome.holds)),
    }


def _print_outcome(spec: Spec, outcome: Outcome) -> None:
    stack = outcome.lock.platforms[spec.platforms[0]]
    versions = f"CUDA {stack.cuda}, cuDNN {stack.cudnn or 'none'}, Python {stack.python}"
    lines = [f"{spec.name}: {outcome.state} ({versions}, {len(stack.files)} files)"]
    print("\n".join([*lines, *(f"  {each}" for each in (*outcome.changes, *outcome.holds))]), flush=True)


def print_finding(finding: Vulnerability, indent: str = "") -> None:
    installed = finding.package.installed_as
    verdict = {True: "this spec can take the fix", False: "this spec cannot take the fix", None: "to do"}
    details = {
        "about": finding.summary,
        "also called": ", ".join(finding.aliases),
        "listed in": ", ".join(finding.listed_in),
        "installed as": ", ".join(installed) if installed != [finding.package.name] else "",
        "excepted": finding.exception,
        "held back by": "; ".join(finding.held_by),
        verdict[finding.fits]: finding.remedy,
    }
    print(f"{indent}{finding}")
    for title, text in details.items():
        if text:
            print(f"{indent}  {title}: {text}")
