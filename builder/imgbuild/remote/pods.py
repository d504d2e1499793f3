"""Reads from a pod's status why it will give no result."""

import re

from imgbuild.errors import SurroundingsError
from imgbuild.files import Json
from imgbuild.remote.job import CONTAINER
from imgbuild.remote.transport import quoted

_NO_PULL = ("InvalidImageName", "ErrImageNeverPull")
_NO_START = ("CreateContainerConfigError", "CreateContainerError", "StartError", "ContainerCannotRun")


def container_of(pod: Json) -> Json:
    statuses = pod.get("status", {}).get("containerStatuses", ())
    return next((it for it in statuses if it["name"] == CONTAINER), {})


def condition(pod: Json, kind: str) -> Json:
    return next((it for it in pod.get("status", {}).get("conditions", ()) if it["type"] == kind), {})


def why_unscheduled(pod: Json) -> str:
    scheduled = condition(pod, "PodScheduled")
    message = scheduled.get("message", "") if scheduled.get("reason") == "Unschedulable" else ""
    return re.sub(r"\s*(no new claims to deallocate, )?preemption:.*", "", message)


def why_not_pulled(pod: Json) -> str:
    """Return the error of a pull that the kubelet will try again."""
    waiting = container_of(pod).get("state", {}).get("waiting", {})
    is_retried = waiting.get("reason") in ("ErrImagePull", "ImagePullBackOff")
    return waiting.get("message") or waiting["reason"] if is_retried else ""


def cannot_pull(reason: str) -> SurroundingsError:
    return SurroundingsError(
        f"the node cannot pull the image{quoted(reason)}",
        "It must reach the registry by that name. For a login, add imagePullSecrets with --patch.",
    )


def evicted(reason: str) -> SurroundingsError:
    return SurroundingsError(
        f"the pod was evicted before it finished{quoted(reason)}",
        "Run the command again. A --patch can give it a priority class, or more memory and disk.",
    )


def trouble_with(pod: Json) -> SurroundingsError | None:
    status, state = pod.get("status", {}), container_of(pod).get("state", {})
    detail = state.get("waiting") or state.get("terminated") or {}
    reason, said = detail.get("reason"), quoted(detail.get("message", ""))
    disruption = condition(pod, "DisruptionTarget")
    if reason == "Completed":
        return None
    if disruption.get("status") == "True" or "deletionTimestamp" in pod["metadata"]:
        return evicted(disruption.get("message", "it was deleted"))
    if status.get("phase") == "Failed" and "reason" in status:
        return evicted(f"{status['reason']}: {status.get('message', '')}")
    if reason in _NO_PULL:
        return cannot_pull(detail.get("message", ""))
    if reason in _NO_START:
        return SurroundingsError(
            f"the node cannot start the container{said}",
            "Check the node's driver and container toolkit. It may need a runtimeClassName in --patch.",
        )
    if reason == "OOMKilled":
        return SurroundingsError("the pod ran out of memory", "Raise its limit with --patch.")
    return None
