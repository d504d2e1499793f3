"""NVIDIA's toolkit releases, read from the metadata of its cuda-toolkit package."""

import re
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from email.parser import BytesHeaderParser
from functools import cache

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from imgbuild.check.nvidia import CUDART, FAMILIES
from imgbuild.errors import SurroundingsError
from imgbuild.fetch.download import fetch_file
from imgbuild.solve.index import PackageIndex
from imgbuild.solve.target import minor_of

PACKAGE = "cuda-toolkit"

# That package starts at 11.8. torch 2.0 needs this release, and these versions are its pins.
_UNLISTED = {
    Version("11.7.1"): {
        "cudart": {"nvidia-cuda-runtime-cu11": "11.7.99"},
        "cublas": {"nvidia-cublas-cu11": "11.10.3.66"},
        "cufft": {"nvidia-cufft-cu11": "10.9.0.58"},
        "curand": {"nvidia-curand-cu11": "10.2.10.91"},
        "cusolver": {"nvidia-cusolver-cu11": "11.4.0.1"},
        "cusparse": {"nvidia-cusparse-cu11": "11.7.4.91"},
        "nvrtc": {"nvidia-cuda-nvrtc-cu11": "11.7.99"},
        "nvtx": {"nvidia-nvtx-cu11": "11.7.91"},
        "cupti": {"nvidia-cuda-cupti-cu11": "11.7.101"},
    }
}


@dataclass(frozen=True)
class ToolkitRelease:
    version: Version
    libraries: Mapping[str, Mapping[str, str]]
    """For a library such as cublas, the wheels that make it up, with their versions."""

    @property
    def pins(self) -> dict[str, str]:
        return {name: version for wheels in self.libraries.values() for name, version in wheels.items()}


class Toolkit:
    def __init__(self, index: PackageIndex) -> None:
        self._index = index
        self.release = cache(self._release)
        listed = index.versions(PACKAGE, "any")
        if not listed:
            raise SurroundingsError(
                f"the package index has no {PACKAGE}, the package that says what each CUDA release holds",
                "If your pip or uv configuration names a mirror, let it serve that package and nvidia-*.",
            )
        # A few are spelt with a fourth part, as 13.0.3.0.
        found = (Version(".".join(map(str, version.release[:3]))) for version in (*listed, *_UNLISTED))
        self.versions = sorted({version for version in found if version.major in FAMILIES})
        self.minors = sorted({minor_of(version) for version in self.versions})

    def within(self, minor: Version) -> list[Version]:
        return [version for version in self.versions if minor_of(version) == minor]

    def bounds(self, minor: Version) -> dict[str, str]:
        """List each wheel's range in that minor release.

        It ends at the next one: patches appear in between.
        """
        own = [self.release(version).pins for version in self.within(minor)]
        later = [version for version in self.versions if minor_of(version) > minor]
        following = self.release(later[0]).pins if later and later[0].major == minor.major else {}
        ranges = {}
        for name in own[-1]:
            versions = [Version(pins[name]) for pins in own if name in pins]
            *series, last = max(versions).release
            just_above = Version(".".join(map(str, [*series, last + 1])))
            ceiling = f",<{max(Version(following[name]), just_above)}" if name in following else ""
            ranges[name] = f">={min(versions)}{ceiling}"
        runtime = CUDART.wheel_for(minor.major)
        return ranges | {runtime: f"=={minor}.*", PACKAGE: f"=={minor}.*"}

    def _release(self, version: Version) -> ToolkitRelease:
        if version in _UNLISTED:
            return ToolkitRelease(version, _UNLISTED[version])
        wheels = (file.filename for file in self._index.files(PACKAGE) if file.filename.endswith(".whl"))
        filename = next(name for name in wheels if Version(name.split("-")[1]).release[:3] == version.release)
        path = fetch_file(
            self._index.wheel(PACKAGE, filename), self._index.spec, settings=self._index.settings
        )
        with zipfile.ZipFile(path) as archive:
            member = next(name for name in archive.namelist() if name.endswith(".dist-info/METADATA"))
            metadata = BytesHeaderParser().parsebytes(archive.read(member))

        libraries: dict[str, dict[str, str]] = {}
        for line in metadata.get_all("Requires-Dist", []):
            extra = re.search(r"extra == ['\"]([\w-]+)", line)
            requirement = Requirement(line.partition(";")[0])
            # Newer releases give nvJitLink as a range, which starts at the release's own.
            pinned = [each.version for each in requirement.specifier if each.operator in ("==", ">=")]
            if extra and pinned and extra[1] != "all":
                wheels_of_extra = libraries.setdefault(extra[1], {})
                wheels_of_extra[canonicalize_name(requirement.name)] = pinned[0].removesuffix(".*")
        return ToolkitRelease(version, libraries)
