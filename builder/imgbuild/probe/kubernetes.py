"""Probes on Kubernetes, through the user's kubectl."""

import json
import re
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from imgbuild.check.gpus import gpu_number
from imgbuild.errors import BadInput, SurroundingsError
from imgbuild.host import progress, tasks
from imgbuild.host.cache import scratch_dir
from imgbuild.host.files import MALFORMED, Json
from imgbuild.host.process import Outcome
from imgbuild.probe.images import Site, SiteRun
from imgbuild.probe.remote import (
    BackendOptions,
    ImageToProbe,
    Launch,
    cluster_launch,
    cut_log,
    find_client,
    out_of_time,
    quoted,
    run_client,
)
from imgbuild.spec.reading import read_yaml

_GPU = "nvidia.com/gpu"
_CONTAINER = "probe"
_MAJOR, _MINOR = f"{_GPU}.compute.major", f"{_GPU}.compute.minor"
_DRIVER = "nvidia.com/cuda.driver-version.major"
_FIRST_USER = 1000
"""What a spec's `user` gets, if it is a name."""
_NO_PULL = ("InvalidImageName", "ErrImageNeverPull")
_NO_START = ("CreateContainerConfigError", "CreateContainerError", "StartError", "ContainerCannotRun")
_PATIENCE = 90
_GRACE = 90
"""Seconds for an autoscaler to answer, or for the kubelet's next three pulls.

Cluster Autoscaler lets a pod that wants a GPU age for 30 s first.
"""
_BUSY_REGISTRY = re.compile(
    r"QPS exceeded|reset by|timed? ?out|deadline|EOF|too ?many ?req|: (429|50\d) ", re.I
)
_OTHER_USER = re.compile(r"runAsUser|security context constraint")
_PASSING = re.compile(r"refused|reset by|timed? ?out|no answer|EOF|unable to handle|[Tt]oo ?[Mm]any ?[Rr]eq")


class _UserRefused(SurroundingsError):
    """The namespace has its own range of users."""


class Kubernetes:
    kind = "kubernetes"

    def __init__(self, options: BackendOptions) -> None:
        self.options = options
        self._patch = _read_patch(options.patch) if options.patch else None
        self._kubectl = [find_client("kubectl", "Install it. It uses your kubeconfig.")]
        self._kubectl += [f"--context={options.context}"] if options.context else []
        self._kubectl += [f"--namespace={options.namespace}"] if options.namespace else []

    def sites(self, target: ImageToProbe, architectures: Sequence[str]) -> list[Site]:
        return [_Job(self, target, it) for it in architectures] or [_Job(self, target, None)]

    def attempt(self, *arguments: str, given: str = "", to_the_end: bool = False) -> Outcome:
        return run_client([*self._kubectl, *arguments], given, limit=_PATIENCE, is_clean_up=to_the_end)

    def ask(self, doing: str, *arguments: str) -> str:
        """Read something, and bear with a server that is away for a moment."""
        for pause in (1, 3, 0):
            done = self.attempt(*arguments)
            if done.status == 0:
                return done.stdout
            if not _PASSING.search(done.stderr):
                break
            tasks.sleep(pause)
        raise _refusal(doing, done)

    def items(self, kind: str, selector: str) -> list[Json] | None:
        """List what the least role need not be allowed to see."""
        done = self.attempt("get", kind, selector, "--output=json")
        return None if done.status else list(json.loads(done.stdout)["items"])

    def patched(self, job: Json) -> Json:
        if self._patch is None:
            return job
        with scratch_dir() as folder:
            (folder / "patch.json").write_text(json.dumps(self._patch, default=str))
            options = ["--local", "--filename=-", f"--patch-file={folder / 'patch.json'}", "--output=json"]
            done = self.attempt("patch", *options, given=json.dumps(job))
        if done.status:
            raise BadInput(f"{self.options.patch} does not fit a Job{quoted(done.stderr)}", "Correct it.")
        result: Json = json.loads(done.stdout)
        if _essence(result) != _essence(job):
            raise BadInput(
                f"{self.options.patch} changes what runs",
                f"Leave the Job's name, and the image, command and args of the container `{_CONTAINER}`.",
            )
        return result


