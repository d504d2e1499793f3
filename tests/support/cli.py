"""Runs imgbuild as a user does."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
COMMAND = [sys.executable, "-P", "-m", "imgbuild"]


def imgbuild(*args, cwd=None, env=None, status=0, stdin=None):
    """Run the CLI and demand that exit status, with no traceback."""
    result = subprocess.run(
        [*COMMAND, *map(str, args)],
        cwd=cwd,
        env={**os.environ, **(env or {})},
        input=stdin or "",
        capture_output=True,
        text=True,
    )
    assert "Traceback (most recent call last)" not in result.stderr, result.stderr
    assert result.returncode == status, f"exit {result.returncode}\n{result.stdout}\n{result.stderr}"
    return result
