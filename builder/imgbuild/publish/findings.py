"""One line of a verdict."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    id: str
    status: Literal["passed", "warning", "failed", "skipped"]
    summary: str
    remedy: str = ""