@dataclass(frozen=True)
class _Job:
    cluster: Kubernetes
    target: ImageToProbe
    architecture: str | None

    def run(self, arguments: Sequence[str]) -> SiteRun:
        try:
            return self._run(arguments, names_user=True)
        except _UserRefused:
            return self._run(arguments, names_user=False)

    def _run(self, arguments: Sequence[str], *, names_user: bool) -> SiteRun:
        cluster, options = self.cluster, self.cluster.options
        launch = cluster_launch(arguments, self.target, options)
        job = _job_manifest(
            self.target, self.architecture, launch, options.start_limit, names_user=names_user
        )
        job = cluster.patched(job)
        created = None
        try:
            created = cluster.attempt("create", "--filename=-", given=json.dumps(job), to_the_end=True)
            if created.status:
                raise _refusal("creating a Job", created)
            pod = self._finished_pod(launch)
            log = cluster.ask("reading the log", "logs", pod["metadata"]["name"], f"--container={_CONTAINER}")
        finally:
            self._delete(launch.name, was_created=created is None or created.status == 0)
        if (outcome := launch.outcome(log)) is None:
            raise cut_log("the pod", log)
        ran = re.search(r"sha256:[0-9a-f]{64}$", _container_of(pod).get("imageID", ""))
        if not (ran and self.target.is_named_by(ran[0])):
            raise SurroundingsError(
                f"the pod ran {ran[0] if ran else 'an unnamed image'}, which is not {self.target.reference}",
                "Look for an admission webhook or a mirror that replaces images.",
            )
        return SiteRun(outcome, self.target.image.id)

    def _send_program(self, pod: str) -> None:
        """kubectl may stay attached until its time is up, while the probe runs."""
        options = ["--stdin", "--quiet", f"--container={_CONTAINER}"]
        done = self.cluster.attempt("attach", pod, *options, given=self.target.program)
        if done.status and not done.timed_out:
            raise _refusal("attaching to the pod, which `probe_files` of this size need", done)

    def _delete(self, name: str, *, was_created: bool) -> None:
        options = ["--ignore-not-found", "--wait=false"]
        done = self.cluster.attempt("delete", "job", name, *options, to_the_end=True)
        if done.status and was_created:
            progress.warn(f"the Job {name} stays until its time is up{quoted(done.stderr)}")

    def _finished_pod(self, launch: Launch) -> Json:
        began, options, was_seen, started = time.monotonic(), self.cluster.options, False, None
        selector, stuck_since = f"--selector=job-name={launch.name}", dict[str, float]()
        events: dict[str, Json] = {}
        with progress.step(f"Job {launch.name} on {self.architecture or 'any GPU'}") as step:
            while True:
                waited = time.monotonic() - began
                tasks.sleep(min(5, 0.5 + waited / 10))
                listing = self.cluster.ask("listing pods", "get", "pods", selector, "--output=json")
                pod: Json = next(iter(json.loads(listing)["items"]), {})
                if trouble := _trouble_with(pod) if pod else was_seen and _evicted("it is gone"):
                    raise trouble
                was_seen, state = bool(pod), _container_of(pod).get("state", {})
                if "terminated" in state:
                    return pod
                unscheduled, unpulled = why_unscheduled(pod), why_not_pulled(pod)
                is_late = waited >= options.start_limit
                if "running" in state:
                    if not (started or self.target.program_parts):
                        self._send_program(pod["metadata"]["name"])
                    started = started or time.monotonic()
                    if time.monotonic() - started > launch.time_limit + _PATIENCE:
                        raise out_of_time("the pod")
                elif not pod:
                    _give_up_on_a_pod(self._events(launch.name), is_late=is_late)
                elif unscheduled or unpulled:
                    since = stuck_since.setdefault("node" if unscheduled else "image", waited)
                    if is_late or (options.wait is None and waited - since >= _GRACE):
                        # Kept, since the server forgets them.
                        events |= self._events(pod["metadata"]["name"])
                        if unscheduled:
                            self._give_up_on_a_node(unscheduled, events, is_late=is_late)
                        else:
                            _give_up_on_the_image(unpulled, events, is_late=is_late)
                elif is_late:
                    raise out_of_time("the pod's start")
                phase = "running" if started else "pulling again" if unpulled else "starting"
                step.tell(unscheduled or phase)

    def _events(self, name: str) -> dict[str, Json]:
        events = self.cluster.items("events", f"--field-selector=involvedObject.name={name}") or []
        return {event["metadata"]["name"]: event for event in events}

    def _give_up_on_a_node(self, why: str, events: dict[str, Json], *, is_late: bool) -> None:
        """A queue for busy GPUs is waited for, and so is an autoscaler that has answered."""
        said = _messages(events)
        is_coming = bool(said.keys() & {"TriggeredScaleUp", "Nominated"})
        if is_late or not (is_coming or ("Insufficient" in why and self._has_gpus())):
            wanted = f"a free {self.architecture} GPU" if self.architecture else "a free GPU that it serves"
            raise SurroundingsError(
                f"no node fits: the image needs {wanted}, with a driver that is new enough"
                + quoted(f"{why}\n{said.get('NotTriggerScaleUp', '')}"),
                f"Check the nodes' taints and their {_GPU}.compute.* labels, which a pool at zero nodes must "
                "declare. --patch adds tolerations, --wait waits longer, and --architecture tries only some "
                "of `tested_on`.",
            )

    def _has_gpus(self) -> bool:
        nodes = self.cluster.items("nodes", "--chunk-size=0")
        return nodes is None or any(it["status"].get("allocatable", {}).get(_GPU, "0") != "0" for it in nodes)


