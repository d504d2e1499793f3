"""Known vulnerabilities: which an image has, which of their fixes its spec can take, and which it excepts."""

from imgbuild.advisories.database import Database, find_database
from imgbuild.advisories.fixes import upgrade_vulnerable, with_remedies
from imgbuild.advisories.model import Finding, Report
from imgbuild.advisories.scanning import scan_sbom

__all__ = [
    "Database",
    "Finding",
    "Report",
    "find_database",
    "scan_sbom",
    "upgrade_vulnerable",
    "with_remedies",
]
