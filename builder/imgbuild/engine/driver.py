"""What Docker and Podman do alike: building and running, through their command lines."""

import operator
import re
import subprocess
import sys
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any

from imgbuild.engine import gpus, guard
from imgbuild.engine.attaching import RunOptions, run_attached, run_detached
from imgbuild.engine.failures import TAIL_LINES, build_error, engine_error, start_failure
from imgbuild.engine.jobs import temporary_container
from imgbuild.engine.model import Build, Engine, ImageInfo, Run
from imgbuild.errors import BadInput, SurroundingsError
from imgbuild.host import process, progress
from imgbuild.host.cache import cache_in_use
from imgbuild.host.credentials import redact
from imgbuild.host.files import Json, atomic_file
from imgbuild.host.process import Outcome
from imgbuild.oci.logins import is_plain_allowed
from imgbuild.oci.model import Image, Layer

_SHARED_MEMORY = "16g"
"""A limit, and no reservation. With an engine's own 64 MB, a DataLoader's workers die of a bus error."""
_OWN = "localhost/imgbuild"
_CHATTER = re.compile(
    r"#\d+ (DONE |CACHED|\[internal\]|transferring |resolve |building with )|.*\(Reading database "
)
_STEP = re.compile(r"(?:\[\d+/\d+\] )?STEP (\d+/\d+: .*)|#\d+ (\[(?!internal)[^]]*\d+/\d+\] .*)")
# How `start --attach` says that the engine failed, and not the command.
_CLIENT_STATUSES = (1, 125)
_CLIENT_FAILED = re.compile(
    r"^Error response from daemon: |^Error: unable to start container|rror waiting for container", re.M
)


@dataclass(frozen=True)
class Client:
    """Writes the arguments of `docker` or `podman`, on this host or on one that SSH reaches."""

    is_podman: bool
    is_local: bool
    """The containers run on this host."""
    info: Json = field(default_factory=dict)
    """What `docker info` says."""

    def pull(self, reference: str, insecure: Collection[str]) -> list[str]:
        host, slash, _ = reference.partition("/")
        is_plain = self.is_podman and slash and is_plain_allowed(host, insecure)
        return ["pull", "--quiet", *(["--tls-verify=false"] if is_plain else []), reference]

    def build(self, build: Build) -> list[str]:
        words = ["build", "--tag", build.tag, "--platform", build.platform]
        words += ["--network", "host" if build.network else "none"]
        words += [] if build.cache else ["--no-cache"]
        if self.is_podman:
            words += ["--layers", "--force-rm", "--pull=never"]
            words.append(f"--format={'docker' if build.docker_format else 'oci'}")
        else:
            words.append("--progress=plain")
        if not (self.is_podman and self.is_local):
            # Engines keep these out of the cache key, the image and its history. They go by name alone, so
            # that a proxy's password is not in the list of processes. A local Podman hands them on unasked.
            words += [f"--build-arg={name}" for name in process.proxy_variables()]
        return words + [f"--secret=id={name},src={path.absolute()}" for name, path in build.secrets.items()]

    def isolated(self, name: str, image: str, run: Run) -> list[str]:
        """Return what follows `create` or `run` for a container with no network."""
        words = [f"--name={name}", "--pull=never", "--no-healthcheck", "--network=none"]
        if self.is_podman:
            words.append("--http-proxy=false")
        else:
            # Otherwise the client adds the proxies of its config.json, with their passwords.
            words += [f"--env={it}=" for proxy in process.PROXIES for it in (proxy, proxy.upper())]
        if run.gpu:
            words += [*self._gpus(run.devices), f"--shm-size={_SHARED_MEMORY}"]
        words += [f"--env={key}={value}" for key, value in run.env.items()]
        return [*words, f"--entrypoint={run.command[0]}", image, *run.command[1:]]

    def attached(self, options: RunOptions, *, gpu: bool) -> list[str]:
        """Return the options of `imgbuild run`, but for the user and the network."""
        words = self._gpus(options.devices or gpus.ALL) if gpu else []
        if options.ipc in (None, "private", "shareable"):
            words.append(f"--shm-size={options.shm_size or _SHARED_MEMORY}")
        if options.read_only:
            words.append("--read-only")
            # Compiled kernels are loaded from there, which an engine's own /tmp may forbid.
            has_tmp = any(it.split(":")[:2][-1].rstrip("/") == "/tmp" for it in options.volumes)
            words += [] if has_tmp else ["--tmpfs=/tmp:rw,exec,mode=1777"]
        volumes = options.absolute_volumes(make_folders=self.is_podman and self.is_local)
        words += [f"--volume={volume}" for volume in volumes]
        words += [f"--env-file={path}" for path in options.env_files]
        words += [f"--env={variable}" for variable in options.env]
        words += [f"--device={device}" for device in options.host_devices]
        words += [f"--ulimit={limit}" for limit in options.ulimits]
        single = {"workdir": options.workdir, "ipc": options.ipc, "entrypoint": options.entrypoint}
        return words + [f"--{key}={value}" for key, value in single.items() if value is not None]

    def remove(self, *containers: str) -> list[str]:
        """Removal, unlike a signal, also ends a container that has not started yet."""
        at_once = ["--ignore", "--time=0"] if self.is_podman else []
        return ["rm", "--force", "--volumes", *at_once, *containers]

    def _gpus(self, devices: gpus.Devices) -> list[str]:
        if self.is_podman:
            return gpus.podman_arguments(devices, local=self.is_local)
        return gpus.docker_arguments(self.info, devices, local=self.is_local)


