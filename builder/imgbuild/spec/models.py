"""The `models` key: each entry's name, and its place in the image."""

from collections import Counter
from collections.abc import Mapping
from itertools import permutations
from typing import Any

from imgbuild.spec.model import ModelRequest
from imgbuild.spec.text import Invalid, shown
from imgbuild.spec.values import model_place, url_name

_FOLDER = "/models/"
_ONLY_FOR_A_REPOSITORY = {"revision", "include", "exclude", "aliases"}


def merged_models(inherited: Mapping[str, ModelRequest], own: Mapping[str, Any]) -> dict[str, ModelRequest]:
    """Add a spec's entries to its parent's. One replaces that of the same repository, address or file.

    A URL goes by its file's name, since locks and receipts hold no address.
    """
    added = [_request(location, **entry) for location, entry in own.items()]
    taken = {it.to for it in added if it.to} | {it.location for it in added}
    requests = [*(it for it in inherited.values() if taken.isdisjoint([it.to, it.location])), *added]
    for one, other in permutations(requests, 2):
        if one.to and f"{other.to}/".startswith(f"{one.to}/") and (one.is_url or one.to == other.to):
            raise Invalid(f"two entries would be at {shown(one.to)}", "Give each a `to` of its own.")
    names = [it.to.rpartition("/")[2] if it.is_url else it.location for it in requests]
    counts = Counter(names)
    return {
        it.to[1:] if counts[name] > 1 and it.is_url else name: it
        for name, it in zip(names, requests, strict=True)
    }


def _request(location: str, **entry: Any) -> ModelRequest:
    to = entry.get("to", "")
    if "://" in location:
        if wrong := sorted(_ONLY_FOR_A_REPOSITORY & entry.keys()):
            raise Invalid(f"`{wrong[0]}` is for a repository, and not for a URL", "Remove it.")
        if not to or to.endswith("/"):
            if (name := url_name(location)) in ("", ".", "..") or "/" in name:
                raise Invalid("an address does not end with a file's name", "Give the file's path in `to`.")
            to = model_place((to or _FOLDER) + name)
    lists: dict[str, Any] = {key: tuple(value) for key, value in entry.items() if isinstance(value, list)}
    settings: dict[str, Any] = {
        "to": to.rstrip("/"),
        "trust_remote_code": entry.get("trust_remote_code") == "true",
    }
    return ModelRequest(location, **entry | lists | settings)
