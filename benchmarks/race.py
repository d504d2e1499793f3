"""The cases on the main stack. Each of imgbuild's follows from its first build."""

from dataclasses import dataclass, replace

from benchmarks.baselines import release_baseline
from benchmarks.report import megabytes, seconds
from benchmarks.sites import Bench, Release, Site, new_site, on_disk
from benchmarks.stacks import ADDED, OTHER_BASE, Keys
from benchmarks.traffic import layer_sizes, watching
from imgbuild import oci
from imgbuild.layers.splice import MTIME
from imgbuild.oci.tags import image_tag

CASES = ("first", "unchanged", "added", "base")
MOST_MEMORY = 300e6
_MOST_CHANGED = 80e6
_NAME = "stack"


@dataclass(frozen=True)
class Baseline:
    first: Release
    size: int
    added: Release | None


def race(bench: Bench) -> None:
    baselines = {installer: _baseline(bench, installer) for installer in bench.baselines}
    with new_site(bench) as site:
        latest = _first(bench, site, baselines)
        if "unchanged" in bench.cases:
            took = site.imgbuild("build", _NAME).seconds
            bench.report.row(
                "Nothing changed: `build`, with its receipt", seconds(took), "under 2 s", took < 2
            )
        if "added" in bench.cases:
            _added(bench, site, latest, {name: b.added for name, b in baselines.items() if b.added})
        if "base" in bench.cases:
            _new_base(bench, site)


def _with_added(keys: Keys) -> Keys:
    return {**keys, "packages": [*keys["packages"], ADDED]}


def _baseline(bench: Bench, installer: str) -> Baseline:
    with new_site(bench) as site:

        def release(case: str, keys: Keys) -> Release:
            recipe = site.prepare(_NAME, keys)
            done = release_baseline(site, installer, on_disk(recipe, recipe.stack.wheels).values())
            site.start(f"{site.repository}:{installer}", f"import {bench.stack.module}")
            bench.report.row(f"{case}: {installer}", _describe(done))
            return done

        first = release("First build and push", bench.stack.spec)
        size = sum(layer_sizes(site.registry, first.digest).values())
        wanted = "added" in bench.cases
        added = release("One small package added", _with_added(bench.stack.spec)) if wanted else None
    return Baseline(first, size, added)


def _first(bench: Bench, site: Site, baselines: dict[str, Baseline]) -> Release:
    recipe = site.prepare(_NAME, bench.stack.spec)
    site.download(recipe, recipe.stack.wheels)
    # The clock starts at the spec, so solving counts.
    recipe.spec.lock_path.unlink()
    done = site.release(_NAME)
    site.start(image_tag(_NAME), f"import {bench.stack.module}")

    factor = 2.5 if bench.engine == "docker-containerd" else 1
    _compare(bench, "First build and push", done, {name: b.first for name, b in baselines.items()}, factor)
    report, size = bench.report, sum(layer_sizes(site.registry, done.digest).values())
    report.row("Probes, timed apart", seconds(done.probe))
    if pip := baselines.get("pip"):
        result = f"{megabytes(size)} against pip's {megabytes(pip.size)} ({size / pip.size - 1:+.1%})"
        report.row("Compressed size", result, "at most +2%", size <= 1.02 * pip.size)
    else:
        report.row("Compressed size", megabytes(size))
    report.row("Peak memory", megabytes(done.peak), "under 300 MB", done.peak < MOST_MEMORY)
    return done


def _added(bench: Bench, site: Site, old: Release, baselines: dict[str, Release]) -> None:
    keys = _with_added(bench.stack.spec)
    # A twin finds the new wheel, and leaves the real lock for the timed build to update.
    site.write_spec("twin", keys)
    twin = site.recipe("twin")
    site.download(twin, set(twin.stack.wheels) - set(site.recipe(_NAME).stack.wheels))
    site.write_spec(_NAME, keys)
    done = site.release(_NAME)
    _compare(bench, "One small package added", done, baselines, 5)
    sent = done.traffic.uploaded
    bench.report.row("… uploaded", megabytes(sent), "under 80 MB", sent < _MOST_CHANGED)

    with new_site(bench) as other:
        host = replace(other, registry=site.registry)
        host.transfer("pull", f"{site.repository}@{old.digest}")
        with watching(site.registry) as traffic:
            host.transfer("pull", f"{site.repository}@{done.digest}")
    pulled = traffic.downloaded
    bench.report.row(
        "… pulled by a host with the old image", megabytes(pulled), "under 80 MB", pulled < _MOST_CHANGED
    )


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


def _is_spliced(store: oci.Store, layer: oci.Layer) -> bool:
    with oci.read_layer(store, layer) as archive:
        first = archive.next()
    return first is not None and first.mtime == MTIME


def _compare(bench: Bench, case: str, ours: Release, baselines: dict[str, Release], factor: float) -> None:
    if not baselines:
        bench.report.row(f"{case}: imgbuild", _describe(ours))
        return
    faster = min(baselines, key=lambda name: baselines[name].seconds)
    ratio = baselines[faster].seconds / ours.seconds
    result = f"{_describe(ours)}; **{ratio:.1f} times** as fast as {faster}"
    bench.report.row(
        f"{case}: imgbuild", result, f"{factor:g} times" if factor > 1 else "faster", ratio > factor
    )


def _describe(done: Release) -> str:
    parts = f"build {seconds(done.build)}, push {seconds(done.push)}, {megabytes(done.traffic.uploaded)} sent"
    return f"{seconds(done.seconds)} ({parts})"
