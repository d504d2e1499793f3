"""A spec's kinds of value. Each function gives the usual spelling or shape, or raises Invalid."""

import posixpath
import re
import shlex
from collections.abc import Callable
from contextlib import suppress
from datetime import date
from urllib.parse import unquote, urlsplit

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from imgbuild.check.nvidia import can_be_accepted
from imgbuild.host.platforms import PLATFORMS, find_platform
from imgbuild.spec import limits
from imgbuild.spec.model import SEVERITIES, UNSCANNED
from imgbuild.spec.text import Invalid, nearest, shown

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_REPOSITORY_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_REFERENCE = (
    r"(?:(?:[A-Za-z0-9][A-Za-z0-9.-]*|\[[0-9a-fA-F:]+\])(?::[0-9]+)?/)?"
    rf"{_REPOSITORY_PART}(?:/{_REPOSITORY_PART})*(?::\w[\w.-]{{0,127}})?(?:@sha256:[0-9a-f]{{64}})?"
)
_JUSTIFICATIONS = (
    "component_not_present",
    "vulnerable_code_not_present",
    "vulnerable_code_not_in_execute_path",
    "vulnerable_code_cannot_be_controlled_by_adversary",
    "inline_mitigations_already_exist",
)
_EXTENDED_BY = {"PATH": "path", "LD_LIBRARY_PATH": "library_paths"}
_HEALTH_KINDS = (["CMD"], ["CMD-SHELL"], ["NONE"])
# A layer that names a folder sets its mode, and replaces a link of that name.
_NO_PLACE_FOR_A_MODEL = re.compile(
    r"/|/(s?bin|lib\d*|boot|dev|etc|proc|root|run|sys|tmp|var/(lock|run|tmp)|usr/local/(cuda|nvidia)"
    r"|opt/(venv|python|imgbuild|conda-env|nvcc|models/hub))(/.*)?"
)
_VARIABLE_REMEDY = "Use letters, digits and underscores, and do not start with a digit."

Data = str | list["Data"] | dict[str, "Data"]


def single_line(text: str) -> str:
    """Accept any text that one line of a Dockerfile can hold. Messages leave it out: it may be a secret."""
    if odd := _CONTROL.search(text):
        what = {"\n": "a line break", "\t": "a tab"}.get(odd[0], f"the control character U+{ord(odd[0]):04X}")
        raise Invalid(
            f"a Dockerfile cannot hold {what} here",
            "Remove it. For a backslash, use single quotes: between double quotes it starts an escape.",
        )
    return bounded(text)


def bounded(text: str) -> str:
    if len(text.encode(errors="replace")) > limits.VALUE_BYTES:
        raise Invalid(
            f"the value is over the limit of {limits.VALUE_BYTES // 1024} KiB",
            "Split it into a list, or put it in a file for `copy` or `requirements`.",
        )
    return text


def trimmed(text: str) -> str:
    if not text.strip():
        raise Invalid("the value is empty", "Fill it in, or remove the entry.")
    return single_line(text.strip())


def paragraph(text: str) -> str:
    """Join the lines of a description, since a label is one line."""
    if "\n" in text:
        text = " ".join(filter(None, map(str.strip, text.split("\n"))))
    return single_line(text)


def script(text: str) -> str:
    trimmed(re.sub("[\n\t]", " ", text))
    return text


def _match(pattern: str, text: str, what: str, remedy: str) -> re.Match[str]:
    if match := re.fullmatch(pattern, trimmed(text), re.ASCII):
        return match
    raise Invalid(f"{shown(text)} is not {what}", remedy)


def _matching(pattern: str, what: str, remedy: str) -> Callable[[str], str]:
    """Make the check for a kind of text that is kept as typed."""
    return lambda text: _match(pattern, text, what, remedy)[0]


