"""What one build from source is told."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path

HUNG, NO_KERNELS, WRONG_WHEEL = 90, 91, 92
"""Exit statuses. The last line of the output gives the reason."""


class Failure(Exception):
    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


@dataclass(frozen=True)
class Job:
    name: str
    version: str
    subdirectory: str
    is_checkout: bool
    """Whether the files are those of a git commit."""
    is_project: bool
    """Whether they are a commit's or a folder's, which unlike a release may never have been made a wheel."""
    env: dict[str, str]
    gpus: list[int]
    """To compile for."""
    required_gpus: list[int]
    """Those of the spec's `gpus`, for which there must be code."""
    stand_ins: dict[str, str]
    """The versions of torch and of CUDA that it is shown, in a builder that has neither."""
    flags: dict[str, str]
    job_gb: float
    timeout: int

    @classmethod
    def read(cls, path: Path) -> Job:
        return cls(**json.loads(path.read_bytes()))
