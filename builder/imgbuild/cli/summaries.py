"""What `build` prints when it ends."""

import shlex
from collections.abc import Mapping

from imgbuild.build.pipeline import Built
from imgbuild.cli.output import print_table
from imgbuild.cli.probing import print_receipt
from imgbuild.engine.model import Engine
from imgbuild.errors import ImgbuildError
from imgbuild.host.progress import format_size
from imgbuild.probe.model import Check
from imgbuild.repair import Repaired


def print_built(built: Built, engine: Engine | None) -> None:
    stack, tag = built.recipe.stack, built.recipe.tag
    frameworks = [f"{name} {version}" for name, version in stack.frameworks.items()]
    versions = [f"CUDA {stack.cuda}", f"cuDNN {stack.cudnn or 'none'}", f"Python {stack.python}", *frameworks]
    print(f"Built {tag}" + (f", which is published as {built.published}" if built.published else ""))
    print_table(
        [
            ("ID", built.image.id),
            ("Size", f"{format_size(built.size)} compressed, in {len(built.image.layers)} layers"),
            ("Versions", ", ".join(versions)),
            ("Driver", f"{stack.driver} or newer"),
        ],
        indent="  ",
    )
    print()
    if built.receipt is None:
        print("No probe ran, and neither did the GPU checks. `imgbuild probe` runs them.")
    else:
        print_receipt(built.receipt)
    if built.exit_code == 0:
        print(f"\nRun it:\n  imgbuild run {built.recipe.spec.typed} -- python")
    if built.exit_code == 0 and not built.loaded:
        print("That puts it into the engine, which does not have it yet.")
    elif built.exit_code == 0 and engine:
        gpu = ["--gpus", "all"] if engine.name == "docker" else ["--device", "nvidia.com/gpu=all"]
        print(f"or, on a host with a GPU:\n  {shlex.join([*engine.cli(), 'run', '--rm', '-it', *gpu, tag])}")


def print_repaired(repaired: Repaired, engine: Engine | None) -> None:
    print_built(repaired.built, engine)
    path = str(repaired.built.recipe.spec.origin("")).rpartition(":")[0]
    if repaired.constraints:
        print(f"\nRepaired. Added to {path}:\n  constraints: [{', '.join(repaired.constraints)}]")
    elif repaired.tried:
        lines = "".join(f"\n  {line}" for line in repaired.tried)
        print(f"\nNothing mended the imports, so {path} and its lock are as they were. Tried:{lines}")
        if repaired.advice:
            print(f"\n{repaired.advice}")
    elif repaired.built.exit_code:
        print("\nNo import failed, so there is nothing that --repair can mend.")


def outcome_json(name: str, outcome: Built | ImgbuildError) -> dict[str, object]:
    if isinstance(outcome, Built):
        return outcome.to_json()
    check = Check(id="build", status="failed", summary=outcome.message, remedy=outcome.remedy)
    return {"name": name, "status": "failed", "gpu": "not-run", "checks": [check.model_dump()]}


def print_outcomes(outcomes: Mapping[str, Built | ImgbuildError]) -> None:
    rows = [("IMAGE", "SIZE", "PROBES", "GPU", "")]
    for name, outcome in outcomes.items():
        if isinstance(outcome, ImgbuildError):
            rows.append((name, "-", "not built", "not-run", outcome.message.splitlines()[0]))
        elif outcome.receipt is None:
            rows.append((name, format_size(outcome.size), "not-run", "not-run", ""))
        else:
            if outcome.exit_code:
                print(f"{name}:")
                print_receipt(outcome.receipt)
                print()
            rows.append((name, format_size(outcome.size), outcome.receipt.status, outcome.receipt.gpu, ""))
    print_table(rows)
