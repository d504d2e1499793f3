"""Builds for a release, and sends finished layers ahead. No manifest names them before the gate."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from imgbuild.build.pipeline import Built, Options, build_image
from imgbuild.context import Context
from imgbuild.errors import SurroundingsError
from imgbuild.oci.model import Descriptor, Image
from imgbuild.oci.reference import Reference
from imgbuild.oci.repository import Repository
from imgbuild.oci.store import Store
from imgbuild.oci.transfer import early_uploads
from imgbuild.probe.model import Receipt
from imgbuild.publish.attachments import remote_evidence
from imgbuild.publish.signing import Trust
from imgbuild.spec.loading import one_for_each_name
from imgbuild.spec.model import Spec


def build_ahead(
    specs: Sequence[Spec], to: Reference | None, context: Context, options: Options
) -> tuple[list[Built], list[Descriptor]]:
    """Build every platform of each spec, up to the first failed probe. Also return the blobs sent."""
    built: list[Built] = []
    sent: list[Descriptor] = []

    def build_all(options: Options) -> None:
        for spec in one_for_each_name(specs):
            for platform in spec.platforms:
                if not any(it.exit_code for it in built):
                    built.append(build_image(spec, context, replace(options, platform=platform)))

    if to is None:
        build_all(options)
        return built, sent
    with Repository(to, push=True) as repository:
        # A wrong address or login should not cost a build.
        repository.get_digest(specs[0].name)
        with early_uploads(repository, Store(), sent) as offer:
            build_all(replace(options, on_layer=lambda layer: offer(layer.blob)))
    return built, sent


# A repository of releases, as the cache of a build.


@dataclass(frozen=True)
class RegistryCache:
    """For `build.Options.cache_from`. Without `trust`, whoever can push to the repository is trusted."""

    reference: Reference
    trust: Trust | None = None

    def objection(self, repository: Repository, digest: str) -> str | None:
        try:
            is_trusted = not self.trust or self.trust.signed(repository, [digest])
        except SurroundingsError as error:
            return error.message
        return None if is_trusted else f"it is not signed by {self.trust}"

    def receipts(self, repository: Repository, image: Image) -> Sequence[Receipt]:
        trusted = partial(self.trust.signed, repository) if self.trust else None
        evidence = remote_evidence(repository, image, trusted)
        return () if evidence.unreadable else evidence.receipts
