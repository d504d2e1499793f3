"""Specs: finding them by name, reading them as people type them, and merging in their parents."""

from imgbuild.spec.loading import load_spec
from imgbuild.spec.model import Spec

__all__ = ["Spec", "load_spec"]