class Driver(Engine):
    def __init__(self, program: str, client: Client) -> None:
        self._program = program
        self._client = client

    @abstractmethod
    def _environment(self) -> dict[str, str]:
        """Return the variables under which the program reaches this engine."""

    @abstractmethod
    def _find(self, reference: str) -> Json | None:
        """Return what `image inspect` says."""

    @abstractmethod
    def _container_options(self, image: ImageInfo, user: str | None) -> list[str]: ...

    @abstractmethod
    def _network(self, options: RunOptions) -> tuple[list[str], dict[str, str]]:
        """Return the arguments for the network of `imgbuild run`, and the program's variables."""

    def tag(self, reference: str, tag: str) -> None:
        with self._replacing(tag):
            self._tag(reference, tag)

    def run(self, reference: str, run: Run) -> Outcome:
        image = self._require(reference)
        return self._run(image.handle, run, self._container_options(image, run.user), f"running {reference}")

    def attach(self, reference: str, command: Sequence[str], *, gpu: bool, options: RunOptions) -> int:
        limits = tuple(f"--ulimit={it.partition('=')[0]}=" for it in options.ulimits)
        usual = self._container_options(self._require(reference), options.user)
        arguments = [it for it in usual if not it.startswith(limits)]
        network, env = self._network(options)
        arguments += [*network, *self._client.attached(options, gpu=gpu), "--", reference, *command]
        # The end of a run removes the container of that name, which must then be no other one.
        if options.name and self._attempt("container", "inspect", options.name).status == 0:
            remove = " ".join([*self.cli(), "rm", "--force", options.name])
            raise BadInput(
                f"a container is already called {options.name}", f"Choose another name, or run `{remove}`."
            )
        if options.detach:
            return run_detached(self._program, options.name, arguments, env)
        with temporary_container(self.name) as name:
            return run_attached(self._program, options.name or name, arguments, env)

    def _run(self, image: str, run: Run, options: Sequence[str], doing: str) -> Outcome:
        with self._container() as (name, remove):
            with process.uninterrupted():
                self._output(doing, "create", *options, *self._client.isolated(name, image, run))
            if run.send:
                self._send_files(name, run.send, doing)
            start = ["start", "--attach", *(["--sig-proxy=false"] if self._client.is_podman else []), name]
            done = self._attempt(*start, timeout=run.timeout, stop=run.stop, on_line=run.on_line, end=remove)
            if done.status in _CLIENT_STATUSES and _CLIENT_FAILED.search(done.stderr):
                if failure := start_failure(done.stderr):
                    return failure
                raise engine_error(doing, done.stderr)
            if run.receive and done.status == 0:
                self._receive_files(name, *run.receive, doing)
            return done

    @contextmanager
    def _container(self) -> Iterator[tuple[str, Callable[[], None]]]:
        """Lend a container's name, and a function that removes the container before the block ends.

        A shell removes it once its own input closes, as that does even if imgbuild is killed.
        """
        with temporary_container(self.name) as name:
            shell = ["/bin/sh", "-c", 'read -r never; exec "$@" > /dev/null 2>&1', "sh", self._program]
            command = [*shell, *self._client.remove(name)]
            with process.child(command, stdin=subprocess.PIPE, env=self._environment()) as remover:

                def remove() -> None:
                    with process.uninterrupted():
                        if remover.returncode is None:
                            remover.communicate()

                try:
                    yield name, remove
                finally:
                    remove()

    def _send_files(self, name: str, path: Path, doing: str) -> None:
        """Unpack a tar. Now and then Podman fails it, since its helper ends before the tar's padding."""
        for _ in range(3):
            with path.open("rb") as tar:
                done = self._attempt("cp", "--archive=false", "-", f"{name}:/", stdin=tar)
            if "broken pipe" not in done.stderr:
                break
        if done.status:
            raise engine_error(doing, done.stderr or done.stdout)

    def _receive_files(self, name: str, source: str, path: Path, doing: str) -> None:
        """Copy as a tar. Podman unmounts a stopped container in the background, even from under a copy."""
        for _ in range(3):
            if self._client.is_podman and self._client.is_local:
                self._attempt("container", "cleanup", name)
            with atomic_file(path) as tar:
                done = self._attempt("cp", f"{name}:{source}", "-", stdout=tar)
            if "no such file or directory" not in done.stderr:
                break
        if done.status:
            path.unlink()
            raise engine_error(doing, done.stderr or done.stdout)

    def _build(
        self, build: Build, env: Mapping[str, str], options: Sequence[str] = (), tmpdir: Path | str = ""
    ) -> None:
        """Build under the guard, which needs a local Podman's `tmpdir`, and report the steps."""
        command = [sys.executable, "-P", "-S", "-B", guard.__file__, str(tmpdir), self._program]
        command += [*self._client.build(build), *options, str(build.context.absolute())]
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        tail: deque[str] = deque(maxlen=2 * TAIL_LINES)
        announced = set()
        with (
            self._replacing(build.tag),
            # If this process is killed, `prune` waits for the guard, which then still holds the lock.
            cache_in_use() as lock,
            process.child(command, **streams, env=env, pass_fds=[lock]) as building,
        ):
            assert building.stdout
            try:
                while line := process.text(building.stdout.readline(1 << 16)):
                    if not _CHATTER.match(line):
                        tail.append(line)
                    if (step := _STEP.match(line)) and step[0] not in announced:
                        announced.add(step[0])
                        words = redact(step[1] or step[2]).split()
                        progress.say("  " + " ".join(w for w in words if not w.startswith("--mount="))[:100])
            except BaseException:
                with process.uninterrupted():
                    building.communicate()
                raise
            if building.wait():
                raise build_error(build.tag, "".join(tail), network=build.network)

    def _pull(self, reference: str, insecure: Collection[str], env: Mapping[str, str]) -> None:
        check_reference(reference)
        with progress.step(f"Pulling {reference}"):
            self._output(f"pulling {reference}", *self._client.pull(reference, insecure), env=env)

    def _tag(self, reference: str, tag: str) -> None:
        self._output(f"tagging {reference}", "tag", "--", reference, tag)

    def _look(self, reference: str) -> ImageInfo | None:
        """Describe an image, with the engine's handle in place of its ID."""
        check_reference(reference)
        found = self._find(reference)
        return image_info(found) if found else None

    def _require(self, reference: str) -> ImageInfo:
        if found := self._look(reference):
            return found
        raise SurroundingsError(f"the engine has no image {reference}", "Build or pull it first.")

    @contextmanager
    def _replacing(self, tag: str) -> Iterator[None]:
        before = self._look(tag) if tag.startswith(_OWN) else None
        yield
        self._drop_replaced(tag, before)

    def _drop_replaced(self, tag: str, before: ImageInfo | None) -> None:
        """Drop the image that lost its last name when one of imgbuild's own tags moved.

        That comes last, so the new image has by then taken over the layers that the two share.
        """
        after = self._find(before.handle) if before and tag.startswith(_OWN) else None
        if not (before and after) or after.get("RepoTags"):
            return
        if all(name.startswith((_OWN, "moby-")) for name in after.get("RepoDigests") or ()):
            # The engine refuses while a container or another image needs it.
            with suppress(SurroundingsError):
                self.remove(before.handle)

    def _attempt(self, *arguments: str, **options: Any) -> Outcome:
        return process.run([self._program, *arguments], **{"env": self._environment(), **options})

    def _output(self, doing: str, *arguments: str, **options: Any) -> str:
        done = self._attempt(*arguments, **options)
        if done.status:
            raise engine_error(doing, done.stderr or done.stdout)
        return done.stdout


