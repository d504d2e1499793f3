import re
import subprocess

import pytest

from support.cli import ROOT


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
