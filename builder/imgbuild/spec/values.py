"""The kinds of text that a spec holds. Each function returns the usual spelling, or raises Invalid."""

import re
from contextlib import suppress
from datetime import date
from urllib.parse import urlsplit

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


def flavor(text: str) -> str:
    choices = ("runtime", "devel")
    if (word := text.strip().lower()) in choices:
        return word
    close = nearest(word, choices)
    raise Invalid(
        f"{shown(text)} is not a flavor", f"Did you mean {close}?" if close else "Write runtime or devel."
    )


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


def user(text: str) -> str:
    return _match(r"\w[\w.-]*(:\w[\w.-]*)?", text, "a user", "Write NAME, UID, NAME:GROUP or UID:GID.")[0]


def port(text: str) -> str:
    remedy = "Write a number from 1 to 65535, such as 8080 or 53/udp. The host's port is chosen at run time."
    number, protocol = _match(
        r"0*([1-9][0-9]{0,4})(?:/(tcp|udp|sctp))?", text.lower(), "a port", remedy
    ).groups()
    if int(number) > 65535:
        raise Invalid(f"{shown(text)} is not a port", remedy)
    return f"{number}/{protocol or 'tcp'}"


def env_name(text: str) -> str:
    remedy = "Use letters, digits and underscores, and do not start with a digit."
    name = _match(r"[A-Za-z_]\w*", text, "a variable's name", remedy)[0]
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


def probe_name(text: str) -> str:
    return _match(r"\w[\w .+-]*", text, "a probe's name", "Use letters, digits, spaces and . _ + -")[0]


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
    tier, name = _match(r"([a-z]+)\.(\w[\w .+-]*)", text, "a check's id", remedy).groups()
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


def build_variable(text: str) -> str:
    remedy = "Use letters, digits and underscores, and do not start with a digit."
    return _match(r"(?!PATH$)[A-Za-z_]\w*", text, "a variable that a build may set", remedy)[0]


def build_requirement(text: str) -> str:
    remedy = "Write a name and a range, such as 'setuptools<70'. A repository or a folder goes in `packages`."
    try:
        if not (requirement := Requirement(trimmed(text))).url:
            return str(requirement)
    except InvalidRequirement:
        pass
    raise Invalid(f"{shown(text)} is not a requirement from an index", remedy)


def yes_or_no(text: str) -> str:
    word = _match(r"(?i)(true|yes|on|1)|false|no|off|0", text, "true or false", "Write true or false.")
    return "true" if word[1] else "false"


def seconds(text: str) -> str:
    match = _match(r"([1-9]\d{0,6}) *([smh]?)", text, "a length of time", "Write 90s, 30m or 4h.")
    return str(int(match[1]) * {"m": 60, "h": 3600}.get(match[2], 1))


def severity(text: str) -> str:
    word = text.strip().lower()
    word = "none" if word in ("no", "false", "off") else "medium" if word == "moderate" else word
    if word not in (*SEVERITIES, "none"):
        raise Invalid(f"{shown(text)} is not a severity", f"Write {', '.join(SEVERITIES)} or none.")
    return word


def advisory(text: str) -> str:
    remedy = f"Write one ID as `imgbuild scan` prints it, such as CVE-2024-3094, or `{UNSCANNED}`."
    return _match(rf"{UNSCANNED}|[A-Za-z]+(-[\w:.]+)+", text, "an advisory's ID", remedy)[0]


def justification(text: str) -> str:
    if (word := re.sub("[ -]", "_", text.strip().lower())) not in _JUSTIFICATIONS:
        raise Invalid(
            f"{shown(text)} is not one of OpenVEX's justifications",
            f"Write one of {', '.join(_JUSTIFICATIONS)}.",
        )
    return word
