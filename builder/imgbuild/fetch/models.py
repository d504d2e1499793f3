"""Locks models, and brings their files to this machine.

huggingface_hub knows the user's login, endpoint and cache, and lists a repository. The bytes come through
imgbuild's own transfers, since that library starts an interrupted file again, and leaves a second copy.
It is slow to import, and so is imported only where it is used.
"""

import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import httpx

from imgbuild.errors import BadInput, ImgbuildError, Refused, SurroundingsError
from imgbuild.fetch.download import keep_unhashed
from imgbuild.fetch.listing import http_client
from imgbuild.fetch.settings import IndexSettings
from imgbuild.fetch.transfer import DiskFull, Transfer, cached_path, claim, discard
from imgbuild.fetch.weights import default_files, rival_files
from imgbuild.host import progress
from imgbuild.host.credentials import Login, origin, redact
from imgbuild.host.files import is_disk_full, sha256_of
from imgbuild.host.progress import Advance, format_size, printable
from imgbuild.host.tasks import run_tasks
from imgbuild.lock import LockedFile, Model, ModelFile, is_inner_path
from imgbuild.spec.model import ModelRequest, Spec

if TYPE_CHECKING:
    from huggingface_hub import RepoFile

_THREADS = 6
_SHA256 = re.compile("[0-9a-f]{64}")
_LOG_IN = "run `hf auth login` or set HF_TOKEN"


class Wanted(NamedTuple):
    """One locked file, with the way to it."""

    request: ModelRequest
    model: Model
    file: ModelFile

    @property
    def download(self) -> LockedFile:
        return _download(self.model.name, self.file.path, self.file.size, self.file.sha256)


def lock_models(
    spec: Spec, pinned: Callable[[str, ModelRequest], Model | None], settings: Callable[[], IndexSettings]
) -> tuple[Model, ...]:
    """Lock each of the spec's models, at the commit or the hash of its `pinned` entry if there is one."""
    models = []
    for name, request in spec.models.items():
        kept = pinned(name, request)
        try:
            if kept and (request.is_url or kept.selection == request.selection):
                changes = {"name": name, "selection": request.selection}
                models.append(
                    kept.model_copy(
                        update=changes | {"license": request.license} if request.is_url else changes
                    )
                )
            elif request.is_url:
                models.append(_lock_url(name, request, settings()))
            else:
                models.append(
                    _lock_repository(request, kept.commit if kept else request.revision, settings())
                )
        except ImgbuildError as error:
            raise _at(error, spec) from None
        except OSError as error:
            raise DiskFull(f"the files of {name}") if is_disk_full(error) else error from None
    return tuple(models)


def _at(error: ImgbuildError, spec: Spec) -> ImgbuildError:
    is_the_specs = isinstance(error, BadInput | Refused)
    return type(error)(error.cause, error.remedy, origin=spec.origin("models")) if is_the_specs else error


def _lock_url(name: str, request: ModelRequest, settings: IndexSettings) -> Model:
    url, _, stated = request.location.partition("#sha256=")
    path = request.to.rpartition("/")[2]
    with _client(request, settings) as client, progress.step(f"Fetching {name}") as advance:
        size, sha256 = keep_unhashed(_download(name, path), url, client, settings, advance)
    if stated not in ("", sha256):
        discard(_download(name, path, size, sha256))
        raise Refused(
            f"{name} has the sha256 {sha256}, and not the spec's", "Check the address and the hash."
        )
    return Model(
        name=name,
        request=request.version,
        selection=request.selection,
        license=request.license,
        files=(ModelFile(path=path, size=size, sha256=sha256),),
    )


