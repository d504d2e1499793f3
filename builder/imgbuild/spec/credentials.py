"""What counts as a credential, in a project's files and in a spec's text.

A miss publishes a secret, and a false alarm takes a file out of an image. So the evidence that is needed
depends on the place: see `Place`.

No library fits. detect-secrets knows no token of Hugging Face's or NVIDIA's, and CredSweeper needs pandas and
ONNX Runtime. Kingfisher takes 2 s to compile its rules and 0.25 s to load them in each later command, and it
misses plain passwords, so that most of this file would remain.
"""

import base64
import json
import os
import re
from collections.abc import Iterator
from enum import IntEnum
from functools import cache

from imgbuild.host.credentials import TOKEN, redact

_CONFIG_BYTES = 64 << 10
_TEXT_BYTES = 1 << 20
_NOTEBOOK_BYTES = 64 << 20
_END_BYTES = 8192
"""A larger text is data, and only this much of its start and its end is read. Of a binary, only its start."""


class Place(IntEnum):
    """Where a value stands under a name such as `password`, and so what it must look like to count."""

    DATA = 0
    """Documents and data: it must look random, and the name must be a variable's, in capitals."""
    CODE = 1
    """It must look random."""
    CONFIG = 2
    """Settings and shell commands: it must look like a password."""
    LOGINS = 3
    """Environment variables, and files that are made for secrets: any value counts."""


def _names(pattern: str) -> re.Pattern[str]:
    """Compile a pattern for the end of a path, from a slash on."""
    return re.compile(rf"/(?:{pattern})\Z", re.IGNORECASE | re.VERBOSE)


