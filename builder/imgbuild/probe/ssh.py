"""Probes on a host that has only an SSH server, and Docker or Podman."""

import json
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from imgbuild.engine import gpus
from imgbuild.engine.driver import Client
from imgbuild.engine.failures import NOT_STARTED, engine_error
from imgbuild.engine.model import Run
from imgbuild.errors import BadInput, SurroundingsError
from imgbuild.host import progress
from imgbuild.host.files import Json
from imgbuild.host.process import Outcome
from imgbuild.probe.images import Site, SiteRun, with_gpus_if_possible
from imgbuild.probe.remote import (
    BackendOptions,
    ImageToProbe,
    Launch,
    cut_log,
    find_client,
    out_of_time,
    quoted,
    run_client,
)

_ADDRESS = re.compile(r"ssh://(?:(\w[\w.@-]*)@)?(\w[\w.-]*|\[[0-9a-fA-F:.]+\])(?::([0-9]{1,5}))?/?")
_SSH_FAILED = 255
_PATIENCE = 120


class Ssh:
    kind = "ssh"

    def __init__(self, address: str, options: BackendOptions) -> None:
        if not (parts := _ADDRESS.fullmatch(address)):
            raise BadInput(
                "--on is not ssh://[USER@]HOST[:PORT]", "Keys and other options go in ~/.ssh/config."
            )
        user, self.host, port = parts.groups()
        self.options = options
        self._ssh = [find_client("ssh", "Install OpenSSH's client."), "-T", "-oBatchMode=yes"]
        self._ssh += [
            "-oServerAliveInterval=15",
            *(["-l", user] if user else []),
            *(["-p", port] if port else []),
        ]

    def sites(self, target: ImageToProbe, architectures: Sequence[str]) -> list[Site]:
        return [_Container(self, target)]

    def run(
        self, command: Sequence[str], given: str = "", *, limit: float = _PATIENCE, is_clean_up: bool = False
    ) -> Outcome:
        ssh = [*self._ssh, "--", self.host.strip("[]"), shlex.join(command)]
        done = run_client(ssh, given, limit=limit, is_clean_up=is_clean_up)
        if done.timed_out and not is_clean_up:
            raise out_of_time(f"`{' '.join(command[:2])}` on {self.host}")
        if done.status == _SSH_FAILED and not is_clean_up:
            raise SurroundingsError(
                f"the connection to {self.host} failed{quoted(done.stderr)}",
                "Check that `ssh` gets there with no question asked: by a key or an agent, to a known host.",
            )
        return done

    def engine(self) -> tuple[str, Json]:
        """Return the first engine that answers, and what it says of itself."""
        said = ""
        for name in [self.options.engine] if self.options.engine else ["docker", "podman"]:
            done = self.run([name, "info", "--format", "{{json .}}"])
            # A login script may print first.
            info = json.loads(found[0]) if (found := re.search(r"(?m)^\{.*\}$", done.stdout)) else {}
            if done.status == 0 and info and not info.get("ServerErrors"):
                return name, info
            said += done.stderr
        raise SurroundingsError(
            f"no engine answers on {self.host}{quoted(said)}",
            "Install Docker or Podman there, on the PATH of a shell that is not interactive.",
        )


@dataclass(frozen=True)
class _Container:
    ssh: Ssh
    target: ImageToProbe

    def run(self, arguments: Sequence[str]) -> SiteRun:
        ssh, options, reference = self.ssh, self.ssh.options, str(self.target.reference)
        engine, info = ssh.engine()
        # Podman may also answer to the name docker.
        client = Client(is_podman="host" in info, is_local=False, info=info)
        is_kept = not options.remove or self._handle(engine) is not None

        def start(devices: gpus.Devices) -> Outcome:
            return self._probe(engine, client, handle, devices, arguments)

        try:
            handle = self._pull(engine, client)
            devices = gpus.ALL if options.probing.devices is None else options.probing.devices
            outcome, error = with_gpus_if_possible(start, devices, options.require_gpu)
        finally:
            if not is_kept:
                ssh.run([engine, "rmi", reference], is_clean_up=True)
        return SiteRun(outcome, self.target.image.id, error)

    def _pull(self, engine: str, client: Client) -> str:
        ssh, reference = self.ssh, self.target.reference
        with progress.step(f"Pulling {reference} on {ssh.host}"):
            pull = client.pull(str(reference), ssh.options.insecure)
            done = ssh.run([engine, *pull], limit=ssh.options.start_limit)
        if done.status:
            raise SurroundingsError(
                f"{ssh.host} cannot pull the image{quoted(done.stderr)}",
                f"It must reach the registry by that name. For a login, run `{engine} login` there.",
            )
        handle = self._handle(engine)
        if not (handle and self.target.is_named_by(handle)):
            raise SurroundingsError(
                f"{ssh.host} did not get the image {self.target.image.id}", "Check its registry mirrors."
            )
        return handle

    def _handle(self, engine: str) -> str | None:
        done = self.ssh.run([engine, "image", "inspect", "--format", "{{.Id}}", str(self.target.reference)])
        found = re.search(r"[0-9a-f]{64}$", done.stdout.strip()) if done.status == 0 else None
        return f"sha256:{found[0]}" if found else None

    def _probe(
        self, engine: str, client: Client, handle: str, devices: gpus.Devices, arguments: Sequence[str]
    ) -> Outcome:
        ssh, outcome = self.ssh, None
        launch = Launch(arguments, ssh.options.probing.time_limit)
        # csh takes no line break in an argument.
        words = [f"exec({word!r})" if "\n" in word else word for word in launch.command]
        run = Run(words, gpu=True, devices=devices) if devices else Run(words, env=gpus.HIDDEN)
        command = [engine, "run", "--rm", "--interactive", *client.isolated(launch.name, handle, run)]
        try:
            with progress.step(f"Probing on {ssh.host}"):
                done = ssh.run(command, self.target.program, limit=launch.time_limit + _PATIENCE)
                outcome = launch.outcome(done.stdout)
                if done.status in NOT_STARTED and not outcome:
                    raise engine_error(f"starting a container on {ssh.host}", done.stderr)
        finally:
            # A container outlives the connection that started it.
            if outcome is None:
                ssh.run(
                    ["sh", "-c", '"$0" kill "$1"; "$0" rm --force "$1"', engine, launch.name],
                    is_clean_up=True,
                )
        if outcome is None:
            raise cut_log(f"the container on {ssh.host}", done.stdout + done.stderr)
        return outcome