user = _matching(r"\w[\w.-]*(:\w[\w.-]*)?", "a user", "Write NAME, UID, NAME:GROUP or UID:GID.")
probe_name = _matching(r"\w[\w .+-]*", "a probe's name", "Use letters, digits, spaces and . _ + -")
build_variable = _matching(r"(?!PATH$)[A-Za-z_]\w*", "a variable that a build may set", _VARIABLE_REMEDY)
repository = _matching(
    r"(?!.*(--|\.\.))\w[\w.-]{0,95}(/\w[\w.-]{0,95})?",
    "a repository on Hugging Face",
    "Write OWNER/NAME, or a file's URL. A branch, a tag or a commit goes in `revision`.",
)
revision = _matching(
    r"\w[\w.+-]*(/\w[\w.+-]*)*", "a revision", "Write a branch, a tag or a commit, such as main."
)
count = _matching(r"\d{1,6}", "a number", "Write one, such as 3.")
advisory = _matching(
    rf"{UNSCANNED}|[A-Za-z]+(-[\w:.]+)+",
    "an advisory's ID",
    f"Write one ID as `imgbuild scan` prints it, such as CVE-2024-3094, or `{UNSCANNED}`.",
)


def _choice(word: str, choices: tuple[str, ...], text: str, what: str) -> str:
    if word in choices:
        return word
    guess = f"Did you mean {close}? " if (close := nearest(word, choices)) else ""
    raise Invalid(f"{shown(text)} is not {what}", f"{guess}Write {', '.join(choices[:-1])} or {choices[-1]}.")


def flavor(text: str) -> str:
    return _choice(text.strip().lower(), ("runtime", "devel"), text, "a flavor")


def severity(text: str) -> str:
    word = text.strip().lower()
    word = "none" if word in ("no", "false", "off") else "medium" if word == "moderate" else word
    return _choice(word, (*SEVERITIES, "none"), text, "a severity")


def justification(text: str) -> str:
    word = re.sub("[ -]", "_", text.strip().lower())
    return _choice(word, _JUSTIFICATIONS, text, "one of OpenVEX's justifications")


def python_version(text: str) -> str:
    pattern = r"(?i)(?:python|py|cp|v)?[ -]?3\.?([0-9]{1,2})(?:\.[x*])?"
    return "3." + _match(pattern, text, "a minor version of Python", "Write two numbers, such as 3.11.")[1]


def cuda_version(text: str) -> str:
    pattern = r"(?i)(?:cuda|cu|v)?[ -]?([0-9]{1,3}(?:\.[0-9]{1,3}){0,2})(?:\.[x*])?"
    version = _match(pattern, text, "a CUDA version", "Write it as 12.1, 12.1.1 or cu121.")[1]
    return f"{version[:2]}.{version[2]}" if version.isdigit() and len(version) == 3 else version


def cudnn_version(text: str) -> str:
    if text.strip().lower() in ("none", "no", "false", "off"):
        return "none"
    pattern = r"(?i)(?:cudnn|v)?[ -]?([0-9]{1,2}(?:\.[0-9]{1,4}){0,3})(?:\.[x*])?"
    return _match(pattern, text, "a cuDNN version", "Write it as 8, 8.9, 8.9.2.26 or none.")[1]


def driver_version(text: str) -> str:
    pattern = r"(?i)(?:r|v|>= ?)?([0-9]{3,4}(?:\.[0-9]{1,3}){0,2})\+?"
    return _match(pattern, text, "a driver version", "Write it as nvidia-smi does: 535 or 535.104.05.")[1]


def platform(text: str) -> str:
    if found := find_platform(text):
        return found.name
    raise Invalid(f"{shown(text)} is not a platform with CUDA wheels", f"Write {' or '.join(PLATFORMS)}.")


def library(text: str) -> str:
    return _match(r"\w[\w.-]*", text, "a library's name", "Write names such as cublas or nvrtc.")[0].lower()


