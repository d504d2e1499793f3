"""Turns a spec and its lock into a Dockerfile and its build context. Nothing here needs an engine."""

from imgbuild.oci.tags import image_tag
from imgbuild.recipe.folders import context_drift, files_digest, write_context
from imgbuild.recipe.model import SECRET_IDS, Recipe
from imgbuild.render.context import Context, render, render_context

__all__ = [
    "SECRET_IDS",
    "Context",
    "Recipe",
    "context_drift",
    "files_digest",
    "image_tag",
    "render",
    "render_context",
    "write_context",
]