def _job_manifest(
    target: ImageToProbe, architecture: str | None, launch: Launch, wait: float, *, names_user: bool
) -> Json:
    """Describe a Job that meets the restricted Pod Security Standard.

    Without `names_user` the cluster must give the pod one, as OpenShift does.
    """
    labels = {"app.kubernetes.io/name": "imgbuild-probe"}
    folders = {"tmp": ("/tmp", {}), "shm": ("/dev/shm", {"medium": "Memory"})}
    container = {
        "name": _CONTAINER,
        "image": str(target.reference),
        "command": launch.command,
        "args": target.program_parts,
        **({} if target.program_parts else {"stdin": True, "stdinOnce": True}),
        "resources": {"limits": {_GPU: 1}},
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        "volumeMounts": [{"name": name, "mountPath": path} for name, (path, _) in folders.items()],
    }
    terms = [{"matchExpressions": term} for term in _node_terms(target, architecture)]
    pod = {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 1,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": {
            "runAsNonRoot": True,
            **({"runAsUser": _user(target)} if names_user else {}),
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "nodeSelector": {"kubernetes.io/arch": target.image.platform.split("/")[1]},
        "affinity": {
            "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
        },
        "tolerations": [{"key": _GPU, "operator": "Exists", "effect": "NoSchedule"}],
        "containers": [container],
        "volumes": [{"name": name, "emptyDir": kind} for name, (_, kind) in folders.items()],
    }
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": launch.name, "labels": labels},
        "spec": {
            "backoffLimit": 0,
            # These two remove the Job of a caller that was killed.
            "activeDeadlineSeconds": int(wait + launch.time_limit) + 60,
            "ttlSecondsAfterFinished": 600,
            "template": {"metadata": {"labels": labels}, "spec": pod},
        },
    }


def _user(target: ImageToProbe) -> int:
    number = re.fullmatch(r"([0-9]+)(:.*)?", target.setting("User"))
    return (int(number[1]) if number else 0) or _FIRST_USER


def _node_terms(target: ImageToProbe, architecture: str | None) -> Iterator[list[Json]]:
    """Yield the kinds of node that will do. Only a named architecture calls for labels."""
    minors = defaultdict(list)
    for name in [architecture] if architecture else target.drivers:
        major, minor = divmod(gpu_number(name), 10)
        minors[major, int(target.drivers.get(name, "1").partition(".")[0])].append(minor)
    for (major, driver), listed in minors.items():
        gpu = [_label(_MAJOR, "In", [major]), _label(_MINOR, "In", listed)]
        yield [*gpu, _label(_DRIVER, "Gt", [driver - 1])]
        yield [*gpu, _label(_DRIVER, "DoesNotExist")]
    if architecture is None:
        yield [_label(_MAJOR, "DoesNotExist")]


def _label(key: str, operator: str, values: Sequence[int] = ()) -> Json:
    return {"key": key, "operator": operator} | ({"values": list(map(str, values))} if values else {})


def _container_of(pod: Json) -> Json:
    statuses = pod.get("status", {}).get("containerStatuses", ())
    return next((it for it in statuses if it["name"] == _CONTAINER), {})


def _condition(pod: Json, kind: str) -> Json:
    return next((it for it in pod.get("status", {}).get("conditions", ()) if it["type"] == kind), {})


def why_unscheduled(pod: Json) -> str:
    scheduled = _condition(pod, "PodScheduled")
    message = scheduled.get("message", "") if scheduled.get("reason") == "Unschedulable" else ""
    return re.sub(r"\s*(no new claims to deallocate, )?preemption:.*", "", message)


def why_not_pulled(pod: Json) -> str:
    """Return the error of a pull that the kubelet will try again."""
    waiting = _container_of(pod).get("state", {}).get("waiting", {})
    is_retried = waiting.get("reason") in ("ErrImagePull", "ImagePullBackOff")
    return waiting.get("message") or waiting["reason"] if is_retried else ""


