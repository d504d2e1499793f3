"""Where a contender runs: a new engine, registry, cache and project, all removed afterwards."""

import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from benchmarks.report import Report
from benchmarks.stacks import Keys, Stack
from benchmarks.traffic import LOGGED, Registry, Traffic, watching
from imgbuild.context import Context
from imgbuild.engine.model import Engine, Run
from imgbuild.fetch.download import fetch_files
from imgbuild.fetch.transfer import cached_path
from imgbuild.fetch.user_config import index_settings
from imgbuild.host.files import read_chunks
from imgbuild.image.assembler import DOWNLOADING, Assembler
from imgbuild.image.recipe import Recipe
from imgbuild.image.workspace import Workspace
from imgbuild.lock import Wheel
from imgbuild.oci.reference import image_tag
from imgbuild.oci.store import Store
from imgbuild.solve.update import ensure_lock
from imgbuild.spec.loading import load_spec
from imgbuild.spec.model import DEFAULT_PLATFORM
from support import engines, registries  # type: ignore[import-not-found]

ROOT = Path(__file__).resolve().parents[1]
OS_TAG = "localhost/benchmark/os:latest"
ENGINES: dict[str, Callable[[Path], AbstractContextManager[Any]]] = {
    "docker-containerd": engines.running_docker_containerd,
    "docker-classic": engines.running_docker_classic,
    "podman": engines.running_podman,
}
_FIND_ENGINE = (
    "import imgbuild.engine as it; it.find_engine().name == 'podman' or it.embedded.embedded_podman()"
)


class Failed(Exception):
    pass


@dataclass(frozen=True)
class Bench:
    """One run. This process's own cache keeps the wheels and the os stage that every site starts from."""

    engine: str
    stack: Stack
    cases: list[str]
    baselines: list[str]
    work: Path
    report: Report
    runs: int


@dataclass(frozen=True)
class Command:
    seconds: float
    peak: int
    """The most memory that one of imgbuild's own processes held."""
    output: str
    log: list[tuple[float, str]]
    """Each line of stderr, after the time at which it came."""


@dataclass(frozen=True)
class Release:
    """One way from a spec or a Dockerfile to an image in both the engine and the registry."""

    pushed: float
    """The seconds until the registry had it."""
    started: float
    """Those more until the engine had run a container."""
    traffic: Traffic
    digest: str
    probe: float = 0.0
    peak: int = 0

    @property
    def seconds(self) -> float:
        return self.pushed + self.started


@dataclass
class Site:
    folder: Path
    engine: Engine
    registry: Registry
    env: dict[str, str] = field(repr=False)

    @property
    def repository(self) -> str:
        return f"{self.registry.host}/benchmark"

    @property
    def store(self) -> Store:
        return Store(self.folder / "cache" / "oci")

    def write_spec(self, name: str, keys: Keys) -> Path:
        path = self.folder / "images" / f"{name}.yaml"
        path.write_text(yaml.safe_dump(keys))
        return path

    def recipe(self, name: str) -> Recipe:
        spec = load_spec(str(self.folder / "images" / f"{name}.yaml"))
        return Recipe(spec, ensure_lock(spec), DEFAULT_PLATFORM)

    def prepare(self, name: str, keys: Keys) -> Recipe:
        """Write and lock a spec, and put its OS layers into the cache and the engine. None of it is timed."""
        self.write_spec(name, keys)
        recipe = self.recipe(name)
        with ExitStack() as held:
            work = Workspace(recipe, Context(found_engine=self.engine), held)
            # torch brings triton, which needs a compiler. Every contender's image gets the same one.
            image = work.image_of(Assembler(work).add(DOWNLOADING).draft)
        _copy_stages(Store(), self.store)
        self.engine.load(Store(), image, OS_TAG)
        return recipe

    def download(self, recipe: Recipe, wheels: Iterable[Wheel]) -> None:
        """Put wheels into this site's cache, as links to the copies that the benchmark keeps."""
        for wheel, path in on_disk(recipe, wheels).items():
            target = self.folder / "cache" / "downloads" / cached_path(wheel).parent.name / path.name
            target.parent.mkdir(parents=True, exist_ok=True)
            if not target.exists():
                os.link(path, target)

    def imgbuild(self, *arguments: str) -> Command:
        return timed([str(ROOT / "imgbuild"), *arguments], self.env, self.folder)

    def release(self, name: str, *options: str) -> Release:
        """Build, probe and publish with one command."""
        os.sync()
        with watching(self.registry) as traffic:
            done = self.imgbuild(
                "publish", name, "--build", "--to", self.repository, "--allow-no-gpu", *options
            )
            started = self.start(image_tag(name)) if self.engine.inspect(image_tag(name)) else 0.0
        digest = done.output.strip().rpartition("@")[2]
        return Release(done.seconds, started, traffic, digest, probing_alone(done, traffic), done.peak)

    def start(self, reference: str, code: str = "pass") -> float:
        """An engine may put off unpacking, so an image counts as built once a container has run."""
        began = time.perf_counter()
        outcome = self.engine.run(reference, Run(["/opt/venv/bin/python", "-c", code]))
        if outcome.status:
            raise Failed(f"{reference} cannot run `{code}`: {outcome.stderr[-500:]}")
        return time.perf_counter() - began

    def push_as_zstd(self, source: str, target: str) -> None:
        """With Podman's defaults, which are BuildKit's too: level 3 of the same library."""
        options = ["--quiet", "--tls-verify=false", "--compression-format=zstd", "--force-compression"]
        timed([*self.engine.cli(), "push", *options, source, target], self.env, self.folder)

    def transfer(self, verb: str, reference: str) -> Command:
        """The engine's own push or pull."""
        plain_http = ["--tls-verify=false"] if self.engine.name == "podman" else []
        return timed([*self.engine.cli(), verb, "--quiet", *plain_http, reference], self.env, self.folder)


