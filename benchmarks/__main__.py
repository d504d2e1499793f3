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

from benchmarks import cases, cold, race, stacks
from benchmarks.baselines import INSTALLERS
from benchmarks.report import Report
from benchmarks.sites import ENGINES, Bench, Failed, new_site
from imgbuild.errors import ImgbuildError

_CASES = [*race.CASES, *cases.CASES, "cold"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/benchmark", description=__doc__)
    option = parser.add_argument
    option("--engine", nargs="+", choices=ENGINES, default=["docker-containerd"], help="default: %(default)s")
    option("--cases", nargs="+", choices=_CASES, default=_CASES, help="default: all")
    option("--baselines", nargs="*", choices=INSTALLERS, default=list(INSTALLERS), help="default: all")
    option("--runs", type=int, default=3, help="of each contender, in turn; default: %(default)s")
    option("--image", metavar="NAME", help="race this catalog image, in place of torch with ctranslate2")
    option("--tiny", action="store_true", help="use a tiny stack, to check the benchmark itself")
    option("--work", type=Path, metavar="DIR", help="keep the wheels and the os stage here, for the next run")
    option("--output", type=Path, metavar="FILE", help="also append the table to this file")
    return parser.parse_args()


def run(bench: Bench, engines: list[str]) -> int:
    status, machine = 0, f"{len(os.sched_getaffinity(0))} cores"
    descriptions = []
    for each in (replace(bench, engine=engine) for engine in engines):
        steps: dict[str, Callable[[], None]] = {}
        if raced := [name for name in race.CASES if name in bench.cases]:
            steps[", ".join(raced)] = partial(race.race, each)
        steps |= {name: partial(cases.run_case, each, name) for name in cases.CASES if name in bench.cases}
        with new_site(each) as site:
            descriptions.append(site.engine.describe())
        if steps:
            status |= _table(each, f"{bench.stack.title}; {descriptions[-1]}; {machine}.", steps)
    if "cold" in bench.cases:
        caption = f"{bench.stack.title}; {' and '.join(descriptions)}; {machine}."
        status |= _table(bench, caption, {"cold": partial(cold.cold, bench, engines)})
    return status


def _table(bench: Bench, caption: str, steps: dict[str, Callable[[], None]]) -> int:
    bench.report.start(caption)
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
        stack = stacks.catalog_stack(options.image) if options.image else stack
        report = Report(options.output)
        bench = Bench(options.engine[0], stack, options.cases, options.baselines, work, report, options.runs)
        return run(bench, options.engine)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
