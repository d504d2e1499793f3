"""Finds the SBOM of a built or a published image, with no layer downloaded."""

from functools import partial

from imgbuild.build.built import NotBuilt, warn_if_stale
from imgbuild.build.unchanged import borrowed
from imgbuild.cache.usage import cache_in_use
from imgbuild.errors import Refused
from imgbuild.oci import Store
from imgbuild.oci.tags import image_tag
from imgbuild.platforms import own_platform
from imgbuild.publish.candidates import FindEngine, built_here
from imgbuild.publish.evidence import SBOM, local_evidence, remote_evidence
from imgbuild.publish.fetching import find_image
from imgbuild.publish.signing import Trust
from imgbuild.recipe.model import choose_platform
from imgbuild.registry import Reference, Repository
from imgbuild.spec.model import Spec


def built_sbom(spec: Spec, find_engine: FindEngine, platform: str | None = None) -> bytes:
    platform, store = choose_platform(spec, platform), Store()
    with cache_in_use():
        if found := borrowed(store, image_tag(spec.name, platform)):
            warn_if_stale(spec, found[0])
            return published_sbom(found[1], platform)
        if (image := built_here(spec, find_engine, platform)) is None:
            raise NotBuilt(spec)
        warn_if_stale(spec, image)
        return local_evidence(store, image).documents[SBOM].data


def published_sbom(reference: Reference, platform: str | None = None, trust: Trust | None = None) -> bytes:
    with Repository(reference, cached=True) as repository:
        image = find_image(repository, reference, platform, own_platform())
        evidence = remote_evidence(
            repository, image, partial(trust.signed, repository) if trust else None, also=(SBOM,)
        )
    if SBOM not in evidence.documents:
        raise Refused(
            f"{reference} has no SBOM" + (f" that is signed by {trust}" if trust else " of imgbuild's"),
            "`imgbuild publish` attaches one. A plain copy leaves it behind, and `oras cp -r` does not.",
        )
    return evidence.documents[SBOM].data
