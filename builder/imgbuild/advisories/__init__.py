"""Known vulnerabilities: which an image has, which of their fixes its spec can take, and which it excepts."""

from imgbuild.advisories.fixes import upgrade_vulnerable
from imgbuild.advisories.policy import Report
from imgbuild.advisories.scanning import scan_sbom

__all__ = ["Report", "scan_sbom", "upgrade_vulnerable"]
