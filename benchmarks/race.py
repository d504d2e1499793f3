"""The cases on the main stack. Each follows from a first build."""

import shutil
from collections.abc import Callable, Sequence
from itertools import takewhile
from statistics import median

from benchmarks.baselines import release_baseline
from benchmarks.report import megabytes, seconds, times
from benchmarks.sites import Bench, Release, Site, new_site, on_disk
from benchmarks.stacks import ADDED, OTHER_BASE, Keys
from benchmarks.traffic import layer_sizes, watching
from imgbuild.image.splice import MTIME
from imgbuild.oci.model import Layer
from imgbuild.oci.reading import read_layer
from imgbuild.oci.reference import image_tag
from imgbuild.oci.store import Store

CASES = ("no-load", "first", "unchanged", "added", "base")
MOST_MEMORY = 300e6
_MOST_CHANGED = 10e6
_NAME = "stack"
# With --no-load, then loaded.
_FACTORS = {"docker-containerd": (5, 3), "podman": (3.5, 2), "docker-classic": (1, 1)}


def race(bench: Bench) -> None:
    """Run the contenders in turn, and again. A baseline that is not the fastest runs only once."""
    baselines: dict[str, list[Release]] = {name: [] for name in bench.baselines}
    unloaded, loaded, running = [], [], bench.baselines
    for run in range(bench.runs):
        is_last = run == bench.runs - 1
        for installer in running:
            baselines[installer].append(_baseline(bench, installer, then_add=run == 0))
        firsts = {name: runs[0] for name, runs in baselines.items()}
        ranked = (sorted(firsts, key=lambda name: time(firsts[name]))[:1] for time in (_pushed, _started))
        running = list(dict.fromkeys(name for names in ranked for name in names))
        if "no-load" in bench.cases:
            with new_site(bench) as site:
                unloaded.append(_first(bench, site, "--no-load"))
        with new_site(bench) as site:
            loaded.append(_first(bench, site))
            if is_last:
                _report_first(bench, site, unloaded, loaded, baselines)
                _afterwards(bench, site, loaded[-1])


def _pushed(done: Release) -> float:
    return done.pushed


def _started(done: Release) -> float:
    return done.seconds


def _with_added(keys: Keys) -> Keys:
    return {**keys, "packages": [*keys.get("packages", ()), ADDED]}


def _baseline(bench: Bench, installer: str, *, then_add: bool) -> Release:
    def release(site: Site, keys: Keys) -> Release:
        recipe = site.prepare(_NAME, keys)
        return release_baseline(site, installer, on_disk(recipe, recipe.stack.wheels))

    with new_site(bench) as site:
        first = release(site, bench.stack.spec)
        site.start(f"{site.repository}:{installer}", f"import {bench.stack.module}")
        if then_add and "added" in bench.cases and installer == "tuned":
            with new_site(bench, site.registry) as runner:
                added = release(runner, _with_added(bench.stack.spec))
            result = f"{seconds(added.pushed)}; {megabytes(added.traffic.uploaded)} uploaded"
            bench.report.row(f"An empty runner, one small package added: {installer}", result)
    return first


def _first(bench: Bench, site: Site, *options: str) -> Release:
    recipe = site.prepare(_NAME, bench.stack.spec)
    site.download(recipe, recipe.stack.wheels)
    return site.release(_NAME, "--locked", *options)


def _report_first(
    bench: Bench,
    site: Site,
    unloaded: list[Release],
    loaded: list[Release],
    baselines: dict[str, list[Release]],
) -> None:
    site.start(image_tag(_NAME), f"import {bench.stack.module}")
    report, factors = bench.report, _FACTORS[bench.engine]
    rows = (("First build and push", unloaded, _pushed), ("First build, loaded and pushed", loaded, _started))
    for (case, ours, time), factor in zip(rows, factors, strict=True):
        for name, runs in baselines.items():
            report.row(f"{case}: {name}", f"{_times(runs, time)}; {megabytes(runs[0].traffic.uploaded)} sent")
        if ours:
            _compare(bench, f"{case}: imgbuild", ours, list(baselines.values()), time, factor)
    report.row("Compressed size", megabytes(sum(layer_sizes(site.registry, loaded[-1].digest).values())))
    peak = max(done.peak for done in (*unloaded, *loaded))
    report.row("Peak memory", megabytes(peak), "under 300 MB", peak < MOST_MEMORY)


