"""A repository for a dry run, which asks for no right to push: Quay creates one on granting that."""

from imgbuild.oci.model import Descriptor
from imgbuild.oci.reference import Reference
from imgbuild.progress import warn
from imgbuild.registry.repository import Repository
from imgbuild.registry.tokens import OutOfScope


class _EmptyRepository(Repository):
    def get(self, *_: object, **__: object) -> None:
        return None

    def _head(self, target: str) -> None:
        return None

    def has_blob(self, blob: Descriptor) -> bool:
        return False


def open_to_plan(reference: Reference) -> Repository:
    """Open a repository for a dry run.

    Hosted registries deny reading a repository that does not exist yet, so such a one counts as empty.
    """
    repository = Repository(reference, cached=True)
    try:
        repository.get(f"{repository.path}/tags/list?n=1", {}, absent=(404, 405))
    except OutOfScope as error:
        repository.session.close()
        warn(f"{error.message}. This plan takes it for a new repository.")
        return _EmptyRepository(reference)
    return repository
