"""The contents of the wheels that one solve looks at, each read once."""

from collections.abc import Collection, Mapping
from pathlib import Path

from packaging.version import Version

from imgbuild import fetch
from imgbuild.frameworks.tables import PROJECTS
from imgbuild.nvidia.libraries import is_from_the_toolkit
from imgbuild.solve.evidence.reading import Contents, read_contents
from imgbuild.solve.index.packages import PackageIndex
from imgbuild.solve.index.target import Target
from imgbuild.solve.index.uv import choose_files
from imgbuild.tasks import run_tasks

WORKERS = 8


class Evidence:
    def __init__(self, index: PackageIndex) -> None:
        self._index = index
        self._read: dict[str, Contents] = {}
        self._named = {package.name for package in index.spec.packages}

    def of_resolution(
        self, versions: Mapping[str, Version], local: Mapping[str, Path], target: Target
    ) -> dict[str, Contents]:
        """Read each resolved package, apart from NVIDIA's libraries."""
        listed = {
            name: it for name, it in versions.items() if name not in local and not is_from_the_toolkit(name)
        }
        files = choose_files(listed, target, self._index)
        files |= {name: fetch.IndexFile(path.name, path.as_uri()) for name, path in local.items()}
        return dict(zip(files, self._contents(files.items()), strict=True))

    def of_releases(
        self, name: str, versions: Collection[Version], target: Target
    ) -> dict[Version, Contents]:
        """Read those of a package's releases that have a wheel for the target."""
        files = {it: file for it in versions if (file := self._index.best_file(name, it, target))}
        return dict(zip(files, self._contents([(name, file) for file in files.values()]), strict=True))

    def _contents(self, files: Collection[tuple[str, fetch.IndexFile]]) -> list[Contents]:
        new = [(name, file) for name, file in files if file.filename not in self._read]
        if not new:
            return [self._read[file.filename] for _, file in files]
        with fetch.http_client(self._index.settings) as client:

            def read(entry: tuple[str, fetch.IndexFile]) -> None:
                name, file = entry
                thorough = name in self._named and name not in PROJECTS
                self._read[file.filename] = read_contents(file, thorough, client, self._index.settings)

            run_tasks(read, new, WORKERS)
        return [self._read[file.filename] for _, file in files]
