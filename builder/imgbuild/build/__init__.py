"""Builds an image from spliced layers, and finds it again afterwards."""

from imgbuild.build.built import NotBuilt, built_image, drop_image, export_image, run_image, runnable_image
from imgbuild.build.pipeline import Built, Options, build_image, build_images, fetch_inputs

__all__ = [
    "Built",
    "NotBuilt",
    "Options",
    "build_image",
    "build_images",
    "built_image",
    "drop_image",
    "export_image",
    "fetch_inputs",
    "run_image",
    "runnable_image",
]