def _lock_repository(request: ModelRequest, revision: str, settings: IndexSettings) -> Model:
    from huggingface_hub import HfApi, RepoFile

    hub, name = HfApi(), request.location
    with _hub_errors(name, revision):
        info = hub.model_info(name, revision=revision, timeout=settings.timeout)
        commit = str(info.sha)
        tree = hub.list_repo_tree(name, recursive=True, revision=commit)
        listed = {it.path: it for it in tree if isinstance(it, RepoFile)}
    aliases = {info.id, *request.aliases}
    # Older models had no owner in their names, and the hub still answers to those.
    with suppress(ImgbuildError), _hub_errors(name, revision):
        bare = info.id.rpartition("/")[2]
        if not request.to and hub.model_info(bare, timeout=settings.timeout).id == info.id:
            aliases.add(bare)

    paths = _chosen(request, {path: file.size for path, file in listed.items()})
    if wrong := [it for it in paths if not is_inner_path(it)]:
        raise Refused(f"{name} has a file that no image can hold: {wrong[0]!r}", "List it under `exclude`.")
    with _client(request, settings) as client:
        hashed = partial(_hashed, name, commit, client, settings)
        files = run_tasks(hashed, [listed[it] for it in sorted(paths)], _THREADS)
    tags = [it.removeprefix("license:") for it in info.tags or () if it.startswith("license:")]
    card = vars(info.card_data) if info.card_data else {}
    licence = request.license or card.get("license_name") or next(iter(tags), card.get("license") or "")
    return Model(
        name=name,
        request=request.version,
        selection=request.selection,
        commit=commit,
        aliases=tuple(sorted(aliases - {name})),
        license=printable(str(licence)),
        library=printable(info.library_name or ""),
        task=printable(info.pipeline_tag or ""),
        files=tuple(files),
    )


def _chosen(request: ModelRequest, sizes: dict[str, int]) -> list[str]:
    from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined]

    name, include, exclude = request.location, list(request.include), list(request.exclude)
    paths = list(filter_repo_objects(sizes, allow_patterns=include or None, ignore_patterns=exclude))
    idle = [it for it in include if not any(filter_repo_objects(sizes, allow_patterns=it))]
    if not paths:
        cause = f"no file of {name} is left by `include` and `exclude`" if sizes else f"{name} has no files"
        raise BadInput(cause, f"It has: {_listing(list(sizes), sizes)}")
    if idle:
        progress.warn(f"{name} has no file that matches {', '.join(idle)}")
    if include:
        return paths
    chosen = default_files({it: sizes[it] for it in paths})
    if rivals := rival_files(chosen):
        raise BadInput(
            f"{name} has its weights in several quantisations: {_listing(rivals, sizes)}",
            f"Choose one:\n  models: {{{name}: {{include: [{printable(rivals[0])}]}}}}",
        )
    if left := [it for it in paths if it not in chosen and not it.startswith(".git")]:
        progress.say(f"Of {name}, these were left out; `include` chooses otherwise: {_listing(left, sizes)}")
    return chosen


def _listing(paths: Sequence[str], sizes: dict[str, int]) -> str:
    largest = sorted(paths, key=lambda it: -sizes[it])
    shown = [f"{printable(it)} ({format_size(sizes[it])})" for it in largest[:12]]
    return ", ".join(shown) + (f" and {len(largest) - 12} more" if largest[12:] else "")


def _hashed(
    name: str, commit: str, client: httpx.Client, settings: IndexSettings, file: "RepoFile"
) -> ModelFile:
    """The hub states the SHA-256 of a large file, and of a small one only git's own hash."""
    from huggingface_hub import hf_hub_url

    size, sha256 = file.size, file.lfs.sha256 if file.lfs else ""
    if not _SHA256.fullmatch(sha256):
        held = _in_users_cache([name], commit, file.path)
        if held and not file.lfs and _git_hash(held) == file.blob_id:
            sha256 = sha256_of(held)
        else:
            url, download = hf_hub_url(name, file.path, revision=commit), _download(name, file.path, size)
            size, sha256 = keep_unhashed(download, url, client, settings, lambda count: None)
    if size != file.size:
        raise SurroundingsError(
            f"the hub lists {file.size} bytes for {file.path} of {name}, and sent {size}", "Try again."
        )
    return ModelFile(path=file.path, size=size, sha256=sha256)