def gpu(text: str) -> str:
    remedy = "Write a model such as A100 or RTX 4090, or an architecture such as sm_86 or 8.6."
    return _match(r"\w[\w .+-]*", " ".join(text.split()), "a GPU's name", remedy)[0].lower()


def image_reference(text: str) -> str:
    remedy = "Write [REGISTRY/]NAME[:TAG][@sha256:DIGEST], with the name in lower case and no password."
    if re.search(r"@(?!sha256:)", text):
        raise Invalid("only a sha256 digest may follow @ in an image reference", remedy)
    return _match(_REFERENCE, text, "an image reference", remedy)[0]


def apt_package(text: str) -> str:
    # To apt, a leading hyphen makes an option and a trailing one a removal.
    pattern = r"([A-Za-z0-9][A-Za-z0-9+.-]*[A-Za-z0-9+])((?::[a-z0-9]+)?(?:[=/][A-Za-z0-9][\w.+:~-]*(?<!-))?)"
    remedy = "Write NAME, NAME=VERSION or NAME/SUITE. Commands and options go in `run`."
    name, rest = _match(pattern, text.replace("_", "-"), "an apt package", remedy).groups()
    return name.lower() + rest


def port(text: str) -> str:
    remedy = "Write a number from 1 to 65535, such as 8080 or 53/udp. The host's port is chosen at run time."
    number, protocol = _match(
        r"0*([1-9][0-9]{0,4})(?:/(tcp|udp|sctp))?", text.lower(), "a port", remedy
    ).groups()
    if int(number) > 65535:
        raise Invalid(f"{shown(text)} is not a port", remedy)
    return f"{number}/{protocol or 'tcp'}"


def env_name(text: str) -> str:
    name = _match(r"[A-Za-z_]\w*", text, "a variable's name", _VARIABLE_REMEDY)[0]
    if name in _EXTENDED_BY:
        raise Invalid(
            f"setting {name} would hide the stack, and `env` does not expand ${name}",
            f"List the folders to add under `{_EXTENDED_BY[name]}`.",
        )
    return name


def label_name(text: str) -> str:
    remedy = "Use letters, digits and . _ - /, such as com.example.team."
    name = _match(r"\w[\w./-]*", text, "a label's name", remedy)[0]
    if name.lower().startswith("imgbuild."):
        raise Invalid(f"{name} is reserved for what imgbuild finds in the image", "Use a prefix of your own.")
    return name


def day(text: str) -> str:
    if numbers := re.fullmatch(r"([0-9]{4})[-/.]([0-9]{1,2})[-/.]([0-9]{1,2})", trimmed(text)):
        with suppress(ValueError):
            return date(*map(int, numbers.groups())).isoformat()
    raise Invalid(f"{shown(text)} is not a day", "Write it as YEAR-MONTH-DAY, such as 2024-09-01.")


def module(text: str) -> str:
    name = trimmed(text)
    if name.endswith(".py") or not all(part.isidentifier() for part in name.split(".")):
        raise Invalid(
            f"{shown(text)} is not a module's name", "Write what follows `import`, such as my_app.server."
        )
    return name


def acceptable_check(text: str) -> str:
    remedy = "Write one id as the probe prints it, such as import.foo or files.needs."
    tier, name = _match(r"([a-z]+)\.(\w[\w ./+-]*)", text, "a check's id", remedy).groups()
    if not can_be_accepted(f"{tier}.{name}"):
        raise Invalid(
            f"{tier}.{name} cannot be accepted: it checks the GPU, or CUDA's own libraries",
            "Follow that check's remedy.",
        )
    return f"{tier}.{canonicalize_name(name) if tier == 'import' else name}"


def reason(text: str) -> str:
    if not text.strip():
        raise Invalid("there is no reason", "Say why this is harmless here. It is published with the image.")
    return paragraph(text.strip())


