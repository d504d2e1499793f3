"""Docker, with either image store: the Engine API for images and containers, BuildKit for builds."""

import itertools
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import requests
from docker.errors import APIError, NotFound
from docker.types import DeviceRequest
from docker.utils import parse_repository_tag

from imgbuild.engine import archive, gpus, process
from imgbuild.engine.archive import CHUNK
from imgbuild.engine.attaching import SHARED_MEMORY, RunOptions
from imgbuild.engine.docker_api import Daemon, explained, pushed_image
from imgbuild.engine.failures import engine_error, start_failure
from imgbuild.engine.gpus import ALL, Devices, cdi_names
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
    image_info,
    is_image,
    platform_of,
    replacing,
    send_lacking,
    unpacking,
)
from imgbuild.engine.temporary import temporary_container, temporary_tag
from imgbuild.errors import SurroundingsError
from imgbuild.host import progress
from imgbuild.host.cache import Folder, read_sealed, sealed
from imgbuild.host.files import Json, atomic_file, write_atomic
from imgbuild.host.platforms import find_platform
from imgbuild.oci.model import Image, Layer, digest_of
from imgbuild.oci.store import Store

# Runs one command in a Docker container.


_TURNS_A_LINE = 50


def run_container(api: Any, image: str, platform: str, run: Run, *, cdi: bool = False) -> Outcome:
    with ExitStack() as stack:
        if run.send and run.read_only:
            # Docker refuses to copy into a read-only root, so the files become a layer first.
            carrier = stack.enter_context(_container(api, image, platform, Run(run.command, send=run.send)))
            with process.uninterrupted():
                image = api.commit(carrier)["Id"]
                stack.callback(_quietly, api.remove_image, image, noprune=True)
        container = stack.enter_context(_container(api, image, platform, run, cdi))
        outcome = _finish(api, container, run)
        if run.receive and outcome.status == 0:
            with atomic_file(run.receive[1]) as tar:
                tar.writelines(api.get_archive(container, run.receive[0], CHUNK)[0])
        return outcome


def gpu_request(devices: Devices, cdi: bool) -> DeviceRequest:
    if cdi:
        return DeviceRequest(driver="cdi", device_ids=cdi_names(devices))
    if devices == ALL:
        return DeviceRequest(count=-1, capabilities=[["gpu"]])
    return DeviceRequest(device_ids=list(devices), capabilities=[["gpu"]])


@contextmanager
def _container(api: Any, image: str, platform: str, run: Run, cdi: bool = False) -> Iterator[str]:
    host = api.create_host_config(
        network_mode="host" if run.network else "none",
        read_only=run.read_only,
        tmpfs={"/tmp": "exec,mode=1777"} if run.read_only else None,
        device_requests=[gpu_request(run.devices, cdi)] if run.gpu else None,
        shm_size=SHARED_MEMORY if run.gpu else None,
        # The daemon's default driver may keep nothing that can be read back.
        log_config={"type": "json-file"},
    )
    with temporary_container("docker") as name, ExitStack() as stack:
        stack.callback(_quietly, api.remove_container, name, force=True, v=True)
        with process.uninterrupted():
            api.create_container(
                image,
                name=name,
                platform=platform,
                entrypoint=list(run.command),
                environment=dict(run.env),
                user=run.user,
                healthcheck={"test": ["NONE"]},
                host_config=host,
                use_config_proxy=run.network,
            )
        if run.send and not run.read_only:
            with run.send.open("rb") as tar:
                api.put_archive(name, "/", tar)
        yield name


def _finish(api: Any, container: str, run: Run) -> Outcome:
    try:
        api.start(container)
    except APIError as error:
        if outcome := start_failure(str(error.explanation)):
            return outcome
        raise
    started, ended, expired = time.monotonic(), threading.Event(), threading.Event()

    def watch() -> None:
        turns = itertools.count(1)
        while not run.is_overdue(started):
            if ended.wait(process.POLL):
                return
            if run.on_line and next(turns) % _TURNS_A_LINE == 0:
                with suppress(requests.RequestException):
                    lines = process.text(api.logs(container, stdout=True, stderr=False)).splitlines()
                    run.on_line(lines[-1] if lines else "")
        expired.set()
        _quietly(api.kill, container)

    try:
        threading.Thread(target=watch).start()
        status = api.wait(container)["StatusCode"]
    finally:
        ended.set()
    stdout = process.text(api.logs(container, stdout=True, stderr=False))
    stderr = process.text(api.logs(container, stdout=False, stderr=True))
    return Outcome(status, stdout, stderr, expired.is_set() and status != 0)


