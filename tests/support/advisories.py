"""Made-up advisories in OSV's format, and the real osv-scanner."""

import json
import os
import zipfile
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from imgbuild.advisories.scanning import VARIABLE, find_scanner

VECTORS = {
    "critical": "CVSS:3.1/AV:N/AC:L/PR:N/UI:N/S:U/C:H/I:H/A:H",
    "high": "CVSS:3.1/AV:N/AC:L/PR:N/UI:N/S:U/C:H/I:N/A:N",
    "medium": "CVSS:3.1/AV:N/AC:L/PR:N/UI:N/S:U/C:L/I:N/A:N",
    "low": "CVSS:3.1/AV:N/AC:H/PR:N/UI:N/S:U/C:N/I:L/A:N",
}


def days_ago(days):
    return f"{datetime.now(UTC) - timedelta(days):%Y-%m-%dT%H:%M:%SZ}"


@dataclass
class Advisories:
    folder: Path

    def path(self, ecosystem):
        return self.folder / "osv-scanner" / ecosystem / "all.zip"

    def add(self, id, name, *events, ecosystem="PyPI", severity=None, affected=None, **more):
        """An event is a version that has the fix, or a pair of a kind and a version."""
        pairs = [("introduced", "0"), *(("fixed", it) if isinstance(it, str) else it for it in events)]
        ranges = [{"type": "ECOSYSTEM", "events": [{kind: version} for kind, version in pairs]}]
        entry = {"package": {"ecosystem": ecosystem, "name": name}, "ranges": ranges, **(affected or {})}
        rating = {"severity": [{"type": "CVSS_V3", "score": VECTORS[severity]}]} if severity else {}
        record = {"id": id, "modified": days_ago(0), "affected": [entry], **rating, **more}
        path = self.path(ecosystem.partition(":")[0])
        path.parent.mkdir(parents=True, exist_ok=True)
        with zipfile.ZipFile(path, "a") as archive:
            archive.writestr(f"{id}.json", json.dumps(record))


@pytest.fixture(scope="session")
def scanner(shared_cache):
    return Path(find_scanner())


@pytest.fixture
def advisories(scanner, tmp_path):
    """With a record about nothing for each ecosystem. It keeps every scan local."""
    made = Advisories(tmp_path / "advisories")
    made.add("PYSEC-0-0", "unrelated")
    made.add("DSA-0-0", "unrelated", ecosystem="Debian:12")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(VARIABLE, str(made.folder))
        patch.setenv("PATH", f"{scanner.parent}:{os.environ['PATH']}")
        yield made
