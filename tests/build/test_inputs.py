import errno
import shutil
from datetime import timedelta
from types import SimpleNamespace

import pytest

from imgbuild.build.config import source_date_epoch
from imgbuild.build.wheels import check_room, generations
from imgbuild.cli import explain_os_error
from imgbuild.cli.quantities import parse_age, parse_size
from imgbuild.errors import BadInput, SurroundingsError
from imgbuild.oci import Store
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


def test_the_disk_is_checked_before_anything_is_fetched(empty_cache, monkeypatch, capsys):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2.7e9))
    wheels = [wheel("large", size=10**9)]
    with pytest.raises(SurroundingsError, match=r"needs about 3\.30 GB"):
        check_room(Store(), wheels, SimpleNamespace(cli=lambda: [str(empty_cache / "podman/bin/podman")]))
    check_room(Store(), wheels, SimpleNamespace(cli=lambda: ["docker"]))
    assert "needs about 3.30 GB if the engine uses" in capsys.readouterr().err
