"""Arguments and options that several commands share."""

from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from imgbuild.errors import BadInput

if TYPE_CHECKING:
    from imgbuild.probe.model import ProbeOptions
    from imgbuild.publish.building import RegistryCache
    from imgbuild.spec.model import Spec


class EngineName(StrEnum):
    docker = "docker"
    podman = "podman"


def complete_names(incomplete: str) -> list[str]:
    from imgbuild.spec.finding import spec_names

    return [name for name in spec_names() if name.startswith(incomplete)]


SpecArgument = Annotated[
    str,
    typer.Argument(metavar="SPEC", help="An image's name, or a .yaml file.", autocompletion=complete_names),
]
SpecsArgument = Annotated[
    list[str] | None,
    typer.Argument(metavar="SPEC...", help="Image names or .yaml files.", autocompletion=complete_names),
]
TargetArgument = Annotated[
    str,
    typer.Argument(
        metavar="SPEC|REF",
        help="A built image's spec, or a registry reference.",
        autocompletion=complete_names,
    ),
]
ImagePlatformOption = Annotated[
    str | None, typer.Option(help="One of the image's platforms. For a REF the default is this host's.")
]
AllOption = Annotated[
    bool, typer.Option("--all", help="Every spec in ./images, or the shipped catalog if there is none.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
EngineOption = Annotated[
    EngineName | None,
    typer.Option("--engine", envvar="IMGBUILD_ENGINE", help="Found automatically if unset."),
]
GpusOption = Annotated[
    str | None,
    typer.Option(
        "--gpus", metavar="none|all|LIST", help="The default is IMGBUILD_GPUS, then CUDA_VISIBLE_DEVICES."
    ),
]
Locked = Annotated[bool, typer.Option("--locked", help="Refuse a missing or stale lock.")]
RefreshOs = Annotated[
    bool, typer.Option("--refresh-os", help="Build the os stage again, for security updates.")
]
CacheFrom = Annotated[
    str | None,
    typer.Option(
        "--cache-from", metavar="REGISTRY/REPO", help="Take what fits from this repository's images."
    ),
]
Load = Annotated[
    bool | None,
    typer.Option(
        "--load/--no-load",
        show_default=False,
        help="Put the image into the engine. The default is to, unless --cache-from finds nothing changed.",
    ),
]
Database = Annotated[
    str | None,
    typer.Option("--database", metavar="DIR", help="Advisories in OSV's zips, in place of osv.dev."),
]
Key = Annotated[str | None, typer.Option("--key", help="Demand signatures by this cosign public key.")]
Identity = Annotated[
    str | None, typer.Option("--identity", help="Demand signatures by this certificate identity.")
]
Issuer = Annotated[str | None, typer.Option("--issuer", help="The OIDC issuer of --identity.")]
Ca = Annotated[
    Path | None, typer.Option("--ca", help="The private CA of --identity, in place of Sigstore's.")
]
TimeoutOption = Annotated[
    float | None,
    typer.Option("--timeout", metavar="SECONDS", help="The limit for each check, instead of 300."),
]


def probe_options(gpus: str | None, timeout: float | None) -> "ProbeOptions":
    from imgbuild.engine.gpus import chosen_gpus
    from imgbuild.probe.model import ProbeOptions

    return ProbeOptions(chosen_gpus(gpus), timeout)


def cache_source(
    repository: str | None,
    key: str | None,
    identity: str | None = None,
    issuer: str | None = None,
    ca: Path | None = None,
) -> "RegistryCache | None":
    if repository is None:
        if any(it is not None for it in (key, identity, issuer, ca)):
            raise BadInput(
                "there is no --cache-from whose signatures to check", "Pass --cache-from REGISTRY/REPO too."
            )
        return None
    from imgbuild.publish.building import RegistryCache
    from imgbuild.publish.names import find_repository
    from imgbuild.publish.signing import find_trust

    if not repository:
        raise BadInput("--cache-from is empty", "Name a repository, such as ghcr.io/acme/gpu.")
    return RegistryCache(find_repository(repository), find_trust(key, identity, issuer, ca))


def chosen_specs(names: Sequence[str] | None, everything: bool) -> "list[Spec]":
    from imgbuild.spec.loading import load_spec, project_specs

    if everything == bool(names):
        raise BadInput("name one or more specs, or pass --all", "`imgbuild list` shows the names.")
    return project_specs() if everything else [load_spec(name) for name in names or ()]