def _compare(
    bench: Bench,
    case: str,
    ours: list[Release],
    others: list[list[Release]],
    time: Callable[[Release], float],
    factor: float,
) -> None:
    """The target is for the time without the probes, which no baseline runs."""

    def unprobed(done: Release) -> float:
        return time(done) - done.probe

    result = f"{_times(ours, unprobed)}; with its probes {_times(ours, time)}"
    if not others:
        bench.report.row(case, result)
        return
    best = min(median(map(time, runs)) for runs in others)
    ratio, whole = (best / median(map(it, ours)) for it in (unprobed, time))
    result += f"; **{ratio:.1f} times** as fast as the fastest, and {whole:.1f} with its probes"
    bench.report.row(case, result, f"{factor:g} times" if factor > 1 else "faster", ratio >= factor)


def _times(runs: Sequence[Release], time: Callable[[Release], float]) -> str:
    return times(list(map(time, runs)))


def _afterwards(bench: Bench, site: Site, first: Release) -> None:
    if "unchanged" in bench.cases:
        took = site.imgbuild("build", _NAME).seconds
        bench.report.row("Nothing changed: `build`, with its receipt", seconds(took), "under 2 s", took < 2)
        _unchanged(bench, site)
    if "added" in bench.cases:
        _added(bench, site, first)
    if "base" in bench.cases:
        _new_base(bench, site)


def _unchanged(bench: Bench, site: Site) -> None:
    with new_site(bench, site.registry) as runner, watching(site.registry) as traffic:
        shutil.copytree(site.folder / "images", runner.folder / "images", dirs_exist_ok=True)
        took = runner.imgbuild("build", _NAME, "--locked", "--cache-from", site.repository).seconds
        layers = [it for it in runner.store.digests() if runner.store.path(it).read_bytes()[:1] != b"{"]
    result = f"{seconds(took)}; {len(layers)} layers among the {megabytes(traffic.downloaded)} downloaded"
    bench.report.row(
        "An empty runner, nothing changed", result, "under 10 s, no layer", took < 10 and not layers
    )


def _added(bench: Bench, site: Site, old: Release) -> None:
    """`site` is also the host that has the old image."""
    with new_site(bench, site.registry) as runner:
        shutil.copytree(site.folder / "images", runner.folder / "images", dirs_exist_ok=True)
        runner.write_spec(_NAME, _with_added(bench.stack.spec))
        runner.recipe(_NAME)
        done = runner.release(_NAME, "--locked", "--no-load", "--cache-from", site.repository)
    sent, report = done.traffic.uploaded, bench.report
    report.row(
        "An empty runner, one small package added: imgbuild", f"{seconds(done.pushed)}, probes included"
    )
    report.row("… uploaded", megabytes(sent), "under 10 MB", sent < _MOST_CHANGED)

    with watching(site.registry) as traffic:
        site.transfer("pull", f"{site.repository}@{done.digest}")
    pulled = traffic.downloaded
    report.row(
        "… pulled by a host with the old image", megabytes(pulled), "under 10 MB", pulled < _MOST_CHANGED
    )
    before, after = (list(layer_sizes(site.registry, it.digest).items()) for it in (old, done))
    shared = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(before, after, strict=False))))
    sizes = [size for _, size in after[shared:]]
    result = f"{len(sizes)} of {len(after)} layers, {megabytes(sum(sizes))} in all"
    report.row("… unpacked by it", result, "no large layer", max(sizes) < _MOST_CHANGED)


def _new_base(bench: Bench, site: Site) -> None:
    # Without ctranslate2 4.4.0, whose executable stack Debian 13's glibc does not load.
    keys = {**bench.stack.spec, "packages": bench.stack.spec["packages"][:1]}
    site.write_spec(_NAME, keys)
    site.release(_NAME)
    site.write_spec(_NAME, {**keys, "base": OTHER_BASE})
    traffic = site.release(_NAME).traffic
    image = site.store.get(image_tag(_NAME))
    assert image
    wheels = {layer.blob.digest for layer in image.layers if _is_spliced(site.store, layer)}
    again = [size for digest, size in traffic.uploads if digest in wheels]
    result = (
        f"{len(again)} of {len(wheels)} wheel and bytecode layers uploaded ({megabytes(sum(again))}); "
        f"{megabytes(traffic.uploaded)} in all"
    )
    bench.report.row(f"A new base OS: {OTHER_BASE}", result, "no wheel blob", bool(wheels) and not again)


def _is_spliced(store: Store, layer: Layer) -> bool:
    with read_layer(store, layer) as archive:
        first = archive.next()
    return first is not None and first.mtime == MTIME