def _git_hash(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(
            stream, lambda: hashlib.sha1(b"blob %d\0" % path.stat().st_size)
        ).hexdigest()


@contextmanager
def _hub_errors(name: str, revision: str) -> Iterator[None]:
    from huggingface_hub import constants, errors

    try:
        yield
    except errors.GatedRepoError:
        raise _gated(name) from None
    except errors.RevisionNotFoundError:
        raise Refused(f"{name} has no revision {revision}", "Name a branch, a tag or a commit.") from None
    except errors.RepositoryNotFoundError:
        raise _missing(name) from None
    except errors.OfflineModeIsEnabled:
        raise SurroundingsError(f"locking {name} needs the hub", "Unset HF_HUB_OFFLINE.") from None
    except Exception as error:  # Its HTTP library, and so these errors' class, differs between releases.
        if getattr(getattr(error, "response", None), "status_code", 0) in (401, 403, 404):
            raise _missing(name) from None
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise SurroundingsError(
            redact(f"cannot ask {constants.ENDPOINT} about {name} ({reason})"),
            "Check the network, and HF_ENDPOINT if you use a mirror.",
        ) from None


def _gated(name: str) -> Refused:
    return Refused(
        f"{name} is gated or private, and the hub does not let you download it",
        f"Accept its terms on its page, and {_LOG_IN}.",
    )


def _missing(name: str) -> Refused:
    return Refused(
        f"the hub has no model {name} that you may see", f"Check the name. If it is private, {_LOG_IN}."
    )


def _client(request: ModelRequest, settings: IndexSettings) -> httpx.Client:
    """Make a client that sends the user's token to their hub alone, and explains a refusal."""
    from huggingface_hub import constants, get_token

    client, token, hub = http_client(settings), get_token(), origin(constants.ENDPOINT)
    login = Login(token) if token and not constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else None

    def sign(sent: httpx.Request) -> None:
        if login and origin(str(sent.url)) == hub:
            sent.headers["Authorization"] = f"Bearer {login.secret}"

    def explain(response: httpx.Response) -> None:
        if response.status_code in (401, 403) and not request.is_url:
            raise _gated(request.location)
        if response.status_code in (404, 410):
            raise Refused(
                redact(f"there is no file at {response.url}"),
                "Correct the entry. If the model has changed, run `imgbuild lock --upgrade-package NAME`.",
            )

    client.event_hooks = {"request": [sign, *client.event_hooks["request"]], "response": [explain]}
    return client


def _download(name: str, path: str, size: int = 0, sha256: str = "") -> LockedFile:
    filename = re.sub(r"^\W|[^\w.+-]", "_", path.rpartition("/")[2], flags=re.ASCII)[-200:]
    return LockedFile.model_construct(name=name, version="", filename=filename, size=size, sha256=sha256)


def _in_users_cache(names: Sequence[str], commit: str, path: str, sha256: str = "") -> Path | None:
    from huggingface_hub import constants
    from huggingface_hub.file_download import repo_folder_name

    folders = (Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=it, repo_type="model")) for it in names)
    places = (
        it for folder in folders for it in (folder / "snapshots" / commit / path, folder / "blobs" / sha256)
    )
    with suppress(PermissionError):
        return next(filter(Path.is_file, places), None)
    return None


def at_hand(wanted: Wanted) -> Path | None:
    """Find a file among imgbuild's downloads, or in the user's own cache. Its hash is yet to be checked."""
    model, file = wanted.model, wanted.file
    path: Path | None = cached_path(wanted.download)
    if model.commit and not (path and path.is_file()):
        path = _in_users_cache([model.name, *model.aliases], model.commit, file.path, file.sha256)
    return path if path and path.is_file() and path.stat().st_size == file.size else None


def fetch_model_file(wanted: Wanted, spec: Spec, settings: IndexSettings, advance: Advance) -> Path:
    """Download a file, or the rest of it. A copy that was downloaded before is replaced."""
    from huggingface_hub import constants, hf_hub_url

    request, model, file = wanted
    if settings.offline or (constants.HF_HUB_OFFLINE and not request.is_url):
        raise SurroundingsError(
            f"{file.path} of {model.name} is not in the cache, and "
            f"{'--offline' if settings.offline else 'HF_HUB_OFFLINE'} forbids fetching it",
            f"Run `imgbuild fetch {spec.typed}` where there is a network.",
        )
    url = hf_hub_url(model.name, file.path, revision=model.commit) if model.commit else request.location
    with _client(request, settings) as client, claim(wanted.download) as path:
        # Another build may have got it while this one waited.
        if not path.is_file() or sha256_of(path) != file.sha256:
            Transfer(wanted.download, path, client, settings, advance).run(url.partition("#")[0])
    return path