def image_info(found: Json) -> ImageInfo:
    handle = "sha256:" + found["Id"].removeprefix("sha256:")
    platform, diff_ids = f"{found['Os']}/{found['Architecture']}", found["RootFS"].get("Layers") or ()
    return ImageInfo(handle, handle, platform, found["Config"] or {}, tuple(diff_ids))


def check_reference(reference: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9\[][\w.:/@\[\]-]*", reference) or ".." in reference.split("/"):
        raise BadInput(
            f"{reference!r} is not the name of an image", "Write it as REPOSITORY:TAG, or give its ID."
        )


def beyond_chains(image: Image, others: Iterable[ImageInfo | None]) -> Sequence[Layer]:
    """Return the layers after the longest prefix that `image` shares with one of the others."""
    wanted = [layer.diff_id for layer in image.layers]
    matches = (map(operator.eq, wanted, other.diff_ids) for other in others if other)
    shared = max((sum(takewhile(bool, match)) for match in matches), default=0)
    return image.layers[shared:]


def unpacking(
    engine: str, layers: Sequence[Layer], *, counted: bool
) -> AbstractContextManager[progress.Advance]:
    """Show the progress of a load, which is `counted` if the bytes pass through this process."""
    if not layers:
        return nullcontext(lambda _: None)
    size = sum(blob.size for blob in {layer.blob for layer in layers})
    what = f"{len(layers)} layer{'s' if len(layers) > 1 else ''} ({progress.format_size(size)})"
    return progress.step(f"Unpacking {what} in {engine}", size if counted else None)


def send_lacking(image: Image, lacking: Sequence[Layer], send: Callable[[Sequence[Layer]], None]) -> None:
    """Send those layers, and if that fails, all. Another process may have removed the others."""
    if len(lacking) < len(image.layers):
        try:
            return send(lacking)
        except SurroundingsError as error:
            progress.say(f"Trying again, since {error.message}")
    return send(image.layers)
