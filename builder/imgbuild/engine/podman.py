"""Podman, through its command line: the user's, local or remote, or the embedded one."""

import json
import os
import re
import resource
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from imgbuild.engine import archive, gpus, process
from imgbuild.engine.attaching import SHARED_MEMORY, RunOptions
from imgbuild.engine.failures import engine_error, start_failure
from imgbuild.engine.model import (
    Build,
    ImageInfo,
    Outcome,
    Run,
    Work,
    absent,
    beyond_chains,
    check_reference,
    diff_ids_of,
    drop_replaced,
    handle_of,
    image_info,
    is_image,
    replacing,
    send_lacking,
    unpacking,
)
from imgbuild.engine.network import podman_environment, podman_network
from imgbuild.engine.temporary import temporary_container, temporary_tag
from imgbuild.errors import SurroundingsError
from imgbuild.host import progress
from imgbuild.host.cache import cache_in_use, scratch_dir, secret_dir
from imgbuild.host.files import Json, atomic_file, canonical_json
from imgbuild.oci.logins import is_plain_allowed
from imgbuild.oci.model import CONFIG, MANIFEST, Image, Layer, blob_name, layout_files
from imgbuild.oci.store import Store
from imgbuild.oci.tars import GZIP_TYPES, TAR_TYPES

# Runs one command in a Podman container.


_PODMAN_FAILED = 125


def run_container(
    podman: str, image: str, name: str, run: Run, options: Sequence[str], doing: str
) -> Outcome:
    create = [podman, "create", f"--name={name}", "--pull=never", "--no-healthcheck", *options]
    create += [f"--entrypoint={json.dumps(list(run.command))}"]
    create += ["--network=host"] if run.network else ["--network=none", "--http-proxy=false"]
    create += [f"--env={key}={value}" for key, value in run.env.items()]
    create += ["--read-only"] if run.read_only else []
    try:
        with process.uninterrupted():
            process.output(doing, [*create, image])
        if run.send:
            _send(podman, name, run.send, doing)
        outcome = _finish(podman, name, run)
        if outcome.status == _PODMAN_FAILED and "Error: unable to start container" in outcome.stderr:
            if failure := start_failure(outcome.stderr):
                return failure
            raise engine_error(doing, outcome.stderr)
        if run.receive and outcome.status == 0:
            with atomic_file(run.receive[1]) as tar:
                process.output(doing, [podman, "cp", f"{name}:{run.receive[0]}", "-"], stdout=tar)
        return outcome
    finally:
        _remove(podman, name)


def _send(podman: str, name: str, path: Path, doing: str) -> None:
    """Unpack a tar. Now and then Podman fails it, since its helper ends before the tar's padding."""
    for _ in range(3):
        with path.open("rb") as tar:
            result = process.attempt([podman, "cp", "--archive=false", "-", f"{name}:/"], stdin=tar)
        if "broken pipe" not in result.stderr:
            break
    if result.returncode:
        raise engine_error(doing, result.stderr or result.stdout)


