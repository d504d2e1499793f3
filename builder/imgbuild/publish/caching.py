"""A repository of releases, as the cache of a build."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from imgbuild.errors import SurroundingsError
from imgbuild.oci.model import Image
from imgbuild.probe import Receipt
from imgbuild.publish.evidence import remote_evidence
from imgbuild.publish.signing import Trust
from imgbuild.registry import Reference, Repository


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
