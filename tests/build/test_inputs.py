import errno
from datetime import timedelta

import pytest

from imgbuild.build.config import source_date_epoch
from imgbuild.build.wheels import generations
from imgbuild.cli import explain_os_error
from imgbuild.cli.quantities import parse_age, parse_size
from imgbuild.errors import BadInput
from support.locks import wheel


def test_ages_and_sizes_are_read_as_typed():
    assert [parse_age(text) for text in ("12h", "30", "2W")] == [timedelta(0.5), timedelta(30), timedelta(14)]
    assert [parse_size(text) for text in ("0", "1.5 GB", "20g", "1MiB")] == [0, 1.5e9, 20e9, 1 << 20]


@pytest.mark.parametrize("text", ["", "-1", "soon", "1e3", "3 parsecs"])
def test_other_quantities_are_refused(text):
    for parse in (parse_age, parse_size):
        with pytest.raises(BadInput, match="Write it as"):
            parse(text)


def test_source_date_epoch_must_be_a_number(monkeypatch):
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "yesterday")
    with pytest.raises(BadInput, match="whole number"):
        source_date_epoch()


def test_a_full_disk_names_the_remedy():
    error = explain_os_error(OSError(errno.ENOSPC, "No space left on device", "/cache/blob"))
    assert (error.exit_code, error.message) == (3, "the disk is full (/cache/blob)")
    assert "imgbuild prune" in error.remedy


def test_a_generation_starts_where_the_locks_order_does():
    runtime = [wheel("cudart", role="cuda"), wheel("cudnn", role="cudnn")]
    torch = [wheel("torch", role="framework"), wheel("sympy", size=6), wheel("mpmath", size=1)]
    assert generations([*runtime, *torch, wheel("av", size=30), wheel("ctranslate2", role="framework")]) == [
        5,
        6,
    ]
