"""The cases that need no baseline."""

import json
import shutil
import sys
from collections.abc import Callable
from itertools import pairwise
from statistics import median

from benchmarks import stacks
from benchmarks.editing import edit, files
from benchmarks.race import MOST_MEMORY
from benchmarks.report import megabytes, seconds
from benchmarks.sites import Bench, Site, new_site
from benchmarks.traffic import layer_sizes, stored_bytes
from imgbuild.image.wheels import spliced

_MOST_GROWTH = 12
_CATALOG_CACHE = "8GB"


def parent(bench: Bench, site: Site) -> None:
    runtime = site.prepare("parent", bench.stack.parent)
    site.download(runtime, runtime.stack.wheels)
    site.release("parent")
    site.write_spec("child", {"extends": "parent", "packages": bench.stack.child_packages})
    child = site.recipe("child")
    nvidia = [wheel for wheel in child.stack.wheels if wheel.role in ("cuda", "cudnn")]
    new = set(child.stack.wheels) - set(runtime.stack.wheels)
    # Offline, and without the parent's wheels, the build would fail if it had to make their layers again.
    site.download(child, new)
    site.imgbuild("build", "child", "--offline")
    uploads = dict(site.release("child").traffic.uploads)

    blobs = {wheel: layer.blob for wheel in nvidia if (layer := spliced(site.store, wheel))}
    held = {wheel.name for wheel in runtime.stack.wheels}
    again = [
        wheel for wheel in nvidia if wheel.name in held and (wheel in new or blobs[wheel].digest in uploads)
    ]
    extra = [wheel.name for wheel in nvidia if wheel.name not in held]
    result = f"{len(again)} of {len(nvidia) - len(extra)} CUDA and cuDNN blobs built or uploaded again"
    result += f"; the parent lacks {', '.join(extra)}" if extra else ""
    bench.report.row("The child, after its runtime parent", result, "none", not again)


def startup(bench: Bench, site: Site) -> None:
    (site.folder / "images").rmdir()
    for command in ("--help", "list"):
        took = _typical(site, command, runs=9)
        bench.report.row(f"`imgbuild {command}`", seconds(took), "under 0.4 s", took < 0.4)


def memory(bench: Bench, site: Site) -> None:
    size = bench.stack.large_bytes
    wheels = [stacks.large_wheel(site.folder / "images", f"large{number}", size // 2) for number in (1, 2)]
    site.prepare("large", {**stacks.LEAST, "packages": [f"./{wheel.name}" for wheel in wheels]})
    peak = site.release("large").peak
    case = f"Peak memory, a stack of {megabytes(size)} unpacked"
    bench.report.row(case, megabytes(peak), "under 300 MB", peak < MOST_MEMORY)


def scaling(bench: Bench, site: Site) -> None:
    def build(count: int) -> float:
        wheel = stacks.many_file_wheel(site.folder / "images", f"files{count}", count)
        site.prepare(f"files{count}", {**stacks.LEAST, "packages": [f"./{wheel.name}"]})
        return site.imgbuild("build", f"files{count}", "--no-probe").seconds

    def check(count: int) -> float:
        shutil.rmtree(site.folder / "images")
        (site.folder / "images").mkdir()
        for number in range(count):
            site.write_spec(f"spec{number}", {**bench.stack.spec, "description": f"Spec {number}"})
        site.recipe("spec0")
        for number in range(1, count):
            shutil.copy(site.folder / "images/spec0.lock", site.folder / f"images/spec{number}.lock")
        return _typical(site, "lock", "--all", "--check", runs=3)

    def grow(case: str, count: int, measure: Callable[[int], float]) -> None:
        few, many = measure(count), measure(10 * count)
        result = f"{seconds(few)} for {count:,}, {seconds(many)} for {10 * count:,}: {many / few:.1f} times"
        bench.report.row(case, result, "about 10 times at most", many / few < _MOST_GROWTH)

    # The first build also pays for the CUDA runtime, which would flatter the ratio.
    build(1)
    grow("Ten times the files: `build`", bench.stack.files, build)
    grow("Ten times the specs: `lock --all --check`", bench.stack.specs, check)


def catalog(bench: Bench, site: Site) -> None:
    if bench.stack.catalog is None:
        (site.folder / "images").rmdir()
    for name, keys in (bench.stack.catalog or {}).items():
        site.write_spec(name, keys)
    sizes, listing = [], site.imgbuild("list", "--json").output
    names = list(bench.stack.catalog or [entry["name"] for entry in json.loads(listing)])
    for previous, name in pairwise(["", *names]):
        done = site.release(name)
        sizes.append(sum(layer_sizes(site.registry, done.digest).values()))
        print(
            f"{name}: {sizes[-1]:,} bytes; the registry holds {stored_bytes(site.registry):,}",
            file=sys.stderr,
        )
        # Only now, so that the engine keeps the layers that neighbours share.
        if previous:
            site.imgbuild("prune", "--image", previous, "--max-size", _CATALOG_CACHE)
    stored = stored_bytes(site.registry)
    result = f"{megabytes(stored)} for {len(sizes)} images that sum to {megabytes(sum(sizes))}"
    bench.report.row("The catalog in one registry", f"{result} ({stored / sum(sizes):.0%})")


def _typical(site: Site, *arguments: str, runs: int) -> float:
    site.imgbuild(*arguments)
    return median(site.imgbuild(*arguments).seconds for _ in range(runs))


CASES = {case.__name__: case for case in (parent, edit, files, startup, scaling, memory, catalog)}


def run_case(bench: Bench, name: str) -> None:
    with new_site(bench) as site:
        CASES[name](bench, site)
