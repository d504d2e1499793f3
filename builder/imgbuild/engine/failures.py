"""Tells from an engine's output whose fault a failure is."""

import re

from imgbuild.errors import ImgbuildError, Refused, SurroundingsError
from imgbuild.host.credentials import redact
from imgbuild.host.process import Outcome

TAIL_LINES = 40
NOT_STARTED = range(125, 129)
"""What `docker run` and `podman run` exit with when the command did not start."""
FOREIGN_PROGRAM = "this engine cannot run programs of the image's architecture"

_DISK_FULL = (
    r"no space left on device|disk quota exceeded|don't have enough free space|database or disk is full"
)
_NO_NETWORK = (
    r"temporary failure (resolving|in name resolution)|could not resolve|name or service not known"
    r"|no such host|network is unreachable|no route to host|connection (refused|timed out|reset by)"
    r"|(unable to|could not|failed to) connect to|i/o timeout|read timed out"
)

# How Podman and BuildKit say that a step ran, and ended with an error of its own.
_STEP_EXITED = r"while running runtime: exit status \d|(successfully|executor failed running .*): exit code"
# Engines repeat a step's text, which is no evidence of what happened.
_QUOTED_STEP = re.compile(
    r"""STEP (\d+/\d+: .*|".*")|\[[^]\n]*\d+/\d+\] RUN .*|process ".*"|running \[.*\]|^ *\d+ \| .*""", re.M
)
# A step can print anything. Of all that, only these speak of its surroundings.
_TELLING = "|".join(
    [
        _DISK_FULL,
        r"exec /bin/sh: exec format error",
        r"(runc|crun) (run|create) failed.*|error running container: from \S*(runc|crun).*",
        # apt, pip and uv, when they give up.
        r"E: Failed to fetch .*",
        r"Retrying \(Retry\(total=0,.*(?=(\n.*){0,4}\n.*ERROR: Could not (find|install))",
        r"Could not (fetch URL|install packages due to an OSError).*",
        r"error: (Failed to fetch|Request failed after).*(\n.*Caused by: .*)*",
    ]
)

# What the output says, the reason, and the remedy. The first match wins.
_SURROUNDINGS = (
    (
        _DISK_FULL,
        "the disk is full",
        "Free space with `imgbuild prune` or by removing images from the engine. The next run carries on.",
    ),
    (
        r"cannot connect to (the docker daemon|podman)|error during connect|error reading from server"
        r"|error waiting for container",
        "the engine does not answer",
        "Start it (on macOS: Docker Desktop, or `podman machine start`), then run the command again.",
    ),
    (
        r"buildx component is missing|'buildx' is not a docker command",
        "Docker's client has no buildx plug-in",
        "Install it (docker-buildx-plugin from Docker, or docker-buildx from Debian or Ubuntu), "
        "or use --engine podman.",
    ),
    (
        r"requirement error|requirements not met",
        "the host's driver is too old for the image's CUDA",
        "Upgrade the driver, or use an image with an older CUDA.",
    ),
    (
        r"unresolvable CDI devices|stat nvidia\.com/gpu=",
        "the engine cannot give a container a GPU",
        "Run `sudo nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`, again after each new driver. "
        "`nvidia-ctk cdi list` shows the devices.\n"
        "Podman 4 reads the file of toolkit 1.19.1 or newer only with "
        "`--feature-flag no-additional-gids-for-device-nodes`, and Podman 3 reads none.",
    ),
    (
        r"could not select device driver|failed to discover GPU vendor|nvidia-container-cli: ",
        "the engine cannot give a container a GPU",
        "Check `nvidia-smi`, and install the NVIDIA Container Toolkit. Podman also needs "
        "`sudo nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`, again after each new driver.",
    ),
    (
        _NO_NETWORK,
        "the network failed",
        "Check the connection and the proxy variables. The next run carries on.",
    ),
    (
        r"certificate verif(y|ication) failed|certificate signed by unknown authority",
        "a server's certificate is not trusted",
        "Behind a proxy that inspects TLS, name its CA bundle in SSL_CERT_FILE, and give it to the engine.",
    ),
    (
        r"exec format error",
        FOREIGN_PROGRAM,
        "Install QEMU's binfmt handlers (Debian: qemu-user-static), or use a host of that architecture.",
    ),
    (
        r"(runc|crun) (run|create) failed|error running container: from \S*(runc|crun)|error setting rlimit",
        "the engine could not start a container",
        "See docs/setup.md for what each engine needs.",
    ),
)
# A runtime reports a missing program as its own failure, though the Dockerfile named it.
_MISSING_PROGRAM = (
    r"exec: .*(no such file or directory|executable file not found)|executable file `.*` not found"
)


class StepFailed(Refused):
    """A Dockerfile is at fault. A full disk, a dead network or a broken engine is a SurroundingsError."""


class EngineError(SurroundingsError):
    """An engine's command failed."""

    def __init__(self, doing: str, output: str, reason: str = "", remedy: str = "") -> None:
        super().__init__(f"{doing} failed{reason and ' because '}{reason}:\n{_tail(output)}", remedy)
        self.output = output
        """The engine's own words, which may hold the host's paths."""
        self.reason = reason
        """Why it failed, in words that hold nothing of the host's. Empty if that is not known."""


class NoNetwork(SurroundingsError):
    """A container cannot have the network or the ports that were asked for, with or without a GPU."""


class NotDocker(SurroundingsError):
    """Podman is standing in for Docker's client or its daemon."""


def start_failure(output: str) -> Outcome | None:
    """Return what a shell would report, if a container did not start because its command cannot be run."""
    if re.search(_MISSING_PROGRAM, output, re.IGNORECASE):
        return Outcome(127, "", output)
    return (
        Outcome(126, "", output) if re.search(r"exec: .*(permission denied|is a directory)", output) else None
    )


def engine_error(doing: str, output: str) -> EngineError:
    """Return the error for an engine command that failed while `doing` something ("loading IMAGE")."""
    return EngineError(doing, output, *_diagnosis(output))


def build_error(tag: str, output: str, *, network: bool) -> ImgbuildError:
    evidence = _QUOTED_STEP.sub("", output)
    if re.search(_STEP_EXITED, output):
        telling = _TELLING if network else f"{_TELLING}|{_NO_NETWORK}"
        evidence = "\n".join(match[0] for match in re.finditer(telling, evidence, re.IGNORECASE))
    reason, remedy = _diagnosis(evidence, network)
    if reason and not re.search(_MISSING_PROGRAM, output):
        return EngineError(f"building {tag}", output, reason, remedy)
    return StepFailed(
        f"building {tag} failed:\n{_tail(output)}", "Fix the step that failed, then build again."
    )


def _diagnosis(evidence: str, network: bool = True) -> tuple[str, str]:
    for pattern, reason, remedy in _SURROUNDINGS:
        if re.search(pattern, evidence, re.IGNORECASE):
            if pattern == _NO_NETWORK and not network:
                return reason, "This build had no network, and a step needs it. Build once while online."
            return reason, remedy
    return "", ""


def _tail(output: str) -> str:
    """Return the last lines. A long one keeps its end too, which is where an engine puts the cause."""
    lines = [line for line in redact(output).splitlines() if line.strip()][-TAIL_LINES:]
    return "\n".join(f"  {line if len(line) <= 500 else f'{line[:200]} ... {line[-300:]}'}" for line in lines)
