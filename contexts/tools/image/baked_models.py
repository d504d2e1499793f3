"""Has huggingface_hub take the image's models from the image, and all others from the hub as usual.

A cache in HF_HUB_CACHE would not do. It must be writable for other downloads, a volume or HF_HOME hides it,
and with a network the library prefers the hub's newest commit to the locked one. HF_HUB_OFFLINE would stop
every download.

Every Python of an image with models starts with this, so it imports nothing until that library is imported.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any, Callable

HUB = "/opt/models/hub"
MODELS_FILE = "/opt/imgbuild/models.json"
_models: list[dict[str, Any]] = []


def start() -> None:
    sys.meta_path.insert(0, _Finder())


class _Finder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in _WRAPPED:
            return None
        import json
        from importlib.machinery import PathFinder

        with open(MODELS_FILE, "rb") as stream:
            _models[:] = json.load(stream)
        spec = PathFinder.find_spec(name, path)
        if spec and spec.loader:
            run = spec.loader.exec_module

            def exec_module(module: Any) -> None:
                run(module)
                for function, wrap in _WRAPPED[name].items():
                    if hasattr(module, function):
                        setattr(module, function, wrap(getattr(module, function)))

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def _model(name: str, revision: str | None) -> dict[str, Any] | None:
    named = (it for it in _models if str(name).lower() in map(str.lower, it["names"]))
    return next((it for it in named if revision in (None, "main", it["revision"], it["commit"])), None)


def _from_the_image(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function that looks in a cache."""
    import functools
    import inspect

    parameters = inspect.signature(function).parameters

    @functools.wraps(function)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        given = {**dict(zip(parameters, arguments)), **options}
        model = _model(given.get("repo_id", ""), given.get("revision"))
        if model is None or given.get("repo_type") not in (None, "model"):
            return function(*arguments, **options)
        given.update(repo_id=model["name"], revision=model["commit"], cache_dir=HUB)
        if "local_files_only" in parameters:
            # Before it copies to a folder, the library asks the hub.
            given.update(local_files_only=not given.get("local_dir"), force_download=False)
        return function(**given)

    return wrapper


def _answering(get_session: Callable[[], Any]) -> Callable[[], Any]:
    """Wrap the session, of requests or of httpx, so that questions about those models stay in the process."""

    def wrapper() -> Any:
        session = get_session()
        if "send" not in vars(session):
            send = session.send

            def answer_or_send(request: Any, **options: Any) -> Any:
                answer = _answer(request.method, str(request.url))
                return _response(request, *answer) if answer else send(request, **options)

            session.send = answer_or_send
        return session

    return wrapper


def _answer(method: str, url: str) -> tuple[int, dict[str, str], object] | None:
    """Give the status, the headers and the JSON of a hub that has only the locked commit and files."""
    import re
    from urllib.parse import unquote

    endpoint = re.escape(sys.modules["huggingface_hub.constants"].ENDPOINT)
    kinds = {
        "GET": "/api/models/(.+?)(?:/(revision|tree)/([^/]+)/?(.*))?",
        "HEAD": "/(.+?)/(resolve)/([^/]+)/(.+)",
    }
    asked = re.fullmatch(endpoint + kinds.get(method, "(?!)"), url.partition("?")[0])
    model = asked and _model(asked[1], asked[3] and unquote(asked[3]))
    if not (asked and model):
        return None
    path, files, headers = unquote(asked[4] or ""), model["files"], {"X-Repo-Commit": model["commit"]}
    if asked[2] == "resolve" and path in files:
        return 200, {**headers, "Content-Length": str(files[path][0]), "ETag": f'"{files[path][1]}"'}, None
    below = [it for it in files if it.startswith(f"{path}/".lstrip("/"))]
    if asked[2] == "tree" and below:
        return (
            200,
            headers,
            [{"type": "file", "path": it, "size": files[it][0], "oid": files[it][1]} for it in below],
        )
    if asked[2] in ("resolve", "tree"):
        return 404, {**headers, "X-Error-Code": "EntryNotFound"}, {"error": f"the image has no {path}"}
    about = {"id": model["name"], "modelId": model["name"], "sha": model["commit"], "private": False}
    about.update(
        library_name=model.get("library"), pipeline_tag=model.get("task"), tags=[], downloads=0, likes=0
    )
    return 200, headers, {**about, "siblings": [{"rfilename": it} for it in files]}


def _response(request: Any, status: int, headers: dict[str, str], content: object) -> Any:
    import io
    import json

    body = b"" if content is None else json.dumps(content).encode()
    library = sys.modules[type(request).__module__.partition(".")[0]]
    if library.__name__ != "requests":
        return library.Response(status, headers=headers, content=body, request=request)
    response = library.Response()
    response.status_code, response.url, response.request = status, request.url, request
    response.raw = io.BytesIO(body)
    response.headers.update(headers)
    return response


_WRAPPED: dict[str, dict[str, Callable[[Any], Any]]] = {
    "huggingface_hub.file_download": {
        "hf_hub_download": _from_the_image,
        "try_to_load_from_cache": _from_the_image,
    },
    "huggingface_hub._snapshot_download": {"snapshot_download": _from_the_image},
    "huggingface_hub.utils._http": {"get_session": _answering},
}
