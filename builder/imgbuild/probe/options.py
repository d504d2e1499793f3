"""What a user can choose about a run of the probe."""

from dataclasses import dataclass

from imgbuild.engine.gpus import ALL, Devices
from imgbuild.engine.model import Sandbox
from imgbuild.errors import BadInput

_HOUR = 3600


@dataclass(frozen=True)
class ProbeOptions:
    devices: Devices | None = None
    """The GPUs to use. None means all that the engine has."""
    timeout: float | None = None
    """For each process, in seconds. None is the program's own."""
    passed_before: bool = False
    """The image is in a registry, and so has passed without a GPU. A check that now starves is the host's."""

    def __post_init__(self) -> None:
        if self.timeout is not None and not 0 < self.timeout <= 24 * _HOUR:
            raise BadInput(f"--timeout is {self.timeout:g}", "Give seconds, up to a day's, such as 1800.")

    @property
    def arguments(self) -> list[str]:
        return [f"--timeout={self.timeout}"] if self.timeout else []

    @property
    def time_limit(self) -> float:
        """For the whole run."""
        return max(_HOUR, 12 * (self.timeout or 0))

    def devices_of(self, engine: Sandbox) -> Devices:
        if self.devices is None:
            return ALL if engine.has_gpu() else ()
        return self.devices