_SETTINGS = r"ya?ml|toml|json|ini|cfg|cnf|conf|config|properties|tfvars"
_SECRET_FILE = _names(rf"""
    [._]netrc | \.(?:pypirc|envrc|pgpass|git-credentials|s3cfg|passwd-s3fs|vault-token|htpasswd|dockercfg)
  | \.(?:bash|zsh|python|psql|mysql)_history | id_(?:rsa|dsa|ecdsa|ed25519)(?:_sk)? | pgpass\.conf
  | \.?(?:secrets|credentials)(?:\.(?:{_SETTINGS}|env))? | \.?huggingface/(?:token|stored_tokens)
  | gcloud/(?:credentials|access_tokens)\.db | \.azure/[^/]*(?:token|principal)[^/]* | kaggle\.json
  | secring\.gpg | private-keys-v1\.d/[^/]+ | token\.pickle
  | [^/]*\.(?:p12|pfx|jks|keystore|ppk|kdbx|keytab|tfstate[.\d]*)
""")
_ENV_FILE = _names(r"\.env(?:[._-][^/]*)? | [^/]*\.env(?:\.local)?")
_LOGINS_FILE = _names(rf"""
    \.(?:npmrc|yarnrc|condarc|boto|my\.cnf|databrickscfg) | (?:pip|rclone)\.conf | pip\.ini
  | auth\.(?:toml|json) | \.dvc/config(?:\.local)? | (?:docker|container)file | environment\.ya?ml
  | (?:(?:[^/]*[._-])?(?:secrets?|credentials?|creds)|service.?account[^/]*|\.?secrets/[^/.]+)
    (?:(?:\.\w+)?\.(?:{_SETTINGS}|txt))?
""")
_CONFIG_FILE = _names(rf"[^/]*\.(?:{_SETTINGS}|sh|bash|sbatch|slurm) | \.?[^/.]+ | [^/]*requirements[^/]*")
_CODE_FILE = _names(r"[^/]*\.(?:py|ipynb|r|jl|js|ts|go|rs|java|scala|rb|lua|c|cc|cpp|cu|h|tf|ps1|bat|xml)")
_SAMPLE_FILE = re.compile(r"[/._-](?:example|sample|template)s?\b[^/]*\Z|\.(?:tmpl|tpl|dist|schema)\b", re.I)
_BACKUP = re.compile(r"(?:~|\.(?:bak|old|orig|save|backup))\Z")
_DERIVED = re.compile(r"(?s)(.*/)(?:__pycache__/([^/.]+)\.[^/]+\.pyc|\.?([^/]+)\.sw[op])")
_PUBLIC_STORE = re.compile(r"(?:trust|cacerts)[^/]*\Z", re.I)
_LOGINS_TEXTS = (
    re.compile(rb"kind: (?:Config|Secret)\b(?![^{]*\{\{)"),  # Kubernetes' own, but no template of one.
    re.compile(rb'"(?:auths"\s*:|type"\s*:\s*"(?:service_account|authorized_user)")'),
)
# A plain or encrypted key in DER, a PKCS #12 or Java store, and a key whose first line says what it is.
_KEY_START = re.compile(
    rb"(?s)0(?:[\0-\x7f]|\x81.|\x82..)"
    rb"(?:\x02\x01(?:\0[\x02\x30]|\x01\x04|\x03\x30)|0.\x06.\x2a\x86\x48\x86\xf7\x0d\x01[\x05\x0c])"
    rb"|\xfe\xed\xfe\xed\0\0\0\x02"
    rb"|\s*-----BEGIN [A-Z0-9 ]*PRIVATE KEY[A-Z ]*-----\s+\w|PuTTY-User-Key-File-"
)
# Each pattern from here on starts with fixed text, which `re` finds 30 times as fast as one of several words.
_KEYS = [
    re.compile(pattern)
    for pattern in (
        rb"PRIVATE KEY(?: BLOCK)? ?-{4,5}(?:[\s\"',+#]|\\+[nr\"]|\\\n|[A-Z][\w-]+: [^\n\\]{1,80}){0,99}+"
        rb"(?P<secret>[A-Za-z0-9+/]{60,}+)(?!\.\.)",
        rb'"d"\s*:\s*"(?P<secret>[\w-]{43,})"(?=[^{}]{0,4000}"(?:kty|x|p|dp)"\s*:|\s*})',
        rb"wandb[. ]login[( ](?:key ?= ?|--relogin )?\\?[\"']?(?P<secret>[0-9a-f]{40})",
        rb"hooks\.slack\.com/services/\w+/\w+/(?P<secret>\w{24})",
    )
]
_COMMAND_LOGINS = [
    re.compile(rb"machine\s+\S+\s+login\s+\S+\s+password\s+(?P<secret>[^\s\"'\\]+)"),
    re.compile(rb"curl [^\n]{0,500}?(?<= )(?:-u|--user) [\"']?[^\s:]+:(?P<secret>[^\s\"']+)"),
]
_URL_LOGIN = re.compile(
    rb"://(?P<web>(?<=ttp://|tps://))?(?P<user>[^\s/:@\"']{0,256}+)(?::(?P<word>[^\s/\"']{1,512}))?"
    rb"@(?!sha256:)(?P<host>[\w.$-]*)"
)
_AS_WORDS = bytes(ord("w" if re.match(rb"[\w-]", bytes([byte])) else " ") for byte in range(256))
_LONG_WORD = re.compile(b"w" * 20 + b"+")
_MARKED = re.compile(
    rf"(?:(?<=\\)[nt]|-)?(?:(?P<token>{TOKEN})|(?P<pem>LS0tLS1CRUdJTi[A-Za-z0-9+/]{{146}}))".encode()
)