def _finish(podman: str, name: str, run: Run) -> Outcome:
    start = [podman, "start", "--attach", "--sig-proxy=false", name]
    with process.child(start, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as client:
        started = time.monotonic()
        while not run.is_overdue(started):
            try:
                stdout, stderr = client.communicate(timeout=process.POLL)
                return Outcome(client.returncode, process.text(stdout), process.text(stderr))
            except subprocess.TimeoutExpired as running:
                if run.on_line and running.output:
                    run.on_line(process.text(running.output[-1000:]).rstrip().rpartition("\n")[2])
        # Removal, unlike a signal, also ends a container that has not started yet.
        _remove(podman, name)
        stdout, stderr = client.communicate()
    return Outcome(137, process.text(stdout), process.text(stderr), timed_out=True)


def _remove(podman: str, name: str) -> None:
    with process.uninterrupted():
        process.attempt([podman, "rm", "--force", "--time=0", "--volumes", name])


_PATIENCE = 60
_DOCKER_MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"
_LITTLE = 1_000_000
_LAYOUT_NAME = re.compile(r"localhost(/[a-z0-9]+([-.][a-z0-9]+)*)+:latest")
# Linux allows 128 kB. Only a CA bundle is larger, and that is no secret.
_LARGEST_VARIABLE = 100_000


class Podman:
    name = "podman"

    def __init__(self, program: Path, *, embedded: bool = False, single_id: bool = False) -> None:
        self._program = str(program.absolute())
        self.embedded = embedded
        self._single_id = single_id
        self._version: Json = {}

    def check(self) -> None:
        """Raise unless Podman answers. This opens its storage, and is much quicker than `podman info`."""
        try:
            answer = process.output(
                "starting Podman", [self._program, "version", "--format=json"], timeout=_PATIENCE
            )
            self._version = json.loads(answer)
        except (subprocess.TimeoutExpired, ValueError, OSError) as error:
            raise SurroundingsError(f"{self._program} does not answer", "Try `podman info`.") from error

    @property
    def _remote(self) -> bool:
        return bool(self._version.get("Server"))

    @property
    def is_local(self) -> bool:
        return not self._remote

    def describe(self) -> str:
        kind = " (embedded)" if self.embedded else " (remote)" if self._remote else ""
        return f"Podman {self._version['Server' if self._remote else 'Client']['Version']}{kind}"

    def native_platform(self) -> str:
        return str(self._version["Server" if self._remote else "Client"]["OsArch"])

    def cli(self) -> list[str]:
        return [self._program if self.embedded else "podman"]

    def build(self, build: Build) -> None:
        command = [self._program, "build", "--layers", "--force-rm", "--pull=never"]
        command.append(f"--format={'docker' if build.docker_format else 'oci'}")
        with (
            replacing(build.tag, self._look, self.remove),
            _scratch(confidential=build.confidential) as (scratch, env),
        ):
            if self._remote:
                process.run_build([*command, *process.proxy_arguments()], build, env)
                return
            # Podman copies a secret file into its storage, but a secret variable only into TMPDIR.
            files = dict(build.secrets)
            for number, (name, path) in enumerate(build.secrets.items()):
                if build.confidential and path.stat().st_size < _LARGEST_VARIABLE:
                    env[f"IMGBUILD_SECRET_{number}"] = os.fsdecode(files.pop(name).read_bytes())
                    command.append(f"--secret=id={name},env=IMGBUILD_SECRET_{number}")
            process.run_build([*command, *self._limits()], replace(build, secrets=files), env, scratch)

    def load(self, store: Store, image: Image, tag: str) -> None:
        last = self._look(tag)
        if is_image(last, image.id):
            return
        if self._look(image.id):
            self._tag(image.id, tag)
        else:
            # After an edit, the tag's last image has all but a little, and the others need no listing.
            lacking = beyond_chains(image, [diff_ids_of(last)] if last else [])
            if sum(layer.blob.size for layer in lacking) > _LITTLE:
                lacking = beyond_chains(image, self._chains())
            image = _with_its_healthcheck(store, image)
            if self._remote:
                send_lacking(image, lacking, partial(self._send, store, image, tag))
                self._tag(image.id, tag)
            else:
                with unpacking("Podman", lacking, counted=False):
                    self._pull_layout(store, image, tag)
        drop_replaced(tag, last, self._look, self.remove)

    def _pull_layout(self, store: Store, image: Image, tag: str) -> None:
        """Have Podman pull the image straight from the cache. Podman opens only the blobs that it lacks."""
        if not _LAYOUT_NAME.fullmatch(tag):
            with temporary_tag(self) as temporary:
                self._pull_layout(store, image, temporary)
                self._tag(image.id, tag)
            return
        with _scratch() as (scratch, env), cache_in_use() as lock:
            # Podman 4.3 names the image localhost/ and the layout's path, and Podman 5 after its entry.
            name = tag.removesuffix(":latest")
            path = name.removeprefix("localhost/")
            layout = scratch / path
            layout.mkdir(parents=True)
            (layout / "blobs").symlink_to(store.root.absolute() / "blobs")
            for filename, data in layout_files(image, name).items():
                (layout / filename).write_bytes(data)
            # An older Podman finds no manifest of Docker's by name.
            is_oci = image.manifest.media_type == MANIFEST
            pull = [self._program, "pull", "--quiet", f"oci:{path}:{name}" if is_oci else f"oci:{path}"]
            # If this process is killed, Podman carries on, and `prune` must wait for it.
            process.output(f"loading {tag}", pull, cwd=scratch, env=env, pass_fds=[lock])
        if not is_oci:
            self._tag(image.id, tag)

    def _chains(self) -> list[tuple[str, ...]]:
        handles = set(self._podman("listing images", "images", "--quiet").split())
        if not handles:
            return []
        # An image may go between the two calls, and the others are still printed.
        listing = process.attempt([self._program, "image", "inspect", *handles]).stdout
        return [diff_ids_of(found) for found in json.loads(listing or "[]")]

    def _send(self, store: Store, image: Image, tag: str, layers: Sequence[Layer]) -> None:
        with unpacking("Podman", layers, counted=True) as advance, scratch_dir() as scratch:
            # The remote client sends only files, and would spool a stream to /var/tmp.
            with (scratch / "image.tar").open("wb") as tar:
                tar.writelines(archive.write_archive(store, image, tag, layers, advance))
            self._podman(f"loading {tag}", "load", "--quiet", f"--input={scratch / 'image.tar'}")

    def export(self, reference: str, store: Store) -> Image:
        found = self._require(reference)
        with progress.step("Reading the image from Podman") as advance, _scratch() as (scratch, env):
            # Saving an image of Docker's format as a layout would rewrite its config.
            if not self._remote and found.get("ManifestType") == MANIFEST:
                return self._export_layout(found, store, scratch, env)
            save = [self._program, "save", "--quiet", "--format=docker-archive", found["Id"]]
            with (
                (scratch / "errors").open("wb") as errors,
                process.child(save, stdout=subprocess.PIPE, stderr=errors, env=env) as saving,
            ):
                assert saving.stdout
                if not saving.stdout.peek(1):  # type: ignore[attr-defined]
                    raise engine_error(f"saving {reference}", (scratch / "errors").read_text())
                return archive.read_archive(saving.stdout, store, diff_ids_of(found), advance)

    def _export_layout(self, found: Json, store: Store, layout: Path, env: dict[str, str]) -> Image:
        """Have Podman write the image as a layout.

        Podman skips a blob whose file is in the layout, so an empty file stands for each known layer.
        """
        diff_ids = diff_ids_of(found)
        known = {diff_id: layer for diff_id in diff_ids if (layer := store.recall(diff_id))}
        (layout / "blobs" / "sha256").mkdir(parents=True)
        for diff_id in known:
            (layout / blob_name(diff_id)).touch()
        save = [
            self._program,
            "save",
            "--quiet",
            "--format=oci-dir",
            "--uncompressed",
            "-o",
            ".",
            found["Id"],
        ]
        process.output("saving an image", save, cwd=layout, env=env)
        layers = [
            known.get(diff_id) or store.put_layer_file(layout / blob_name(diff_id), diff_id)
            for diff_id in diff_ids
        ]
        return store.put_config((layout / blob_name(handle_of(found))).read_bytes(), layers)

    def pull(self, reference: str) -> None:
        check_reference(reference)
        host, slash, _ = reference.partition("/")
        plain = ["--tls-verify=false"] if slash and is_plain_allowed(host) else []
        with progress.step(f"Pulling {reference}"), _scratch() as (_, env):
            process.output(f"pulling {reference}", [self._program, "pull", "-q", *plain, reference], env=env)

    def inspect(self, reference: str) -> ImageInfo | None:
        found = self._look(reference)
        return image_info(found, handle_of(found)) if found else None

    def tag(self, reference: str, tag: str) -> None:
        with replacing(tag, self._look, self.remove):
            self._tag(reference, tag)

    def _tag(self, reference: str, tag: str) -> None:
        self._podman(f"tagging {reference}", "tag", "--", reference, tag)

    def remove(self, reference: str) -> None:
        self._podman(f"removing {reference}", "rmi", "--ignore", "--", reference)

    def remove_work(self, work: Work) -> None:
        # A build's first container is named after its FROM. The later ones go with their images.
        containers = (work.container, f"{work.name}-working-container")
        self._podman("removing containers", "rm", "--force", "--ignore", "--time=0", "--volumes", *containers)
        labelled = f"--filter=label={Work.LABEL}={work.name}"
        if handles := self._podman("listing images", "images", "--all", "--quiet", labelled).split():
            self._podman("removing images", "rmi", "--force", "--ignore", *dict.fromkeys(handles))

    def run(self, reference: str, run: Run) -> Outcome:
        found = self._require(reference)
        options = [*self._limits(), *self._as_user(found, run.user), *self._with_gpus(run)]
        with temporary_container(self.name) as name:
            return run_container(self._program, found["Id"], name, run, options, f"running {reference}")

    def run_on_folder(self, folder: Path, run: Run, options: Sequence[str]) -> Outcome:
        user = self._as_user({"Config": {}}, run.user)
        options = [*options, *self._limits(), *user, *self._with_gpus(run), "--rootfs"]
        with temporary_container(self.name) as name:
            return run_container(self._program, f"{folder}:O", name, run, options, "running the image")

    def as_root(self) -> list[str]:
        """Return what to put before a command of the host's, to give it the IDs of a container's root."""
        return [self._program, "unshare"] if os.geteuid() else []

    def attach(
        self, reference: str, command: Sequence[str], *, gpu: bool, options: RunOptions | None = None
    ) -> int:
        options = options or RunOptions()
        arguments = [*self._limits(), *self._as_user(self._require(reference), options.user)]
        arguments += gpus.podman_arguments(options.devices or gpus.ALL, local=self.is_local) if gpu else []
        arguments += podman_network(options, local=self.is_local, embedded=self.embedded)
        arguments += options.arguments(make_folders=not self._remote)
        with temporary_container(self.name) as name:
            env = podman_environment(options)
            return process.run_attached(self._program, name, arguments, reference, command, env)

    def _with_gpus(self, run: Run) -> list[str]:
        if not run.gpu:
            return []
        return [*gpus.podman_arguments(run.devices, local=self.is_local), f"--shm-size={SHARED_MEMORY}"]

    def _limits(self) -> list[str]:
        return [] if self._remote else [f"--ulimit={limit}" for limit in own_limits()]

    def _as_user(self, found: Json, user: str | None) -> list[str]:
        wanted = user or (found["Config"] or {}).get("User") or "0"
        if not self._single_id:
            return [f"--user={user}"] if user else []
        if set(wanted.split(":")) <= {"0", "root"}:
            return ["--user=0:0"]
        progress.warn(
            f"with no subordinate IDs, the container runs as a root without privileges, not as {wanted}"
        )
        return ["--user=0:0", "--cap-drop=all"]

    def has_gpu(self) -> bool:
        if self._remote:
            info = json.loads(self._podman("asking Podman for its devices", "info", "--format=json"))
            return gpus.lists_gpu(info["host"].get("discoveredDevices"))
        return gpus.local_podman_has_gpu()

    def _look(self, reference: str) -> Json | None:
        check_reference(reference)
        result = process.attempt([self._program, "image", "inspect", reference])
        if result.returncode == 0:
            return dict(json.loads(result.stdout)[0])
        if re.search("image not known|no such (image|object)", result.stderr, re.IGNORECASE):
            return None
        raise engine_error(f"inspecting {reference}", result.stderr)

    def _require(self, reference: str) -> Json:
        if found := self._look(reference):
            return found
        raise absent(reference)

    def _podman(self, doing: str, *args: str) -> str:
        return process.output(doing, [self._program, *args])


def _with_its_healthcheck(store: Store, image: Image) -> Image:
    """Give an image a manifest of Docker's, since Podman reads a HEALTHCHECK under no other. The ID stays."""
    types = dict((GZIP_TYPES, TAR_TYPES, (CONFIG, "application/vnd.docker.container.image.v1+json")))
    blobs = [image.config, *(layer.blob for layer in image.layers)]
    config, *layers = (
        replace(it, media_type=types.get(it.media_type, it.media_type)).to_json() for it in blobs
    )
    is_possible = all("docker" in blob["mediaType"] for blob in layers)
    if not (is_possible and (image.settings.get("config") or {}).get("Healthcheck")):
        return image
    manifest = {"schemaVersion": 2, "mediaType": _DOCKER_MANIFEST, "config": config, "layers": layers}
    return replace(image, manifest=store.put(_DOCKER_MANIFEST, [canonical_json(manifest)]))


def own_limits() -> list[str]:
    """Return this process's hard limits. Podman's defaults are above what many hosts allow."""
    files, processes = (
        resource.getrlimit(kind)[1] for kind in (resource.RLIMIT_NOFILE, resource.RLIMIT_NPROC)
    )
    # Podman 4 lowers its own limit to the number of process IDs, and may not be allowed to raise it again.
    with suppress(OSError):
        most = int(Path("/proc/sys/kernel/pid_max").read_text())
        processes = most if processes < 0 else min(processes, most)
    return [f"nofile={files}:{files}", f"nproc={processes}:{processes}"]


@contextmanager
def _scratch(*, confidential: bool = False) -> Iterator[tuple[Path, dict[str, str]]]:
    """Lend a folder for Podman's temporary files, which are large and outlast an interruption."""
    with secret_dir(large=True) if confidential else scratch_dir() as folder:
        yield folder, {**os.environ, "TMPDIR": str(folder)}
