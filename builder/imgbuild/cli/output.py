"""Results on stdout. This imports no parser, so that `list` can do without one."""

import json
from collections.abc import Sequence


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, ensure_ascii=False))


def print_table(rows: Sequence[Sequence[str]], indent: str = "") -> None:
    """Print plain aligned columns, which read the same in a terminal and in a log."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print(indent + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def print_specs(as_json: bool) -> None:
    from imgbuild.spec.finding import spec_summaries

    summaries = spec_summaries()
    if as_json:
        print_json([{"name": s.name, "description": s.description, "path": str(s.path)} for s in summaries])
    else:
        print_table([("NAME", "DESCRIPTION"), *((s.name, s.description) for s in summaries)])
