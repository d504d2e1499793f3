"""Specs: finding them by name, reading them as people type them, and merging in their parents."""

from imgbuild.spec.finding import is_read_only, spec_names
from imgbuild.spec.forking import new_spec
from imgbuild.spec.loading import all_specs, load_spec, project_specs
from imgbuild.spec.model import Spec
from imgbuild.spec.schema import json_schema, key_table
from imgbuild.spec.summaries import spec_summaries

__all__ = [
    "Spec",
    "all_specs",
    "is_read_only",
    "json_schema",
    "key_table",
    "load_spec",
    "new_spec",
    "project_specs",
    "spec_names",
    "spec_summaries",
]
