"""Where a lock's models lie in an image, and their layers.

A layer is a plain tar. Weights hardly compress, and its digest is then its diff ID, which saves a pass.
"""

import hashlib
import posixpath
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from imgbuild.errors import SurroundingsError
from imgbuild.fetch.models import Wanted, at_hand, fetch_model_file
from imgbuild.fetch.settings import IndexSettings
from imgbuild.fetch.transfer import discard
from imgbuild.host import progress
from imgbuild.host.cache import require_free_space
from imgbuild.host.files import Json, canonical_json
from imgbuild.host.progress import format_size
from imgbuild.host.tasks import overlapped, run_tasks
from imgbuild.image.splice import MTIME
from imgbuild.lock import Lock, Model
from imgbuild.oci.model import LAYER_TAR, Layer
from imgbuild.oci.reading import note_confined
from imgbuild.oci.store import Store
from imgbuild.oci.tars import TarEntry, header, tar_chunks
from imgbuild.spec.model import ModelRequest, Spec

HUB = "/opt/models/hub"
"""Laid out as Hugging Face's cache is. templates/tools/image/baked_models.py leads the library there."""
_LARGE = 8_000_000
_CHUNK = 1 << 20
_THREADS = 4
_LIMITS = {"GHCR": 10_000_000_000, "ECR Public": 10_000 << 20, "ECR": 52_000 << 20}
"""The largest layer that each takes, by its manual."""


class ModelLayer(NamedTuple):
    files: dict[str, Wanted]
    links: dict[str, str]
    texts: dict[str, str]
    """All three are by their paths in the image."""

    @property
    def size(self) -> int:
        return sum(it.file.size for it in self.files.values())

    @property
    def key(self) -> str:
        hashes = {path: it.file.sha256 for path, it in self.files.items()}
        return f"model 1 {hashlib.sha256(canonical_json([hashes, self.links, self.texts])).hexdigest()}"

    @property
    def title(self) -> str:
        first, *others = self.files.values() or [None]
        if self.links or self.texts or not first or first.file.size < _LARGE:
            return "the models' small files"
        what = f"{first.file.path} of {first.model.name}" if first.model.commit else first.model.name
        return what + (f" and {len(others)} more" if others else "")

    def plan(self) -> Json:
        """Describe it to the Dockerfile's script."""
        files = [
            {
                "path": path,
                "sha256": file.sha256,
                "name": file.path,
                "from": request.location,
                "commit": model.commit,
            }
            for path, (request, model, file) in self.files.items()
        ]
        return {"files": files, "links": self.links, "texts": self.texts}


def _entries(spec: Spec, models: Sequence[Model]) -> list[tuple[ModelRequest, Model]]:
    return [(spec.models[it.name], it) for it in models if it.name in spec.models]


def _cache_folder(name: str) -> str:
    return f"{HUB}/models--{name.replace('/', '--')}"


def _folder(request: ModelRequest, model: Model) -> str:
    if request.is_url:
        return posixpath.dirname(request.to)
    return request.to or f"{_cache_folder(model.name)}/snapshots/{model.commit}"


def _names(spec: Spec, model: Model) -> list[str]:
    """List its names in the cache. One that the spec gives to another entry is that one's."""
    return [model.name, *(it for it in model.aliases if it not in spec.models)]


def describe_models(spec: Spec, lock: Lock) -> list[Json]:
    """Describe the models to the image's own Python, and to the probe."""
    return [
        {
            **model.model_dump(include={"name", "commit", "library", "task"}),
            "folder": _folder(request, model),
            "names": [] if request.to else _names(spec, model),
            "revision": request.revision,
            "trust_remote_code": request.trust_remote_code,
            "files": {_name(request, it.path): [it.size, it.sha256] for it in model.files},
        }
        for request, model in _entries(spec, lock.models)
    ]


def _name(request: ModelRequest, path: str) -> str:
    return posixpath.basename(request.to) if request.is_url else path


