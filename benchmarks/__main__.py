"""Sets imgbuild beside ordinary Dockerfiles, and prints a Markdown table.

It starts an engine and a loopback registry of its own, for which Docker needs root. The full run takes
hours and about 45 GB of disk. The exit status is 1 if a case could not be measured; a missed target
shows only in the table.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import cases, race, stacks
from benchmarks.baselines import INSTALLERS
from benchmarks.report import Report
from benchmarks.sites import ENGINES, Bench, Failed, new_site
from imgbuild.errors import ImgbuildError

_CASES = [*race.CASES, *cases.CASES]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/benchmark", description=__doc__)
    option = parser.add_argument
    option("--engine", choices=ENGINES, default="docker-containerd", help="default: %(default)s")
    option("--cases", nargs="+", choices=_CASES, default=_CASES, help="default: all")
    option("--baselines", nargs="*", choices=INSTALLERS, default=list(INSTALLERS), help="default: all")
    option("--runs", type=int, default=3, help="of each contender, in turn; default: %(default)s")
    option("--image", metavar="NAME", help="race this catalog image, in place of torch with ctranslate2")
    option("--tiny", action="store_true", help="use a tiny stack, to check the benchmark itself")
    option("--work", type=Path, metavar="DIR", help="keep the wheels and the os stage here, for the next run")
    option("--output", type=Path, metavar="FILE", help="also append the table to this file")
    return parser.parse_args()


def run(bench: Bench) -> int:
    with new_site(bench) as site:
        machine = f"{len(os.sched_getaffinity(0))} cores"
        bench.report.start(f"{bench.stack.title}; {site.engine.describe()}; {machine}.")
    steps: dict[str, Callable[[], None]] = {}
    if raced := [name for name in race.CASES if name in bench.cases]:
        steps[", ".join(raced)] = partial(race.race, bench)
    steps |= {name: partial(cases.run_case, bench, name) for name in cases.CASES if name in bench.cases}
    status = 0
    for name, step in steps.items():
        try:
            step()
        except (Failed, ImgbuildError) as error:
            print(f"error: {error}", file=sys.stderr)
            bench.report.row(name, f"not measured to the end: {str(error).splitlines()[0]}", met=False)
            status = 1
    bench.report.finish()
    return status


def main() -> int:
    options = parse_arguments()
    with tempfile.TemporaryDirectory(prefix="imgbuild-benchmark-") as scratch:
        work = (options.work or Path(scratch)).absolute()
        work.mkdir(parents=True, exist_ok=True)
        # The registry keeps its data in the temporary folder, which must be on the same disk as the rest.
        tempfile.tempdir = str(work)
        os.environ["IMGBUILD_CACHE"] = str(work / "cache")
        if "IMGBUILD_BASE_MIRROR" not in os.environ:
            os.environ.setdefault("IMGBUILD_BASE_SOURCE", "bootstrap")
        stack = stacks.TINY if options.tiny else stacks.FLAGSHIP
        if options.image:
            stack = replace(stack, title=options.image, spec={"extends": options.image}, module="sys")
        return run(
            Bench(
                options.engine,
                stack,
                options.cases,
                options.baselines,
                work,
                Report(options.output),
                options.runs,
            )
        )


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
