"""One entry of `requirements`: which kind of file it names, and which extras and groups."""

import re

from packaging.utils import canonicalize_name

from imgbuild.host.files import MALFORMED
from imgbuild.spec.model import Origin
from imgbuild.spec.packages import existing_file
from imgbuild.spec.projects.locks import read_poetry_lock, read_pylock, read_uv_lock
from imgbuild.spec.projects.needs import Needs
from imgbuild.spec.projects.pip_files import read_pip_file
from imgbuild.spec.projects.pyproject import Pyproject
from imgbuild.spec.text import Invalid, InvalidAt

_CHOICE = re.compile(r"(.*\.(?:toml|lock))\s*(?:\[([^]]*)\]|:([\w.:-]+))")


def read_requirements(entry: str, named_at: Origin, needs: Needs) -> None:
    choice = _CHOICE.fullmatch(entry)
    chosen = (
        [canonicalize_name(it) for it in re.findall(r"[\w.-]+", choice[2] or choice[3] or "")]
        if choice
        else []
    )
    origin = named_at
    try:
        path = existing_file(choice[1] if choice else entry, named_at.file.parent).resolve()
        origin = Origin(path, 1)
        if path.name == "uv.lock":
            read_uv_lock(path, needs, chosen)
        elif path.name == "poetry.lock":
            read_poetry_lock(path, needs, chosen)
        elif path.match("pylock*.toml"):
            read_pylock(path, needs, chosen)
        elif path.suffix == ".toml":
            Pyproject(path, needs).read(chosen)
        elif path.suffix in (".py", ".cfg", ".yml", ".yaml") or path.name.startswith("Pipfile"):
            remedy = "For a setup.py, list its folder under `packages`. For others, try `imgbuild init`."
            raise Invalid(f"{path.name} is not a kind of file that `requirements` reads", remedy)
        else:
            read_pip_file(path, needs)
    except Invalid as fault:
        with needs.noting(origin if isinstance(fault, InvalidAt) else named_at, "requirements"):
            raise
    except MALFORMED as error:
        with needs.noting(origin, "requirements"):
            message = f"an entry is missing or has the wrong type ({error})"
            raise Invalid(message, "Check the file with the tool that it belongs to.") from None
