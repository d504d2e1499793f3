"""The Markdown table, written a row at a time so that an interrupted run keeps what it measured."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median


@dataclass
class Report:
    file: Path | None

    def start(self, caption: str) -> None:
        self._line(f"{caption}\n\n| Case | Result | Target | Met |\n|---|---|---|---|")

    def row(self, case: str, result: str, target: str = "", met: bool | None = None) -> None:
        verdict = {None: "", True: "yes", False: "**no**"}[met]
        self._line(f"| {case} | {result} | {target} | {verdict} |")

    def finish(self) -> None:
        self._line("")

    def _line(self, text: str) -> None:
        print(text, flush=True)
        if self.file:
            with self.file.open("a") as stream:
                print(text, file=stream)


def seconds(value: float) -> str:
    return f"{value:.{2 if value < 10 else 0}f} s"


def times(runs: Sequence[float]) -> str:
    """The median, and each run."""
    return seconds(median(runs)) + (f" ({', '.join(f'{it:.0f}' for it in runs)})" if len(runs) > 1 else "")


def megabytes(value: float) -> str:
    return f"{value / 1e6:,.{1 if value < 1e8 else 0}f} MB"
