"""The cold start: an empty engine pulls an image, and a container gives a first result."""

import ctypes
import hashlib
import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

from benchmarks.baselines import release_baseline
from benchmarks.report import megabytes, seconds, times
from benchmarks.sites import ENGINES, Bench, Failed, Site, new_site, on_disk
from benchmarks.traffic import Registry, layer_sizes
from imgbuild.host.files import file_chunks
from support import registries  # type: ignore[import-not-found]

LINKS = {"loopback": None, "1 Gbit/s": "1gbit"}
_OURS = "imgbuild, zstd"
_NAME = "stack"
_NEW_NETWORK = 0x40000000


@dataclass(frozen=True)
class _Start:
    pull: float
    result: float

    @property
    def seconds(self) -> float:
        return self.pull + self.result


def cold(bench: Bench, engines: list[str]) -> None:
    """Every engine pulls the same four images, in turn. One that no target is about runs only once."""
    with _published(bench) as (registry, digests):
        for name, digest in digests.items():
            sizes = layer_sizes(registry, digest).values()
            bench.report.row(f"Cold start: {name}", f"{megabytes(sum(sizes))} in {len(sizes)} layers")
        for engine in engines:
            for link, rate in LINKS.items():
                runs: dict[str, list[_Start]] = {name: [] for name in digests}
                with _network(registry, rate):
                    for run in range(bench.runs):
                        for name in (
                            it for it in digests if run == 0 or it in (_OURS, *bench.stack.cold_factors)
                        ):
                            runs[name].append(_start(bench, engine, registry, digests[name]))
                _report(bench, f"Cold start, {engine}, {link}", runs)


def _report(bench: Bench, case: str, runs: dict[str, list[_Start]]) -> None:
    ours = median(it.seconds for it in runs[_OURS])
    for name, starts in runs.items():
        took, pull = [it.seconds for it in starts], seconds(median(it.pull for it in starts))
        result, ratio = f"{times(took)}, of which {pull} is the pull", median(took) / ours
        if factor := bench.stack.cold_factors.get(name):
            result += f"; imgbuild's zstd is **{ratio:.2f} times** as fast"
            target = "not slower" if factor == 1 else f"{factor:g} times"
            bench.report.row(f"{case}: {name}", result, target, ratio >= factor)
        else:
            bench.report.row(f"{case}: {name}", result)


@contextmanager
def _published(bench: Bench) -> Iterator[tuple[Registry, dict[str, str]]]:
    """Lend a stopped registry with each contender's image. It stays in the work folder, for the baselines."""
    with ExitStack() as held:
        with new_site(replace(bench, engine="podman")) as site:
            recipe = site.prepare(_NAME, bench.stack.spec)
            files = hashlib.sha256(recipe.stack.model_dump_json().encode()).hexdigest()
            (folder := bench.work / f"cold-{files[:12]}").mkdir(exist_ok=True)
            site.registry = registry = registries.Registry(folder, False, False, {})
            registry.start()
            held.callback(registry.stop)
            if "tuned-zstd" not in registry.tags("benchmark"):
                release_baseline(site, "tuned", on_disk(recipe, recipe.stack.wheels))
                site.push_as_zstd(f"{site.repository}:tuned", f"{site.repository}:tuned-zstd")
            site.download(recipe, recipe.stack.wheels)
            index = site.release(_NAME, "--locked", "--no-load", "--compression=both").digest
        tags, listed = registry.tags("benchmark"), json.loads(registry.blob_file(index).read_bytes())
        names = ("Dockerfile, gzip", "Dockerfile, zstd", "imgbuild, gzip", _OURS)
        digests = [tags["tuned"], tags["tuned-zstd"], *(it["digest"] for it in listed["manifests"])]
        registry.stop()
        yield registry, dict(zip(names, digests, strict=True))


@contextmanager
def _network(registry: Registry, rate: str | None) -> Iterator[None]:
    """Move this thread, and so all that it starts, to a network with only the registry and a loopback."""
    if not (shutil.which("ip") and shutil.which("tc")):
        raise Failed("the cold start needs `ip` and `tc`, from iproute2")
    libc = ctypes.CDLL(None)
    with open("/proc/thread-self/ns/net") as outside:
        if libc.unshare(_NEW_NETWORK):
            raise Failed("the cold start needs root, for a network namespace")
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            if rate:
                bucket = ["tbf", "rate", rate, "burst", "1mb", "latency", "20ms"]
                subprocess.run(["tc", "qdisc", "add", "dev", "lo", "root", *bucket], check=True)
            registry.start()
            yield
        finally:
            registry.stop()
            libc.setns(outside.fileno(), _NEW_NETWORK)


def _start(bench: Bench, engine: str, registry: Registry, digest: str) -> _Start:
    with tempfile.TemporaryDirectory(dir=bench.work) as name:
        (folder := Path(name) / "engine").mkdir()
        with ENGINES[engine](folder) as running:
            site = Site(Path(name), running.engine, registry, {**os.environ, **running.env})
            # A real registry's disk is not the host's.
            for layer in layer_sizes(registry, digest):
                for _ in file_chunks(registry.blob_file(layer)):
                    pass
            os.sync()
            reference = f"{site.repository}@{digest}"
            return _Start(site.transfer("pull", reference).seconds, site.start(reference, bench.stack.result))