# These are searched in a name that is spelled as _hf_token.
_SECRET_NAME = re.compile(
    r"(?:pass(?:word|wd|phrase)|_(?:requirepass|sshpass|pass|pwd|pw|auth|pat)|_(?:auth|api|access)?token"
    r"|secret|authorization|credentials?|client_key_data"
    r"|(?:api|access|secret|private|auth|app|account|master|encryption|signing|subscription|license)_?key)"
    r"(?:_?\d+|_(?:prod|dev|staging|read|write|base|base64|b64|value|json))?$"
)
_SETTING_NAME = re.compile(
    r"_(?:use|no|has|is|disable|enable|skip|require|allow|show|existing)_|_pull_secret"
    r"|_(?:(?:max|min|num)(?:_\w+)?|[be]os|eo[dt]|pad|unk|sep|cls|mask|per|start|stop|end|first|last|next"
    r"|page|special|image|video|audio|blank|placeholder|initializer|instance|class|trigger|split)_token"
    r"|_(?:forward|backward|first|second|single|multi|one|two|low|high|band)_pass"
)
_PUBLIC_NAME = re.compile(
    r"_(?:public|publishable|gpg|recv)_|_(?:cache|sort|partition)_key"
    r"|_(?:file|path|dir|url|uri|ids?|name|sha\d*|hash|digest|commit|revision|fingerprint|arn|ref)$"
)
_ACCESS_TOKEN = re.compile(
    r"_(?:access|auth|api|refresh|bearer|bot|private|secret|hf|hub|github|gitlab)_token"
)
# Nothing, a switch, a reference, a stand-in, a path, or an address.
_NO_VALUE = re.compile(
    r"(?i)|true|false|yes|no|on|off|none|null|nil|empty|unset|dummy|unused|not.?(?:needed|required|used|set)"
    r"|\$(?:[A-Z_]\w*|\d)|.*(?:\$[{(]|\{\{|%\().*|[<{[%].*[]%}>]|[<{[|>!].{0,4}|[-*.?]+"
    r"|(?:[~.]{1,2}|\$\w+|/(?-i:[a-z][a-z\d._-]*))(?:/[\w.-]*)*|[\w./-]+\.(?:json|pem|key|txt|ya?ml)"
    r"|\w+://[^@?]*|(?:id|type)=.*"
)
_PLACEHOLDER = re.compile(
    r"(?i)insecure|example|sample|dummy|fake|mock|test|your|change|replace|insert|placeholder|redacted"
    r"|invalid|wrong|(.)\1{5}|xxxx|\*\*\*|\.\.\.|abcdefg|1234567"
    r"|^(?:my|the|some)?[_-]?(?:pass(?:word|wd)?|pwd?|secret|token)\d?$"
)


def holds_credentials(name: str, entry: os.DirEntry[str]) -> bool:
    """Tell whether the file at the POSIX path `name` must stay out of an image. No folder does."""
    if not entry.is_file(follow_symlinks=False):
        return False
    try:
        # Bytecode and an editor's swap file hold what their source does.
        if name.endswith((".pyc", ".swp", ".swo")) and (it := _DERIVED.fullmatch(entry.path)):
            sources = [f"{it[1]}{it[2]}.py"] if it[2] else [it[1] + it[3], f"{it[1]}.{it[3]}"]
            return any(_holds(path, path, os.path.getsize(path)) for path in sources if os.path.isfile(path))
        return _holds(name, entry.path, entry.stat(follow_symlinks=False).st_size)
    except OSError:
        return False  # Whoever copies it reports that.


def _holds(name: str, path: str, size: int) -> bool:
    tail = _BACKUP.sub("", "/".join(["", *f"/{name}".rsplit("/", 2)[-2:]]))
    if not size or (_SECRET_FILE.search(tail) and not _PUBLIC_STORE.search(tail)):
        return size > 0
    file = os.open(path, os.O_RDONLY)
    try:
        data = os.read(file, _END_BYTES)
        is_binary = b"\0" in data
        if _KEY_START.match(data):
            return not (is_binary and _PUBLIC_STORE.search(tail))
        if is_binary and not data.startswith((b"\xff\xfe", b"\xfe\xff")) and data[1:8:2] != bytes(4):
            return False
        if size > (_NOTEBOOK_BYTES if name.endswith(".ipynb") else _TEXT_BYTES):
            data += b"\n\n" + os.pread(file, _END_BYTES, size - _END_BYTES)
        elif size > len(data):
            data += os.read(file, size)
    finally:
        os.close(file)
    if is_binary or data.startswith(b"\xef\xbb\xbf"):
        data = data.decode(json.detect_encoding(data), "replace").encode()

    if _CODE_FILE.search(tail):
        return _has_credential(data, Place.CODE)
    is_records = tail.endswith(".json") and data.lstrip().startswith(b"[")
    if is_records or size > _CONFIG_BYTES or _SAMPLE_FILE.search(tail):
        return _has_credential(data, Place.DATA)
    if _ENV_FILE.search(tail):
        return _has_credential(data, Place.LOGINS) or not _are_settings(data.decode("latin-1"))
    place = Place.CONFIG if _CONFIG_FILE.search(tail) else Place.DATA
    if _LOGINS_FILE.search(tail) or (place and any(it.search(data) for it in _LOGINS_TEXTS)):
        place = Place.LOGINS
    return _has_credential(data, place) or (len(data.split(None, 1)) == 1 and _is_bare_secret(tail, data))


