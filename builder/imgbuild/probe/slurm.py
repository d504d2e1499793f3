"""Probes under Slurm, with Apptainer on the node."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from imgbuild.errors import BadInput, SurroundingsError
from imgbuild.host import progress
from imgbuild.oci.logins import is_plain_allowed
from imgbuild.probe.images import Site, SiteRun
from imgbuild.probe.remote import (
    BackendOptions,
    ImageToProbe,
    cluster_launch,
    cut_log,
    find_client,
    out_of_time,
    quoted,
    run_client,
)

_EACH = "{architecture}"
_ON_THE_NODE = """\
cd /
apptainer=$(command -v apptainer || command -v singularity) || { echo "no apptainer on PATH" >&2; exit 127; }
for prefix in APPTAINERENV SINGULARITYENV; do
    [ -z "${CUDA_VISIBLE_DEVICES+set}" ] || export "${prefix}_CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES"
done
exec "$apptainer" exec --nv --cleanenv --no-home "$@"
"""
_FAILURES = (
    (
        r"node configuration is not available|Invalid (generic resource|feature)|Unable to allocate resources"
        r"|Unable to create step",
        "no node fits, or none became free in time",
        "Choose the partition and the GPU with --srun, as in --srun=--gres=gpu:h100:1, or raise --wait.",
    ),
    (r"DUE TO TIME LIMIT", "the job ran out of time", "Ask for more, as in --srun=--time=60."),
    (
        r"PREEMPT|CANCELLED|NODE_FAIL|[Nn]ode failure|allocation.* revoked|Force Terminated",
        "the job was evicted before it finished",
        "Run the command again, perhaps in a partition that is not preempted.",
    ),
    (r"oom.kill|Out Of Memory", "the job ran out of memory", "Ask for more, as in --srun=--mem=16G."),
    (r"no apptainer on PATH", "the node has no Apptainer", "Load its module first. srun passes PATH on."),
    (
        r"Unable to handle docker://",
        "the node cannot pull the image",
        "It must reach the registry. For a login, run `apptainer registry login` first.",
    ),
)


class Slurm:
    kind = "slurm"

    def __init__(self, options: BackendOptions) -> None:
        self._options = options
        try:
            self._extra = [word for text in options.srun for word in shlex.split(text)]
        except ValueError:
            raise BadInput("a quote in --srun is not closed", "Close it.") from None
        if self._extra and not self._extra[0].startswith("-"):
            raise BadInput(
                f"--srun starts with {self._extra[0]!r}", "Give options, as in --srun=--partition=gpu."
            )
        self._srun = find_client("srun", "Run this on the cluster's login node.")

    def sites(self, target: ImageToProbe, architectures: Sequence[str]) -> list[Site]:
        """Slurm has no common name for an architecture, so it takes the user's options to choose one."""
        if not any(_EACH in word for word in self._extra):
            return [_Job(self._srun, self._extra, target, self._options)]
        if not architectures:
            raise BadInput(f"the image has no `tested_on` to put in {_EACH}", "Pass --architecture.")
        return [
            _Job(self._srun, [word.replace(_EACH, it) for word in self._extra], target, self._options)
            for it in architectures
        ]


@dataclass(frozen=True)
class _Job:
    srun: str
    extra: Sequence[str]
    target: ImageToProbe
    options: BackendOptions

    def run(self, arguments: Sequence[str]) -> SiteRun:
        launch, reference = cluster_launch(arguments, self.target, self.options), self.target.reference
        wait = self.options.start_limit
        command = [self.srun, "--nodes=1", "--ntasks=1", f"--immediate={max(1, int(wait))}"]
        has_gpus = any(re.match(r"--gres(=|$)|--gpus|-G|--tres-per", word) for word in self.extra)
        command += [*([] if has_gpus else ["--gres=gpu:1"]), *self.extra, f"--job-name={launch.name}"]
        folder = self.target.setting("WorkingDir") or "/"
        command += ["/bin/sh", "-c", _ON_THE_NODE, "sh", f"--pwd={folder}"]
        command += ["--no-https"] if is_plain_allowed(reference.registry, self.options.insecure) else []
        # Apptainer checks what it pulls against this digest, and keeps no image ID to compare afterwards.
        command += [f"docker://{reference}", *launch.command]
        outcome = None
        try:
            with progress.step(f"Job {launch.name} under Slurm"):
                done = run_client(command, self.target.program, limit=2 * wait + launch.time_limit)
            outcome = launch.outcome(done.stdout)
        finally:
            if outcome is None:
                scancel = find_client("scancel", f"Cancel the job {launch.name} yourself.")
                run_client([scancel, f"--name={launch.name}"], limit=60, is_clean_up=True)
        if outcome:
            return SiteRun(outcome, self.target.image.id)
        for pattern, cause, remedy in _FAILURES:
            if re.search(pattern, done.stderr):
                raise SurroundingsError(cause + quoted(done.stderr), remedy)
        raise out_of_time("the job") if done.timed_out else cut_log("srun", done.stdout + done.stderr)