def absolute_path(text: str) -> str:
    if not trimmed(text).startswith("/"):
        raise Invalid(
            f"{shown(text)} is not an absolute path", "Start it with /. Variables and ~ are not expanded."
        )
    return text.strip()


def search_folder(text: str) -> str:
    if re.search(r":|^\$\{?(LD_LIBRARY_)?PATH", text):
        raise Invalid(f"{shown(text)} is not one folder", "List only the folders to add, one an entry.")
    return absolute_path(text)


def library_folder(text: str) -> str:
    if odd := re.search("[#=]", text):
        raise Invalid(f"the loader's configuration cannot hold {odd[0]} in a path", "Rename the folder.")
    return search_folder(text)


def package_glob(text: str) -> str:
    remedy = "Write a name such as torch, or a pattern such as 'nvidia-*'."
    return re.sub(r"[-_.]+", "-", _match(r"[\w.*?!\[\]-]+", text, "a package's name", remedy)[0]).lower()


def index_url(text: str) -> str:
    text = trimmed(text)
    try:
        url = urlsplit(text)
        usable = url.scheme == "file" or (url.scheme in ("http", "https") and url.hostname and url.port != 0)
    except ValueError:
        usable = False
    if "?" in text or re.search(r"^(\w+://)?[^/]*@", text) or (not usable and "@" in text):
        raise Invalid(
            "an index's address must hold no password or token, since specs are committed",
            "Put the credentials in ~/.netrc, or in your pip or uv configuration for the same host.",
        )
    if not usable or re.search(r"[\s\"'`$\\#<>|;]", text):
        raise Invalid(f"{shown(text)} is not an index's address", "Write it as https://HOST/simple.")
    return text


def package_name(text: str) -> str:
    return package_glob(_match(r"\w[\w.-]*", text, "a package's name", "Write one name, with no version.")[0])


def build_requirement(text: str) -> str:
    remedy = "Write a name and a range, such as 'setuptools<70'. A repository or a folder goes in `packages`."
    with suppress(InvalidRequirement):
        if not (requirement := Requirement(trimmed(text))).url:
            return str(requirement)
    raise Invalid(f"{shown(text)} is not a requirement from an index", remedy)


def yes_or_no(text: str) -> str:
    word = _match(r"(?i)(true|yes|on|1)|false|no|off|0", text, "true or false", "Write true or false.")
    return "true" if word[1] else "false"


def seconds(text: str) -> str:
    match = _match(r"([1-9]\d{0,6}) *([smh]?)", text, "a length of time", "Write 90s, 30m or 4h.")
    return str(int(match[1]) * {"m": 60, "h": 3600}.get(match[2], 1))


def milliseconds(text: str) -> str:
    """Read a length of time as Docker writes one, or a number of seconds."""
    part, scale = r"(\d{1,7}(?:\.\d+)?) *(ms|s|m|h|$)", {"ms": 1, "m": 60_000, "h": 3_600_000}
    typed = _match(f"(?:{part})+", text, "a length of time", "Write 500ms, 30s or 1m30s.")[0]
    return str(round(sum(float(count) * scale.get(unit, 1000) for count, unit in re.findall(part, typed))))


def secret_name(text: str) -> str:
    remedy = "List only the variable's name, such as HF_TOKEN. Its value is read when a step runs."
    if "=" in text or not re.fullmatch(r"[A-Za-z_]\w*", name := text.strip(), re.ASCII):
        raise Invalid("an entry is not a variable's name", remedy)
    if name in ("ca", "pip", "netrc", "apt", "PATH"):
        raise Invalid(f"the build itself uses the name {name}", "Use another variable.")
    return name


def service_probe_name(text: str) -> str:
    if (name := probe_name(text)) in ("starts", "stops"):
        raise Invalid(f"service.{name} is one of imgbuild's own checks", "Choose another name.")
    return name


