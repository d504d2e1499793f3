"""The Kubernetes Job that runs a probe. It meets the restricted Pod Security Standard."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from imgbuild.files import Json
from imgbuild.nvidia.gpus import gpu_number
from imgbuild.remote.model import Target
from imgbuild.remote.transport import Launch, program_parts

GPU = "nvidia.com/gpu"
CONTAINER = "probe"
_MAJOR, _MINOR = f"{GPU}.compute.major", f"{GPU}.compute.minor"
_DRIVER = "nvidia.com/cuda.driver-version.major"
_FIRST_USER = 1000
"""What a spec's `user` gets, if it is a name."""


def job_manifest(
    target: Target, architecture: str | None, launch: Launch, wait: float, *, names_user: bool
) -> Json:
    """Without `names_user` the cluster must give the pod one, as OpenShift does."""
    labels = {"app.kubernetes.io/name": "imgbuild-probe"}
    folders = {"tmp": ("/tmp", {}), "shm": ("/dev/shm", {"medium": "Memory"})}
    container = {
        "name": CONTAINER,
        "image": str(target.reference),
        "command": launch.command,
        "args": program_parts(),
        "resources": {"limits": {GPU: 1}},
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
        "tolerations": [{"key": GPU, "operator": "Exists", "effect": "NoSchedule"}],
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


def _user(target: Target) -> int:
    number = re.fullmatch(r"([0-9]+)(:.*)?", target.setting("User"))
    return (int(number[1]) if number else 0) or _FIRST_USER


def _node_terms(target: Target, architecture: str | None) -> Iterator[list[Json]]:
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