def plan_model_layers(spec: Spec, models: Sequence[Model], room: int) -> list[ModelLayer]:
    """Give each large file a layer, and all the rest the last one. With too little `room`, neighbours share.

    In the cache a file is named by its hash, so a new commit leaves the layers of unchanged weights.
    """
    large: dict[str, Wanted] = {}
    rest = ModelLayer({}, {}, {})
    for request, model in _entries(spec, models):
        folder, home = _folder(request, model), _cache_folder(model.name)
        for file in model.files:
            path = posixpath.join(folder, _name(request, file.path))
            if not request.to:
                link, path = path, f"{home}/blobs/{file.sha256}"
                rest.links[link] = posixpath.relpath(path, posixpath.dirname(link))
            (large if file.size >= _LARGE else rest.files)[path] = Wanted(request, model, file)
        if not request.to:
            rest.texts.update({f"{home}/refs/{it}": model.commit for it in ("main", request.revision)})
            for alias in _names(spec, model)[1:]:
                rest.links[_cache_folder(alias)] = posixpath.basename(home)
    files, each = list(large.items()), -(-len(large) // (room - 1)) or 1
    layers = [ModelLayer(dict(files[at : at + each]), {}, {}) for at in range(0, len(files), each)]
    return [*layers, rest] if any(rest) else layers


def warn_of_limits(layers: Sequence[ModelLayer]) -> None:
    for layer in layers:
        if refusing := [
            f"{name} ({format_size(most)})" for name, most in _LIMITS.items() if layer.size > most
        ]:
            progress.warn(
                f"{layer.title} makes a layer of {format_size(layer.size)}, which is over the limit of "
                f"{' and '.join(refusing)}. Use another registry, or weights that come in smaller shards."
            )


class _Differs(Exception):
    """The file for this path in the image is not the locked one."""


def pack_models(store: Store, layer: ModelLayer, spec: Spec, settings: IndexSettings) -> Layer:
    """Fetch what is not at hand, and make the layer. A large download then goes, since the layer holds it."""
    sources = {path: found for path, it in layer.files.items() if (found := at_hand(it))}
    unchecked = set(sources)
    while True:
        lacking = {path: it for path, it in layer.files.items() if path not in sources}
        to_fetch = sum(it.file.size for it in lacking.values())
        require_free_space(store.root, to_fetch + layer.size)
        if lacking:
            with progress.step(f"Fetching {layer.title}", to_fetch) as advance:
                paths = run_tasks(
                    lambda it: fetch_model_file(it, spec, settings, advance), lacking.values(), _THREADS
                )
            sources |= zip(lacking, paths, strict=True)
        try:
            with progress.step(f"Packing {layer.title}", layer.size) as advance:
                blob = store.put(LAYER_TAR, tar_chunks(_members(layer, sources, advance)))
            break
        except _Differs as error:
            if (path := str(error)) not in unchecked:
                raise SurroundingsError(f"{sources[path]} changed as it was read", "Build again.") from None
            unchecked.remove(path)
            progress.warn(f"{sources.pop(path)} is not the locked file, and is passed over")
    made = Layer(blob, blob.digest)
    note_confined(store, made, posixpath.commonpath([*layer.files, *layer.links, *layer.texts]))
    store.remember(layer.key, made)
    for wanted in layer.files.values():
        if wanted.file.size >= _LARGE:
            discard(wanted.download)
    return made


def _members(layer: ModelLayer, sources: Mapping[str, Path], advance: progress.Advance) -> Iterator[TarEntry]:
    paths = [*layer.files, *layer.links, *layer.texts]
    for folder in sorted({str(it) for path in paths for it in Path(path).parents} - {"/"}):
        yield header(folder, kind=tarfile.DIRTYPE, mode=0o755, mtime=MTIME), ()
    for path, (_, _, file) in sorted(layer.files.items()):
        yield header(path, size=file.size, mtime=MTIME), _checked(path, sources[path], layer, advance)
    for path, target in sorted(layer.links.items()):
        yield header(path, kind=tarfile.SYMTYPE, mode=0o777, mtime=MTIME, link=target), ()
    for path, text in sorted(layer.texts.items()):
        yield header(path, size=len(text), mtime=MTIME), [text.encode()]


def _checked(path: str, source: Path, layer: ModelLayer, advance: progress.Advance) -> Iterator[bytes]:
    """Read and hash a file on another thread, while this one hashes and writes the layer."""
    file, sha = layer.files[path].file, hashlib.sha256()
    with source.open("rb") as stream:

        def read(_: int) -> bytes:
            sha.update(chunk := stream.read(_CHUNK))
            advance(len(chunk))
            return chunk

        yield from overlapped(read, range(0, file.size, _CHUNK))
    if sha.hexdigest() != file.sha256:
        raise _Differs(path)
