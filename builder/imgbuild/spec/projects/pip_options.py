"""The options of `pip install` and `uv pip install`, on a command line or in a requirements file.

pip has no library interface, so its options are listed here, and parsed by optparse as its own are.
tests/spec/test_pip_options.py compares the tables and the results with both tools.
"""

import optparse
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal, NoReturn

from packaging.utils import canonicalize_name

from imgbuild.spec.text import Invalid, shown

Tool = Literal["pip", "uv"]

# The spellings of one option are joined by /, with the usual one first. One that ends in = takes a value.
_SHARED = """
    --editable/-e= --group= --extra-index-url= --find-links/-f= --no-index --pre --no-binary= --only-binary=
    --target/-t= --prefix= --python-version= --dry-run --user --upgrade/-U --no-build-isolation
    --break-system-packages --require-hashes --no-require-hashes --refresh-package= --keyring-provider=
    --cert= --cache-dir= --disable-pip-version-check --no-color --isolated --quiet/-q --verbose/-v --help/-h
"""
_PIP = """
    --requirement/-r= --constraint/-c= --build-constraint= --requirements-from-script=
    --no-deps/--no-dependencies --only-deps/--only-dependencies --index-url/-i/--pypi-url=
    --config-settings/-C= --uploaded-prior-to= --all-releases= --only-final= --prefer-binary --platform=
    --implementation= --abi= --no-user --root= --src/--source/--source-dir/--source-directory=
    --upgrade-strategy= --force-reinstall --ignore-installed/-I --ignore-requires-python --use-pep517
    --check-build-dependencies --compile --no-compile --no-warn-script-location --no-warn-conflicts
    --progress-bar= --root-user-action= --report= --no-clean --debug --require-virtualenv/--require-venv
    --python= --log/--log-file/--local-log= --no-input --proxy= --no-proxy-env --retries= --resume-retries=
    --timeout/--default-timeout= --exists-action= --trusted-host= --client-cert= --no-cache-dir
    --no-python-version-warning --use-feature= --use-deprecated= --hash=
"""
_OLDER_PIP = """
    --install-option= --global-option= --no-use-pep517 --use-wheel --no-use-wheel --process-dependency-links
    --allow-external= --allow-all-external --allow-unverified= --always-unzip/-Z
"""
_UV = """
    --requirement/-r/--requirements= --constraint/-c/--constraints= --override/--overrides=
    --exclude/--excludes= --build-constraint/-b/--build-constraints= --no-deps --deps --index-url/-i=
    --default-index= --index= --torch-backend= --extra= --all-extras --no-all-extras --exclude-newer=
    --exclude-newer-package= --prerelease= --prerelease-package= --resolution= --index-strategy=
    --fork-strategy= --no-build --build --config-settings/-C/--config-setting=
    --config-settings-package/--config-setting-package= --no-sources --no-sources-package= --no-editable
    --no-editable-package= --upgrade-package/-P= --upgrade-group= --no-upgrade --reinstall/--force-reinstall
    --reinstall-package= --no-reinstall --build-isolation --no-build-isolation-package= --link-mode=
    --compile-bytecode/--compile --no-compile-bytecode/--no-compile --refresh --no-refresh --verify-hashes
    --no-verify-hashes --require-build-hashes --no-require-build-hashes --system --no-system
    --no-break-system-packages --inexact/--no-exact --exact --strict --no-strict --check --output-format=
    --python/-p= --python-platform= --python-preference= --python-fetch= --managed-python --no-managed-python
    --allow-python-downloads --no-python-downloads --no-cache-dir/-n/--no-cache --color= --native-tls
    --no-native-tls --system-certs --no-system-certs --offline --no-offline --preview --no-preview
    --preview-features= --show-settings --no-progress --no-installer-metadata --no-config --config-file=
    --trusted-host/--allow-insecure-host= --directory= --project=
"""
OPTIONS: dict[Tool, list[str]] = {"pip": (_SHARED + _PIP + _OLDER_PIP).split(), "uv": (_SHARED + _UV).split()}

# Options that change what the tool installs, and cannot here. Any other that is not used changes nothing.
_LEFT_OUT = {
    "a build takes only the settings under `source`": (
        "--config-settings --config-settings-package --install-option --global-option --build-constraint"
    ),
    "every package goes into the image's one environment": "--target --prefix --root",
    "the spec says which Python and platforms the image has": (
        "--platform --python-platform --python-version --implementation --abi --ignore-requires-python"
    ),
    "it belongs in your own pip or uv configuration": "--trusted-host --cert --client-cert --proxy",
    "the newest releases that fit are taken": "--resolution",
    "imgbuild has nothing like it": (
        "--requirements-from-script --only-deps --exclude --no-sources --no-sources-package --dry-run "
        "--directory --project --config-file"
    ),
}
REASONS = {option: reason for reason, options in _LEFT_OUT.items() for option in options.split()}
_LISTS = {
    "--editable": "requirements",
    "--requirement": "files",
    "--constraint": "constraint_files",
    "--override": "override_files",
    "--extra": "extras",
    "--group": "groups",
    "--index": "first_indexes",
    "--extra-index-url": "extra_indexes",
    "--find-links": "find_links",
    "--hash": "hashes",
}
ALL = ":all:"


