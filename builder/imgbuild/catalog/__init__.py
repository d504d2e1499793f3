"""Views of a whole folder of specs: the bake file, the CI matrix and the catalog."""

from imgbuild.catalog.bake import check_bake, write_bake
from imgbuild.catalog.entries import Entry, catalog_entries
from imgbuild.catalog.matrix import ci_matrix
from imgbuild.catalog.pages import html_page, markdown_table, update_table, write_catalog

__all__ = [
    "Entry",
    "catalog_entries",
    "check_bake",
    "ci_matrix",
    "html_page",
    "markdown_table",
    "update_table",
    "write_bake",
    "write_catalog",
]