def health_command(value: Data) -> Data:
    """Give a line for the shell, or a list of words, the form that an image's config has."""
    if isinstance(value, str):
        return (
            ["NONE"] if value.strip().lower() in ("none", "false") else ["CMD-SHELL", script(value).strip()]
        )
    return value if not isinstance(value, list) or value[:1] in _HEALTH_KINDS else ["CMD", *value]


def model_location(text: str) -> str:
    """Read a repository's name, which may be typed as the address of its page, or a file's URL."""
    text = re.sub(r"^(hf://|https://(huggingface|hf)\.co/(?=[^/]+/[^/]+/?$))", "", trimmed(text))
    if "://" not in text:
        return repository(text.rstrip("/"))
    if re.search(r"^\w+://[^/]*@", text):
        raise Invalid(
            "a model's address must hold no password, since specs are committed", "Put the login in ~/.netrc."
        )
    remedy = "Write https://HOST/PATH, perhaps with #sha256=HASH. A file of the project goes in `copy`."
    pattern = r"https?://(\[[\da-f:]+\]|[\w.-]+)(:\d{1,5})?/[^\s#]*(#sha256=[0-9a-f]{64})?"
    return _match(pattern, text, "a file's address", remedy)[0]


def url_name(url: str) -> str:
    return unquote(urlsplit(url).path.rpartition("/")[2])


def model_place(text: str) -> str:
    path = posixpath.normpath("/" + absolute_path(text).lstrip("/"))
    if _NO_PLACE_FOR_A_MODEL.fullmatch(path) or "/.wh." in path:
        raise Invalid(
            f"{shown(text)} is the system's own, or is not there for every user of a container",
            "Use a folder of its own, such as /models. Most libraries have a variable for that.",
        )
    return path + "/" * text.strip().endswith("/")


def names_or_map(value: Data) -> Data:
    """Accept a list in place of a map, for entries that need no settings."""
    entries = value.split() if isinstance(value, str) else value
    if not isinstance(entries, list) or any(isinstance(it, list) for it in entries):
        return value
    maps = (it if isinstance(it, dict) else {str(it): ""} for it in entries)
    return {name: entry for it in maps for name, entry in it.items()}


def one_or_many(value: Data) -> Data:
    return [bounded(value)] if isinstance(value, str) else value


def separated_by(separators: str) -> Callable[[Data], Data]:
    """Split text into names that cannot hold the separator, so that `apt: git curl` is two packages."""

    def split(value: Data) -> Data:
        if not isinstance(value, str):
            return value
        return [part for part in re.split(separators, bounded(value)) if part.strip()]

    return split


def arguments(value: Data) -> Data:
    """Split one string into words as a shell would. No shell runs it."""
    if not isinstance(value, str):
        return value
    remedy = "Write a list. For a shell, use [sh, -c, 'COMMAND']."
    bounded(value)
    try:
        words = shlex.split(value)
    except ValueError as error:
        raise Invalid(f"cannot split the command into words: {str(error).lower()}", remedy) from None
    if re.search(r"[|&;<>$`]", re.sub(r"""'[^']*'|"(?:\\.|[^"\\])*"|\\.""", "", value)):
        raise Invalid("the command has shell syntax, but no shell will run it", remedy)
    return [*words]


def assignments(value: Data) -> Data:
    """Accept Compose's `[NAME=value]`, which many type from habit."""
    if isinstance(value, dict):
        return value
    items = bounded(value).split("\n") if isinstance(value, str) else value
    pairs = [item.partition("=") for item in items if isinstance(item, str) and "=" in item]
    found: dict[str, Data] = {name: text for name, _, text in pairs}
    return found if len(found) == len(items) else value


def requirements(value: Data) -> Data:
    """Join again what YAML splits at the comma of [cython>=3,<3.1]."""
    items = one_or_many(value)
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        return items
    return [*filter(None, re.sub(r"\n(?=\s*([<>]|[=!~]=))", ",", "\n".join(map(str, items))).split("\n"))]
