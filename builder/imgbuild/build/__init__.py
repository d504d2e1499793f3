"""Builds an image from spliced layers, and finds it again afterwards."""

from imgbuild.build.pipeline import Built, Options, build_image

__all__ = ["Built", "Options", "build_image"]