def _are_settings(text: str) -> bool:
    """Tell whether each line of a .env file is plainly a setting. There a secret may have any name."""
    lines = (line.strip() for line in text.splitlines())
    pairs = (
        re.match(r"(?:export )?([\w.-]+) *= *[\"']?([^\s\"']*)", it) for it in lines if it[:1] not in "#"
    )
    return all(it and (_PUBLIC_NAME.search(_words(it[1])) or not _is_generated(it[2])) for it in pairs)


def _is_bare_secret(tail: str, word: bytes) -> bool:
    """Judge a file of one word as a variable of the file's name: db_password.txt, master.key, secrets/db."""
    _, folder, name = tail.split("/")
    name = name.removesuffix(".txt")
    name = "secret" if folder.lstrip(".") == "secrets" and "." not in name else name
    is_bare = re.search(r"(?i)key|token|secret|pass|pw|auth|cred", name.rpartition(".")[2])
    return bool(is_bare) and _is_secret(name, word.decode("latin-1").strip(), Place.LOGINS)


def is_credential(name: str, value: str) -> bool:
    """Judge an environment variable or a label."""
    return _is_secret(name, value.strip(), Place.LOGINS) or has_credential(value, Place.LOGINS)


def is_secret_name(name: str) -> bool:
    return _is_secret(name, "any value", Place.LOGINS)


def masked(text: str) -> str:
    """Redact someone else's text, in which any random word may be a token, as in some indexes' addresses."""
    words = r"(?=[\w-]*[A-Z])(?=[\w-]*[a-z])[\w-]{16,200}"
    return re.sub(words, lambda word: "****" if _is_random(word[0], 16) else word[0], redact(text))


def has_credential(text: str, place: Place) -> bool:
    return _has_credential(text.encode(errors="replace"), place)


def _has_credential(data: bytes, place: Place) -> bool:
    for word in _LONG_WORD.finditer(data.translate(_AS_WORDS)):
        if marked := _MARKED.match(data, word.start()):
            if marked["pem"] and b"PRIVATE KEY" in base64.b64decode(marked["pem"]):
                return True
            if marked["token"] and _is_real(marked["token"].decode()):
                return True
    for pattern in _KEYS + _COMMAND_LOGINS if place >= Place.CONFIG else _KEYS:
        if any(_is_key(it["secret"].decode("latin-1"), place) for it in pattern.finditer(data)):
            return True
    return any(_is_login(it, place) for it in _URL_LOGIN.finditer(data)) or any(
        _is_secret(name, value, place) for name, value in _assignments(data, place)
    )


@cache
def _assignment_patterns(place: Place) -> list[re.Pattern[bytes]]:
    shortest = {b"key": 20, b"token": 20, b"secret": 20, b"pass": 7}
    if place >= Place.CONFIG:
        shortest |= {b"pwd": 7, b"authorization": 20}
    if place is Place.LOGINS:
        shortest = dict.fromkeys([b"key", b"token", b"secret", b"pass", b"pw", b"auth", b"_pat", b"cred"], 1)
    pattern = (
        rb"""%s(?P<rest>[\w-]{0,24}+)(?:\\?["']\]?)?(?:: str)?"""
        rb"""(?P<sign>[ \t]*+[:=][ \t]*+|\s++value: | )"""
        rb"""(?P<quote>\\?["'])?(?:(?:bearer|basic|token) )?+"""
        rb"""(?P<value>(?(quote)[^"'\n\\]|[^\s"',;&\\]){%d,4096}+)"""
    )
    return [re.compile(pattern % each) for each in shortest.items()]


