"""What every place is given, and what it offers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from imgbuild.oci.model import Image
from imgbuild.probe import ProbeOptions
from imgbuild.probe.sites import Site
from imgbuild.registry import Reference


@dataclass(frozen=True)
class PlaceOptions:
    probing: ProbeOptions = field(default_factory=ProbeOptions)
    require_gpu: bool = False
    wait: float | None = None
    """Seconds for a job to get its GPU and its image. They are waited in full, however hopeless it looks."""
    context: str | None = None
    namespace: str | None = None
    patch: Path | None = None
    srun: tuple[str, ...] = ()
    engine: str | None = None
    remove: bool = False
    """These two are for the engine of an SSH host."""

    @property
    def start_limit(self) -> float:
        return self.wait or 1800


@dataclass(frozen=True)
class Target:
    """One image in a registry."""

    reference: Reference
    """By the digest of its platform's manifest, with no tag."""
    image: Image
    drivers: Mapping[str, str]
    """The oldest driver for each architecture that it serves."""
    is_named_by: Callable[[str], bool]
    """Tells whether a digest, as a runtime reports it, is this image's."""

    def setting(self, name: str) -> str:
        """Return a text of the image's config, such as User."""
        return (self.image.settings.get("config") or {}).get(name) or ""


class Place(Protocol):
    kind: str

    def sites(self, target: Target, architectures: Sequence[str]) -> list[Site]:
        """Return a site for each run that those architectures call for. With none, any GPU will do."""
