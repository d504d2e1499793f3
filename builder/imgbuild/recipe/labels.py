"""The labels that say what an image holds."""

from collections.abc import Iterable, Mapping

from imgbuild.files import Json
from imgbuild.lock.model import Base, Stack
from imgbuild.nvidia.gpus import runs_on
from imgbuild.recipe.claims import claimed_gpus, newer_drivers
from imgbuild.spec.model import Spec

_VERSIONS = ("cuda", "cudnn", "python", "driver")


def standard_labels(spec: Spec, base: Base, stack: Stack) -> dict[str, str]:
    """Make the labels that the spec and the lock give, as a plain Dockerfile build has them."""
    version = f"cuda{stack.cuda}" + (f"-cudnn{stack.cudnn}" if stack.cudnn else "")
    labels = {
        "org.opencontainers.image.title": spec.name,
        "org.opencontainers.image.description": spec.description,
        "org.opencontainers.image.version": version,
        "org.opencontainers.image.base.name": base.reference,
        "org.opencontainers.image.base.digest": base.digest,
        "com.nvidia.cudnn.version": stack.cudnn,
    }
    own = _stack_labels(stack.model_dump(include=set(_VERSIONS)), claimed_gpus(stack), stack.frameworks)
    labels["imgbuild.gpu-drivers"] = ",".join(f"{gpu}={it}" for gpu, it in newer_drivers(stack).items())
    return {name: value for name, value in labels.items() if value} | own


def measured_labels(stack: Stack, facts: Json) -> dict[str, str]:
    """Make the `imgbuild.*` labels from what the probe read in the built files."""
    gpus = [gpu for gpu, code in facts["gpus"].items() if code != "unsupported"]
    gpus = [gpu for gpu in gpus if all(runs_on(it.gpus, gpu) for it in stack.sources if it.gpus)]
    installed = facts["packages"]
    return _stack_labels(
        facts, gpus, {name: installed[name] for name in stack.frameworks if name in installed}
    )


def _stack_labels(versions: Json, gpus: Iterable[str], frameworks: Mapping[str, str]) -> dict[str, str]:
    values = {key: versions[key] for key in _VERSIONS}
    values["gpus"] = ",".join(gpus)
    values["frameworks"] = ",".join(f"{name}=={version}" for name, version in frameworks.items())
    return {f"imgbuild.{key}": value for key, value in values.items() if value}
