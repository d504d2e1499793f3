"""Specs: finding them by name, reading them as people type them, and merging in their parents."""

from imgbuild.spec.finding import is_read_only, spec_names
from imgbuild.spec.loading import all_specs, load_spec, project_specs
from imgbuild.spec.model import Spec

__all__ = ["Spec", "all_specs", "is_read_only", "load_spec", "project_specs", "spec_names"]