def _quietly(call: Any, *args: object, **options: object) -> None:
    """Run a clean-up, which must finish and must not hide the error that led to it."""
    with process.uninterrupted(), suppress(requests.RequestException):
        call(*args, **options)


class Docker:
    name = "docker"

    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._api = daemon.api
        self._containerd = "io.containerd.snapshotter" in str(daemon.info.get("DriverStatus"))

    def describe(self) -> str:
        store = "containerd" if self._containerd else "classic"
        return f"Docker {self._daemon.info['ServerVersion'].partition('+')[0]} ({store} store)"

    def native_platform(self) -> str:
        found = find_platform(machine := self._daemon.info["Architecture"])
        return found.name if found else f"linux/{machine}"

    def cli(self) -> list[str]:
        return ["docker"]

    def build(self, build: Build) -> None:
        env = {
            **self._daemon.environment(),
            "DOCKER_BUILDKIT": "1",
            # The builder named after the context is the daemon's own, and no other sees its images.
            "BUILDX_BUILDER": self._daemon.context,
            "BUILDX_NO_DEFAULT_ATTESTATIONS": "1",
        }
        command = [self._daemon.program, "build", "--progress=plain", *process.proxy_arguments()]
        with replacing(build.tag, self._look, self.remove):
            process.run_build(command, build, env)

    def load(self, store: Store, image: Image, tag: str) -> None:
        handle = image.manifest.digest if self._containerd else image.id
        noted = not self._containerd or _read_note(handle).get("blobs")
        last = self._look(tag)
        if noted and is_image(last, handle):
            # Even tagging it again would wait for the daemon's disk.
            return
        if self._look(handle):
            self._tag(handle, tag)
        elif self._containerd and last:
            # Docker names an image before it unpacks it. Were the tag to move then, containerd could
            # collect the last image's snapshots while the new layers are being put on top of them.
            with temporary_tag(self) as temporary:
                self._send_lacking(store, image, temporary)
                self._tag(handle, tag)
        else:
            self._send_lacking(store, image, tag)
        if self._containerd:
            _write_note(handle, image.id, [layer.blob.digest for layer in image.layers])
        drop_replaced(tag, last, self._look, self.remove)

    def _send_lacking(self, store: Store, image: Image, tag: str) -> None:
        send_lacking(image, self._lacking(image), partial(self._send, store, image, tag))

    def _lacking(self, image: Image) -> Sequence[Layer]:
        with explained("listing images"):
            handles = set(self._api.images(quiet=True))
        if self._containerd:
            # This store keeps blobs, and accepts an archive without those that it has.
            held = {digest for handle in handles for digest in _read_note(handle).get("blobs", ())}
            return [layer for layer in image.layers if layer.blob.digest not in held]
        # This one keeps chains of layers, and never opens the file of a layer whose chain it has.
        found = filter(None, map(self._look, handles))
        return beyond_chains(image, map(diff_ids_of, found))

    def _send(self, store: Store, image: Image, tag: str, layers: Sequence[Layer]) -> None:
        with unpacking("Docker", layers, counted=True) as advance, explained(f"loading {tag}"):
            content = archive.write_archive(store, image, tag, layers, advance)
            for message in self._api.load_image(content, quiet=True):
                said = message.get("error") or message.get("stream", "")
                if "error" in message or said.startswith("Error unpacking"):
                    if self._containerd:
                        # It records the image before it unpacks it.
                        with suppress(SurroundingsError):
                            self.remove(image.manifest.digest)
                    raise engine_error(f"loading {tag}", said)

    def export(self, reference: str, store: Store) -> Image:
        found = self._require(reference)
        diff_ids, image = diff_ids_of(found), None
        with progress.step("Reading the image from Docker") as advance:
            if self._containerd and self._daemon.local and any(map(store.recall, diff_ids)):
                with explained("saving an image"):
                    image = pushed_image(self, self._api, found["Id"], diff_ids, store)
            if image is None:
                with self._saved(found) as stream:
                    image = archive.read_archive(stream, store, diff_ids, advance)
        if self._containerd and not _read_note(found["Id"]):
            _write_note(found["Id"], image.id)
        return image

    @contextmanager
    def _saved(self, found: Json) -> Iterator[IO[bytes]]:
        """Stream `docker save`. The SDK's own call gives no way to hang up early."""
        url = f"{self._api.base_url}/v{self._api.api_version}/images/{found['Id']}/get"
        with explained("saving an image"), self._api.get(url, stream=True) as response:
            if not response.ok:
                raise engine_error("saving an image", response.text)
            yield response.raw

    def pull(self, reference: str) -> None:
        # The client, unlike the SDK, knows every kind of credential store.
        command = [self._daemon.program, "pull", "--quiet", "--", reference]
        with progress.step(f"Pulling {reference}"):
            process.output(f"pulling {reference}", command, env=self._daemon.environment())

    def inspect(self, reference: str) -> ImageInfo | None:
        found = self._look(reference)
        if found is None:
            return None
        if not self._containerd:
            return image_info(found, found["Id"])
        if not _read_note(found["Id"]):
            with self._saved(found) as stream:
                _write_note(found["Id"], digest_of(archive.read_config(stream, diff_ids_of(found))))
        return image_info(found, _read_note(found["Id"])["config"])

    def tag(self, reference: str, tag: str) -> None:
        with replacing(tag, self._look, self.remove):
            self._tag(reference, tag)

    def _tag(self, reference: str, tag: str) -> None:
        with explained(f"tagging {reference}"):
            self._api.tag(reference, *parse_repository_tag(tag))

    def remove(self, reference: str) -> None:
        with explained(f"removing {reference}"), suppress(NotFound):
            self._api.remove_image(reference)

    def remove_work(self, work: Work) -> None:
        """Remove the work's container. BuildKit leaves neither containers nor images."""
        with explained("removing a container"), suppress(NotFound):
            self._api.remove_container(work.container, force=True, v=True)

    def run(self, reference: str, run: Run) -> Outcome:
        found = self._require(reference)
        cdi = gpus.uses_cdi(self._daemon.info)
        if run.gpu:
            devices, variables = gpus.hand_over(run.devices, local=self._daemon.local, cdi=cdi)
            run = replace(run, devices=devices, env={**variables, **run.env})
        with explained(f"running {reference}"):
            return run_container(self._api, found["Id"], platform_of(found), run, cdi=cdi)

    def attach(
        self, reference: str, command: Sequence[str], *, gpu: bool, options: RunOptions | None = None
    ) -> int:
        options = options or RunOptions()
        arguments = [f"--platform={platform_of(self._require(reference))}"]
        if gpu:
            devices = options.devices or gpus.ALL
            arguments += gpus.docker_arguments(self._daemon.info, devices, local=self._daemon.local)
        arguments += options.arguments(make_folders=False)
        arguments += [f"--publish={port}" for port in options.ports]
        arguments += [f"--network={options.network}"] if options.network else []
        arguments += [f"--user={options.user}"] if options.user else []
        with temporary_container(self.name) as name:
            program, env = self._daemon.program, self._daemon.environment()
            return process.run_attached(program, name, arguments, reference, command, env)

    def has_gpu(self) -> bool:
        return gpus.docker_has_gpu(self._daemon.info, local=self._daemon.local)

    def _look(self, reference: str) -> Json | None:
        check_reference(reference)
        with explained(f"inspecting {reference}"), suppress(NotFound):
            found: Json = self._api.inspect_image(reference)
            return found
        return None

    def _require(self, reference: str) -> Json:
        if found := self._look(reference):
            return found
        raise absent(reference)


# The containerd store names an image by its manifest's digest, and tells neither the config's digest nor
# the blobs'. A note holds both. They follow from the manifest, so it is true of every daemon, for ever.


def _note(handle: str) -> Path:
    return Folder.DOCKER.path() / f"{handle.removeprefix('sha256:')}.json"


def _read_note(handle: str) -> Json:
    return read_sealed(_note(handle)) or {}


def _write_note(handle: str, config: str, blobs: Sequence[str] = ()) -> None:
    write_atomic(_note(handle), sealed({"config": config, "blobs": blobs}))
