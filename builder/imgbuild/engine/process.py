import subprocess
from collections.abc import Sequence
from typing import Any

from imgbuild.host.process import POLL, child, proxy_variables, run, text

__all__ = ["POLL", "child", "proxy_variables", "text"]


def attempt(command: Sequence[str], **options: Any) -> "subprocess.CompletedProcess[str]":
    done = run(command, **options)
    return subprocess.CompletedProcess(command, done.status, done.stdout, done.stderr)