@contextmanager
def new_site(bench: Bench, registry: Registry = None) -> Iterator[Site]:
    """With `registry`, it is another machine that uses that one."""
    with tempfile.TemporaryDirectory(dir=bench.work) as name:
        folder = Path(name)
        for part in ("images", "engine"):
            (folder / part).mkdir()
        with (
            ENGINES[bench.engine](folder / "engine") as running,
            nullcontext(registry) if registry else registries.running_registry(env=LOGGED) as server,
        ):
            env = {**os.environ, **running.env, "IMGBUILD_CACHE": str(folder / "cache")}
            # A new cache installs the embedded Podman's programs on first use, which must not be timed.
            subprocess.run([sys.executable, "-c", _FIND_ENGINE], env=env, check=True)
            yield Site(folder, running.engine, server, env)


def probing_alone(done: Command, traffic: Traffic) -> float:
    """Return the seconds that the probes added. While a blob was still going up, they added none."""
    for ended, line in done.log:
        if probed := re.match(r"Probing .*: done in ([\d.]+) s", line):
            return min([float(probed[1]), *(ended - it for it in traffic.arrivals if it < ended)])
    return 0.0


def _copy_stages(source: Store, target: Store) -> None:
    """Bases and OS packages alone: a layer of a wheel would give imgbuild a head start."""
    for name in source.tags():
        if name.startswith(("base/", "stage/")) and (image := source.get(name)):
            for layer in image.layers:
                with source.path(layer.blob.digest).open("rb") as stream:
                    target.put(layer.blob.media_type, read_chunks(stream))
            target.tag(name, target.put_config(source.read(image.config), image.layers))


def on_disk(recipe: Recipe, wheels: Iterable[Wheel]) -> dict[Wheel, Path]:
    wheels = list(wheels)
    paths = fetch_files(wheels, recipe.spec, index_settings())
    return {wheel: paths[wheel.sha256] for wheel in wheels}


def timed(command: list[str], env: dict[str, str], folder: Path) -> Command:
    print("+", *command, file=sys.stderr)
    peak, ended = 0, threading.Event()

    def watch(pid: int) -> None:
        # The kernel's own account at exit would include the engine's client and uv.
        nonlocal peak
        while not ended.wait(0.2):
            peak = max(peak, _most_memory(pid))

    began = time.perf_counter()
    with tempfile.TemporaryFile("w+") as stdout:
        streams: dict[str, Any] = {"stdout": stdout, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=env, cwd=folder, **streams) as process:
            threading.Thread(target=watch, args=[process.pid], daemon=True).start()
            try:
                log = [(time.time(), line) for line in process.stderr or ()]
            finally:
                ended.set()
        took = time.perf_counter() - began
        stdout.seek(0)
        output = stdout.read()
    print(*(line for _, line in log), sep="", end="", file=sys.stderr)
    if process.returncode:
        print(output, file=sys.stderr)
        raise Failed(f"`{Path(command[0]).name} {' '.join(command[1:3])}` exited with {process.returncode}")
    return Command(took, peak, output, log)


def _most_memory(pid: int) -> int:
    """Return the highest mark of a process, or of a child of it that is imgbuild's own Python too."""
    with suppress(OSError):
        home = Path(f"/proc/{pid}")
        if (home / "exe").resolve() == Path(sys.executable).resolve():
            children = (int(it) for path in home.glob("task/*/children") for it in path.read_text().split())
            marks = re.findall(r"VmHWM:\s*(\d+)", (home / "status").read_text())
            return max([0, *(1024 * int(kb) for kb in marks), *map(_most_memory, children)])
    return 0
