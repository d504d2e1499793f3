import re
import subprocess

import pytest

from benchmarks.sites import Command, probing_alone
from benchmarks.traffic import Traffic
from support.cli import ROOT


@pytest.mark.parametrize(("arrivals", "credited"), [([70, 101], 20), ([70, 86, 83, 101], 14)])
def test_an_upload_is_never_subtracted_as_the_probes_time(arrivals, credited):
    log = [(80, "Probing stack ...\n"), (100, "Probing stack: done in 20.0 s\n")]
    assert probing_alone(Command(0, 0, "", log), Traffic(arrivals=arrivals)) == credited


@pytest.mark.engine
@pytest.mark.extended
def test_the_benchmark_measures_a_tiny_stack(tmp_path):
    options = [
        "--tiny",
        "--engine",
        "podman",
        "--cases",
        "no-load",
        "first",
        "unchanged",
        "added",
        "edit",
        "files",
        "cold",
        "--runs=1",
        "--work",
        tmp_path / "work",
    ]
    done = subprocess.run([ROOT / "scripts/benchmark", *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    sent = re.search(r"First build and push: tuned .* ([\d.]+) MB sent", done.stdout)
    assert float(sent[1]) > 10
    assert "Cold start, podman, 1 Gbit/s: imgbuild, zstd" in done.stdout
