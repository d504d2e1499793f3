import pytest

from imgbuild.solve import REFERENCE_TABLES
from support.cli import ROOT


@pytest.mark.parametrize("name", REFERENCE_TABLES)
def test_the_manual_shows_the_tables_that_the_solver_uses(name):
    page = (ROOT / "docs/compatibility.md").read_text()
    assert f"<!-- generated: {name} -->\n{REFERENCE_TABLES[name]()}\n<!-- end -->" in page
