"""What several commands share: arguments, options, groups of options, and the printing of results.

A group is a NamedTuple of options, which a command takes as one parameter. `list` imports this file, so it
imports nothing beyond specs.
"""

import json
from collections.abc import Sequence
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

from typer import Argument, Option

from imgbuild.errors import BadInput, SurroundingsError
from imgbuild.spec.finding import SUFFIXES, find_spec, spec_names
from imgbuild.spec.loading import FindParent, load_spec, project_files, project_specs
from imgbuild.spec.model import Spec

if TYPE_CHECKING:
    from imgbuild.context import Context
    from imgbuild.spec.published import Heritage, Wanted

# Each makes an option that `--help` lists under that heading.
build_option = partial(Option, rich_help_panel="Building")
check_option = partial(Option, rich_help_panel="Checks")
output_option = partial(Option, rich_help_panel="Output")
remote_option = partial(Option, rich_help_panel="Probing elsewhere")
signature_option = partial(Option, rich_help_panel="Signatures")
_host_option = partial(Option, rich_help_panel="The host to judge for")


class EngineName(StrEnum):
    docker = "docker"
    podman = "podman"


def complete_names(incomplete: str) -> list[str]:
    return [name for name in spec_names() if name.startswith(incomplete)]


_named = partial(Argument, autocompletion=complete_names)

SpecName = Annotated[str, _named(metavar="SPEC", help="An image's name, or a .yaml file.")]
SpecOrRef = Annotated[str, _named(metavar="SPEC|REF", help="A built image's spec, or a registry reference.")]
Platform = Annotated[
    str | None, Option(help="One of the spec's platforms. The default is linux/amd64, on every host.")
]
ImagePlatform = Annotated[
    str | None, Option(help="One of the image's platforms. For a REF the default is this host's.")
]
EngineChoice = Annotated[
    EngineName | None, Option("--engine", envvar="IMGBUILD_ENGINE", help="Found automatically if unset.")
]
Database = Annotated[str | None, Option(metavar="DIR", help="Advisories in OSV's zips, in place of osv.dev.")]
Gpus = Annotated[
    str | None,
    Option(metavar="none|all|LIST", help="The default is IMGBUILD_GPUS, then CUDA_VISIBLE_DEVICES."),
]
Timeout = Annotated[
    float | None, check_option(metavar="SECONDS", help="The limit for each check, instead of 300.")
]
Locked = Annotated[bool, build_option("--locked", help="Refuse a missing or stale lock.")]
RefreshOs = Annotated[
    bool, build_option("--refresh-os", help="Build the os stage again, for security updates.")
]
AsJson = Annotated[bool, output_option("--json", help="Print the result as JSON.")]


class Specs(NamedTuple):
    names: Annotated[list[str] | None, _named(metavar="SPEC...", help="Image names or .yaml files.")] = None
    everything: Annotated[
        bool, Option("--all", help="Every spec in ./images, or the shipped catalog if there is none.")
    ] = False

    def load(self, find_parent: FindParent) -> list[Spec]:
        if self.everything == bool(self.names):
            raise BadInput("name one or more specs, or pass --all", "`imgbuild list` shows the names.")
        if self.everything:
            return project_specs(find_parent)
        return [load_spec(name, find_parent) for name in self.names or ()]

    def paths(self) -> list[Path]:
        return project_files() if self.everything else [find_spec(name) for name in self.names or ()]


class Building(NamedTuple):
    locked: Locked = False
    refresh_os: RefreshOs = False
    load: Annotated[
        bool | None,
        build_option(
            "--load/--no-load",
            show_default=False,
            help="Put the image into the engine. By default, unless --cache-from finds nothing changed.",
        ),
    ] = None
    cache_from: Annotated[
        str | None,
        build_option(metavar="REGISTRY/REPO", help="Take what fits from this repository's images."),
    ] = None


class Reporting(NamedTuple):
    require_gpu: Annotated[bool, check_option("--require-gpu", help="Fail unless the GPU checks ran.")] = (
        False
    )
    timeout: Timeout = None
    as_json: AsJson = False
    junit: Annotated[
        Path | None, output_option(metavar="FILE", dir_okay=False, help="Also write the result as JUnit XML.")
    ] = None


class Remote(NamedTuple):
    on: Annotated[
        str | None,
        remote_option(metavar="kubernetes|slurm|ssh://HOST", help="Probe there, and attach the receipts."),
    ] = None
    context: Annotated[str | None, remote_option(help="The kubeconfig's context.")] = None
    namespace: Annotated[str | None, remote_option(help="The namespace for the Jobs.")] = None
    patch: Annotated[
        Path | None,
        remote_option(metavar="FILE", help="Tolerations, a runtime class or pull secrets for the pods."),
    ] = None
    srun: Annotated[list[str] | None, remote_option(metavar="OPTIONS", help="More options for srun.")] = None
    wait: Annotated[
        float | None,
        remote_option(
            metavar="SECONDS", min=1, max=604800, help="How long a job may take to start (30 minutes)."
        ),
    ] = None


class Signatures(NamedTuple):
    key: Annotated[str | None, signature_option(help="Demand signatures by this cosign public key.")] = None
    identity: Annotated[
        str | None, signature_option(help="Demand signatures by this certificate identity.")
    ] = None
    issuer: Annotated[str | None, signature_option(help="The OIDC issuer of --identity.")] = None
    ca: Annotated[
        Path | None, signature_option(help="The private CA of --identity, in place of Sigstore's.")
    ] = None


class Hardware(NamedTuple):
    gpu: Annotated[
        list[str] | None, _host_option(help="Judge for this GPU (a10g, sm_86), not this host's.")
    ] = None
    driver: Annotated[str | None, _host_option(help="Judge for this driver (535.104), not this host's.")] = (
        None
    )
    platform: Annotated[str | None, _host_option(help="Such as linux/arm64. Default: this host's.")] = None


def parents(context: "Context | None" = None) -> FindParent:
    """Find a published parent in the cache, or else in its registry. Only that loads a registry's client."""

    def find(wanted: "Wanted") -> "Heritage":
        from imgbuild.spec.published import cached_parent

        try:
            return cached_parent(wanted)
        except SurroundingsError:
            if context and context.offline:
                raise
        from imgbuild.context import Context
        from imgbuild.publish.parents import Parents

        return Parents(context or Context())(wanted)

    return find


def is_published(target: str) -> bool:
    """Tell a REF from a SPEC."""
    if target.startswith("localhost/") and not target.lower().endswith(SUFFIXES):
        raise BadInput(f"{target} is an engine's name for an image", "Give the spec that it was built from.")
    return "/" in target and not target.lower().endswith(SUFFIXES)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, ensure_ascii=False))


def print_table(rows: Sequence[Sequence[str]], indent: str = "") -> None:
    """Print plain aligned columns, which read the same in a terminal and in a log."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print(indent + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