@dataclass
class Install:
    """What some arguments ask for. Paths and addresses are as typed, and may hold a login."""

    requirements: list[str] = field(default_factory=list)
    """With those of `-e`."""
    files: list[str] = field(default_factory=list)
    constraint_files: list[str] = field(default_factory=list)
    override_files: list[str] = field(default_factory=list)
    extras: list[str] = field(default_factory=list)
    """Those of a pyproject.toml among `files`, or ALL."""
    groups: list[str] = field(default_factory=list)
    hashes: list[str] = field(default_factory=list)
    index_url: str = ""
    """The index that takes the default one's place."""
    first_indexes: list[str] = field(default_factory=list)
    """uv's, which it asks before the default one."""
    extra_indexes: list[str] = field(default_factory=list)
    find_links: list[str] = field(default_factory=list)
    no_index: bool = False
    torch_backend: str = ""
    no_deps: bool = False
    pre: set[str] = field(default_factory=set)
    """The packages that may be pre-releases, or ALL."""
    no_binary: set[str] = field(default_factory=set)
    only_binary: set[str] = field(default_factory=set)
    exclude_newer: dict[str, str] = field(default_factory=dict)
    """The time, as typed, for a package or for ALL."""
    left_out: list[str] = field(default_factory=list)
    """Each as "the option NAME, since REASON". No value is quoted, since one may be a secret."""
    no_effect: list[str] = field(default_factory=list)
    """The options that change nothing in an image, such as --no-cache-dir."""


def parse_install(arguments: Iterable[str], tool: Tool = "pip") -> Install:
    """Read the words after `install`. Raises Invalid for an option that the tool would refuse."""
    install = Install()
    install.requirements += _parser(tool).parse_args(list(arguments), optparse.Values({"into": install}))[1]
    return install


class _Parser(optparse.OptionParser):
    def error(self, msg: str) -> NoReturn:
        raise Invalid(
            f"{self.prog} would refuse this: {shown(msg)[1:-1]}", "Correct the option, or remove it."
        )


@cache
def _parser(tool: Tool) -> _Parser:
    def take(_option: object, _typed: str, value: str | None, parser: Any, name: str) -> None:
        _take(parser.values.into, name, value or "")

    parser = _Parser(prog=tool, add_help_option=False)
    for entry in OPTIONS[tool]:
        names = entry.removesuffix("=").split("/")
        kind = "string" if entry.endswith("=") else None
        parser.add_option(*names, action="callback", type=kind, callback=take, callback_args=(names[0],))
    return parser


def _take(install: Install, option: str, value: str) -> None:
    name, _, setting = value.partition("=")
    match option:
        case "--index" if name.replace("-", "_").isidentifier() and setting:
            install.first_indexes.append(setting)
        case _ if option in _LISTS:
            getattr(install, _LISTS[option]).append(value)
        case "--all-extras":
            install.extras.append(ALL)
        case "--index-url" | "--default-index":
            install.index_url = value
        case "--no-index":
            install.no_index = True
        case "--torch-backend":
            install.torch_backend = value
        case "--no-deps" | "--deps":
            install.no_deps = option == "--no-deps"
        case "--pre" | "--all-releases":
            choose(value or ALL, install.pre, set())
        case "--only-final":
            choose(value, set(), install.pre)
        case "--prerelease" if value == "allow":
            install.pre.add(ALL)
        case "--prerelease-package" if setting == "allow":
            install.pre.add(canonicalize_name(name))
        case "--no-binary":
            choose(value, install.no_binary, install.only_binary)
        case "--only-binary" | "--no-build":
            choose(value or ALL, install.only_binary, install.no_binary)
        case "--exclude-newer" | "--uploaded-prior-to":
            install.exclude_newer[ALL] = value
        case "--exclude-newer-package":
            install.exclude_newer[canonicalize_name(name)] = setting
        case _ if option in REASONS:
            install.left_out.append(f"the option {option}, since {REASONS[option]}")
        case _:
            install.no_effect.append(option)


def choose(names: str, chosen: set[str], opposite: set[str]) -> None:
    """Apply the value of an option such as --no-binary, which undoes earlier ones of its opposite."""
    for name in filter(None, names.split(",")):
        if name == ALL:
            opposite.clear()
        if name in (ALL, ":none:"):
            chosen.clear()
        if name != ":none:":
            name = name if name == ALL else canonicalize_name(name)
            chosen.add(name)
            opposite.discard(name)
        if name == ALL and ":none:" not in names:
            return
