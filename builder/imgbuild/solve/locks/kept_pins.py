"""The pins that a solve starts from: the last lock's and the parent's, less those to upgrade."""

from dataclasses import dataclass, field

from packaging.utils import canonicalize_name
from packaging.version import Version

from imgbuild.frameworks.tables import PROJECTS, SUBSTITUTES
from imgbuild.lock.model import CondaPackage, Lock, LockedFile, Source, Stack, Wheel
from imgbuild.nvidia.libraries import BY_NAME, NVCC_WHEEL, toolkit_wheel
from imgbuild.nvidia.releases import FAMILIES

WORDS = ("base", "cuda", "cudnn", "nccl", "nvcc", "python")
"""What may be upgraded by name, besides packages."""


@dataclass(frozen=True)
class Upgrade:
    everything: bool = False
    packages: tuple[str, ...] = ()

    def touches(self, lock: Lock) -> bool:
        stacks = lock.platforms.values()
        return (
            self.everything
            or self.names("base")
            or self.names("cuda")
            or any(self.frees(it) for stack in stacks for it in (*stack.wheels, *stack.sources))
            or any(self.names(package.role) for stack in stacks for package in stack.conda)
        )

    def names(self, word: str) -> bool:
        return any(canonicalize_name(each) == word for each in self.packages)

    def frees(self, wheel: LockedFile) -> bool:
        """Tell whether a wheel may be upgraded.

        A package that is released in step with another moves with it.
        """
        leaders = [PROJECTS[wheel.name].follows] if wheel.name in PROJECTS else []
        leaders += [each.winner for each in SUBSTITUTES if each.loser == wheel.name]
        followed = any(self.names(leader) for leader in leaders if leader)
        return followed or any(wheel.name in wheels_named(word) for word in self.packages)


def wheels_named(word: str) -> set[str]:
    """List the wheels that a name may mean.

    `cudnn` is nvidia-cudnn-cu11, -cu12 and -cu13, and so for NVIDIA's other libraries.
    """
    name = canonicalize_name(word)
    short = name.removeprefix("cuda-")
    if short == "nvcc":
        return {name, *(toolkit_wheel(NVCC_WHEEL, major) for major in FAMILIES)}
    return {name, *(BY_NAME[short].wheel_for(major) for major in FAMILIES if short in BY_NAME)}


@dataclass(frozen=True)
class KeptPins:
    pins: dict[str, str] = field(default_factory=dict)
    cuda: Version | None = None
    order: tuple[Wheel, ...] = ()
    conda: tuple[CondaPackage, ...] = ()
    files: dict[str, Wheel | Source] = field(default_factory=dict)
    """The entry behind each pin."""

    @property
    def archives(self) -> frozenset[str]:
        return frozenset(it.name for it in self.files.values() if isinstance(it, Source) and not it.address)


def kept_pins(
    platform: str, previous: Lock | None, parent: Lock | None, upgrade: Upgrade, follow_parent: bool
) -> KeptPins:
    own = _stack(previous, platform) if not upgrade.everything else None
    inherited = _stack(parent, platform)
    # The last of these wins, except where the fork already went its own way.
    stacks = [stack for stack in ((own, inherited) if follow_parent else (inherited, own)) if stack]
    differs = previous.parent.differs if previous and previous.parent else ()

    files = {name: file for stack in stacks for name, file in _packages(stack).items()}
    files |= {name: file for name, file in (_packages(own) if own else {}).items() if name in differs}
    files = {name: file for name, file in files.items() if not upgrade.frees(file)}
    runtime_differs = own and any(name in differs for name in wheels_named("cudart") | wheels_named("cublas"))
    leading = own if runtime_differs else (stacks[-1] if stacks else None)

    conda: list[CondaPackage] = []
    for role in ("python", "nvcc"):
        groups = [
            [each for each in (*stack.conda, *stack.build_conda) if each.role == role] for stack in stacks
        ]
        if own and any(f"conda.{each.name}" in differs for each in own.conda if each.role == role):
            groups.append([each for each in own.conda if each.role == role])
        if not upgrade.names(role):
            conda += next(filter(None, reversed(groups)), [])

    first = inherited if follow_parent else own
    return KeptPins(
        {name: file.version for name, file in files.items()},
        Version(leading.cuda) if leading and not upgrade.names("cuda") else None,
        first.wheels if first else (),
        tuple(conda),
        files,
    )


def _packages(stack: Stack) -> dict[str, Wheel | Source]:
    files: list[Wheel | Source] = [*stack.wheels, *stack.sources]
    return {file.name: file for file in files}


def _stack(lock: Lock | None, platform: str) -> Stack | None:
    """Find the stack whose pins a platform starts from. A new platform starts from another's versions."""
    if lock is None:
        return None
    other = next(iter(lock.platforms.values()))
    return lock.platforms.get(platform) or other.model_copy(update={"conda": (), "build_conda": ()})
