"""Builds for a release, and sends finished layers ahead. No manifest names them before the gate."""

from collections.abc import Sequence
from dataclasses import replace

from imgbuild import build
from imgbuild.engine.discovery import EngineSource
from imgbuild.oci import Descriptor, Store
from imgbuild.registry import Reference, Repository
from imgbuild.registry.early import early_uploads
from imgbuild.spec.loading import one_for_each_name
from imgbuild.spec.model import Spec


def build_ahead(
    specs: Sequence[Spec], to: Reference | None, engines: EngineSource, options: build.Options
) -> tuple[list[build.Built], list[Descriptor]]:
    """Build every platform of each spec, up to the first failed probe. Also return the blobs sent."""
    built: list[build.Built] = []
    sent: list[Descriptor] = []

    def build_all(options: build.Options) -> None:
        for spec in one_for_each_name(specs):
            for platform in spec.platforms:
                if not any(it.exit_code for it in built):
                    built.append(build.build_image(spec, engines, replace(options, platform=platform)))

    if to is None:
        build_all(options)
        return built, sent
    with Repository(to, push=True) as repository:
        # A wrong address or login should not cost a build.
        repository.get_digest(specs[0].name)
        with early_uploads(repository, Store(), sent) as offer:
            build_all(replace(options, on_layer=lambda layer: offer(layer.blob)))
    return built, sent