def _cannot_pull(reason: str) -> SurroundingsError:
    return SurroundingsError(
        f"the node cannot pull the image{quoted(reason)}",
        "It must reach the registry by that name. For a login, add imagePullSecrets with --patch.",
    )


def _evicted(reason: str) -> SurroundingsError:
    return SurroundingsError(
        f"the pod was evicted before it finished{quoted(reason)}",
        "Run the command again. A --patch can give it a priority class, or more memory and disk.",
    )


def _trouble_with(pod: Json) -> SurroundingsError | None:
    """Read from a pod's status why it will give no result."""
    status, state = pod.get("status", {}), _container_of(pod).get("state", {})
    detail = state.get("waiting") or state.get("terminated") or {}
    reason, said = detail.get("reason"), quoted(detail.get("message", ""))
    disruption = _condition(pod, "DisruptionTarget")
    if reason == "Completed":
        return None
    if disruption.get("status") == "True" or "deletionTimestamp" in pod["metadata"]:
        return _evicted(disruption.get("message", "it was deleted"))
    if status.get("phase") == "Failed" and "reason" in status:
        return _evicted(f"{status['reason']}: {status.get('message', '')}")
    if reason in _NO_PULL:
        return _cannot_pull(detail.get("message", ""))
    if reason in _NO_START:
        return SurroundingsError(
            f"the node cannot start the container{said}",
            "Check the node's driver and container toolkit. It may need a runtimeClassName in --patch.",
        )
    if reason == "OOMKilled":
        return SurroundingsError("the pod ran out of memory", "Raise its limit with --patch.")
    return None


def _messages(events: dict[str, Json]) -> dict[str, str]:
    return {event.get("reason", ""): event.get("message", "") for event in events.values()}


def _give_up_on_a_pod(events: dict[str, Json], *, is_late: bool) -> None:
    """A quota is waited for, and so is a webhook that does not answer."""
    refusal = _messages(events).get("FailedCreate", "")
    if is_late or (refusal and "exceeded quota" not in refusal and "failed calling webhook" not in refusal):
        kind = _UserRefused if _OTHER_USER.search(refusal) else SurroundingsError
        raise kind(
            f"the Job got no pod{quoted(refusal)}",
            "Check the namespace's policies and quotas. A --patch can add what they ask for.",
        )


def _give_up_on_the_image(why: str, events: dict[str, Json], *, is_late: bool) -> None:
    """A busy registry is waited for, and so is a new pull, during which the pod still shows the old error."""
    failed = [it for it in events.values() if it.get("message", "").startswith("Failed to pull")]
    began = [it for it in events.values() if it.get("reason") == "Pulling"]
    is_pulling = sum(it.get("count") or 1 for it in began) > sum(it.get("count") or 1 for it in failed)
    why = failed[-1]["message"] if failed else why
    if is_late or not (is_pulling or _BUSY_REGISTRY.search(why)):
        raise _cannot_pull(why)


def _read_patch(path: Path) -> Json:
    """Read a patch of the Job, of a Pod, or of a pod's spec alone."""
    if not path.exists():
        raise BadInput(f"cannot read {path}: there is no such file", "Name a YAML or JSON file.")
    patch = read_yaml(path, typed=True)
    if not isinstance(patch, dict) or not isinstance(spec := patch.get("spec", {}), dict):
        raise BadInput(
            f"{path} is not a map of keys", "Write a pod's keys, such as `runtimeClassName: nvidia`."
        )
    if not patch.keys() & {"spec", "metadata"}:
        return {"spec": {"template": {"spec": patch}}}
    if patch.get("kind") == "Job" or "template" in spec or not spec:
        return patch
    return {"spec": {"template": {key: patch[key] for key in ("metadata", "spec") if key in patch}}}


def _essence(job: Json) -> object:
    try:
        [own] = [it for it in job["spec"]["template"]["spec"]["containers"] if it["name"] == _CONTAINER]
        return (
            job["metadata"]["name"],
            job["metadata"].get("namespace"),
            own["image"],
            own["command"],
            own["args"],
        )
    except MALFORMED:
        return None


def _refusal(doing: str, done: Outcome) -> SurroundingsError:
    remedy = "Check `kubectl get jobs` with the same --context and --namespace, and any --patch."
    if "cannot " in done.stderr and "forbidden" in done.stderr:
        remedy = "This user needs the Role in docs/probes.md, in that namespace."
    return SurroundingsError(f"{doing} failed{quoted(done.stderr.strip().rpartition(chr(10))[2])}", remedy)