def _assignments(data: bytes, place: Place) -> Iterator[tuple[str, str]]:
    """Yield the `NAME=VALUE`, `NAME: VALUE` and `--NAME VALUE` whose name has a word such as `key` in it."""
    lower = data.lower()
    for pattern in _assignment_patterns(place):
        for found in pattern.finditer(lower):
            start = max(0, found.start() - 64)
            before = data[start : found.start()].translate(_AS_WORDS).rfind(b" ") + 1
            name = data[start + before : found.end("rest")].decode()
            value = data[slice(*found.span("value"))].decode("latin-1")
            is_option = name.startswith("--") and not value.startswith("-")
            if found["sign"] == b" ":
                is_set = is_option or data.endswith(b"ENV ", 0, start + before)
            else:
                # In code, what has no quotes is an expression, unless it is a line for a shell.
                is_set = (
                    bool(found["quote"])
                    or place is not Place.CODE
                    or (found["sign"] == b"=" and name.isupper())
                )
            if is_set:
                yield name, value


def _words(name: str) -> str:
    return "_" + re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name).lower()


def _is_secret(name: str, value: str, place: Place) -> bool:
    words = _words(name)
    if _PUBLIC_NAME.search(words) or _NO_VALUE.fullmatch(value):
        return False
    if not _SECRET_NAME.search(words) or _SETTING_NAME.search(words):
        is_suspect = place is Place.LOGINS and re.search(r"_(key|token|secret|password|salt)s?(_|$)", words)
        return bool(is_suspect) and _is_random(value, 12)
    if place is Place.LOGINS:
        is_method = words.endswith(("_auth", "credentials")) and re.fullmatch(r"[a-z_./-]*\d?", value)
        return not is_method and not (words.endswith(("_token", "_pass")) and re.fullmatch(r"\d{1,3}", value))
    if place is Place.DATA and not (name.isupper() or words.endswith("secret_access_key")):
        return False
    if re.search(r"pass(word|wd|phrase|$)|_pwd", words):
        return _is_password(value, place)
    # Requests have tokens too, and data sets such as nuScenes call their IDs so.
    if words.endswith("_token") and not name.isupper() and not _ACCESS_TOKEN.search(words):
        return words == "_token" and _is_generated(value) and not re.fullmatch(r"[0-9a-f-]{32,36}", value)
    return _is_generated(value) and not words.endswith(("_auth", "license_key"))


def _is_login(url: re.Match[bytes], place: Place) -> bool:
    _, user, word, host = (it.decode("latin-1") for it in url.groups(b""))
    if word in ("", "x-oauth-basic"):
        # The user in Sentry's addresses is public.
        return url["web"] is not None and _is_generated(user) and "sentry" not in host
    return not _NO_VALUE.fullmatch(word) and (
        place is Place.LOGINS or (word != user and _is_password(word, place))
    )


def _is_key(value: str, place: Place) -> bool:
    return len(value) >= 60 or _is_generated(value) or (place >= Place.CONFIG and _is_password(value, place))


def _is_password(value: str, place: Place) -> bool:
    if _PLACEHOLDER.search(value) or _NO_VALUE.fullmatch(value) or not re.fullmatch(r"[!-~]+", value):
        return False
    if place <= Place.CODE:
        return _is_random(value, 12)
    return bool(re.search("[A-Za-z]", value) and re.search(r"[\d!#%&*+@^]", value))


def _is_generated(value: str) -> bool:
    is_word = re.fullmatch(r"[\w+/=.~-]+", value, re.ASCII)
    return bool(is_word) and _is_random(value, 20) and _is_real(value) and not _PLACEHOLDER.search(value[:16])


def _is_real(token: str) -> bool:
    """Tell a token from a name and from a manual's stand-in. Any short word turns up in a token by chance."""
    stand_in = r"(?i:example|your.?(?:api|token|key)|x{6}|abcdefgh|12345678)|^[a-z\d]+(?:[_-][a-z]+\d?){4,}$"
    return len(set(token[-20:])) > 6 and not re.search(stand_in, token)


def _is_random(value: str, shortest: int) -> bool:
    """Tell whether the kind of character changes more often than it does in words and names."""
    if len(value) < shortest or " " in value or not re.search(r"\d[A-Za-z]|[a-z][A-Z]", value):
        return False
    if len(re.findall(r"[-_./]", value)) * 6 > len(value) or re.fullmatch(r"[A-Z\d]+_[A-Z\d_]+", value):
        return False
    longest = 4.5 if re.search(r"\d\D+\d", value) else 3.5
    return len(value) < longest * len(re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", value))
