"""Podman, through its command line: the user's, local or remote, or the embedded one."""

import json
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from imgbuild import progress
from imgbuild.engine import archive, process
from imgbuild.engine.failures import engine_error
from imgbuild.engine.model import Build, ImageInfo, Outcome, Run
from imgbuild.errors import SurroundingsError
from imgbuild.files import atomic_file, scratch_dir
from imgbuild.oci import model
from imgbuild.oci.model import Image, Json
from imgbuild.oci.store import Store

_GPU = "--device=nvidia.com/gpu=all"


class Podman:
    name = "podman"

    def __init__(self, program: Path | str, kind: str = "") -> None:
        self._program = str(program)
        self._kind = kind

    @cached_property
    def _info(self) -> Json:
        info: Json = json.loads(self._podman("asking Podman about itself", "info", "--format=json"))
        return info

    def check(self) -> None:
        self.describe()

    def describe(self) -> str:
        return f"Podman {self._info['version']['Version']}" + (f" ({self._kind})" if self._kind else "")

    def cli(self) -> list[str]:
        return [self._program]

    def build(self, build: Build) -> None:
        process.run_build([self._program, "build", "--layers", "--force-rm", "--pull=never"], build)

    def load(self, store: Store, image: Image, tag: str) -> None:
        if self.inspect(image.id) is None:
            with progress.step(f"Loading {tag} into Podman"), scratch_dir() as layout:
                (layout / "blobs").symlink_to(store.root / "blobs")
                (layout / "oci-layout").symlink_to(store.root / "oci-layout")
                (layout / "index.json").write_bytes(archive.layout_index(image, {model.REF_NAME: tag}))
                process.output(f"loading {tag}", [self._program, "pull", "-q", f"oci:.:{tag}"], cwd=layout)
        self.tag(image.id, tag)

    def export(self, reference: str, store: Store) -> Image:
        info = self.inspect(reference)
        assert info
        with progress.step(f"Reading {reference} from Podman"), scratch_dir() as layout:
            blobs = layout / "blobs" / "sha256"
            blobs.mkdir(parents=True)
            for diff_id in filter(store.recall, info.diff_ids):
                (blobs / diff_id[7:]).touch()
            save = [self._program, "save", "-q", "--format=oci-dir", "--uncompressed", "-o", ".", info.handle]
            process.output(f"exporting {reference}", save, cwd=layout)
            layers = [store.recall(d) or archive.keep_layer(store, blobs / d[7:], d) for d in info.diff_ids]
            return store.put_config((blobs / info.id[7:]).read_bytes(), layers)

    def pull(self, reference: str) -> None:
        self._podman(f"pulling {reference}", "pull", "-q", "--", reference)

    def inspect(self, reference: str) -> ImageInfo | None:
        result = process.attempt([self._program, "image", "inspect", "--", reference])
        if result.returncode:
            if "image not known" in result.stderr:
                return None
            raise engine_error(f"inspecting {reference}", result.stderr)
        found = json.loads(result.stdout)[0]
        image_id = f"sha256:{found['Id']}"
        platform = f"{found['Os']}/{found['Architecture']}"
        diff_ids = tuple(found["RootFS"].get("Layers") or ())
        return ImageInfo(image_id, image_id, platform, found.get("Config") or {}, diff_ids)

    def tag(self, reference: str, tag: str) -> None:
        self._podman(f"tagging {reference}", "tag", "--", reference, tag)

    def remove(self, reference: str) -> None:
        self._podman(f"removing {reference}", "rmi", "--ignore", "--no-prune", "--", reference)

    def run(self, reference: str, run: Run) -> Outcome:
        name, doing = process.container_name(), f"running {reference}"
        options = [f"--name={name}", "--pull=never", f"--entrypoint={json.dumps(list(run.command))}"]
        options += ["--network=host"] if run.network else ["--network=none", "--http-proxy=false"]
        options += [f"--env={key}={value}" for key, value in run.env.items()]
        options += [f"--user={run.user}"] if run.user else []
        options += ["--read-only"] if run.read_only else []
        options += [_GPU] if run.gpu else []
        try:
            self._podman(doing, "create", *options, "--", reference)
            if run.send:
                with run.send.open("rb") as tar:
                    process.output(
                        doing, [self._program, "cp", "--archive=false", "-", f"{name}:/"], stdin=tar
                    )
            start = [self._program, "start", "--attach", name]
            timed_out = False
            with process.child(start, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as client:
                try:
                    stdout, stderr = client.communicate(timeout=run.timeout)
                except subprocess.TimeoutExpired:
                    timed_out = True
                    process.attempt([self._program, "kill", name])
                    stdout, stderr = client.communicate()
            outcome = Outcome(client.returncode, process.text(stdout), process.text(stderr), timed_out)
            if run.receive and outcome.status == 0:
                with atomic_file(run.receive[1]) as tar:
                    process.output(doing, [self._program, "cp", f"{name}:{run.receive[0]}", "-"], stdout=tar)
            return outcome
        finally:
            process.attempt([self._program, "rm", "--force", "--time=0", "--volumes", name])

    def attach(self, reference: str, command: Sequence[str], *, gpu: bool) -> int:
        return process.run_attached(self._program, [_GPU] if gpu else [], reference, command)

    def has_gpu(self) -> bool:
        return any(Path("/etc/cdi").glob("nvidia*"))

    def _podman(self, doing: str, *args: str) -> str:
        return process.output(doing, [self._program, *args])
