import errno
import shutil
import subprocess
import sys
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest

from imgbuild.cli import explain_os_error
from imgbuild.cli.building import parse_age, parse_size
from imgbuild.errors import BadInput, SurroundingsError
from imgbuild.host.files import rewrite
from imgbuild.image.packages import check_room
from imgbuild.image.recipe import generations
from imgbuild.image.stacking import source_date_epoch, without_repeats
from imgbuild.oci.store import Store
from support.cli import imgbuild
from support.layers import SETTINGS, contents, member, tar_layer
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


def test_a_full_disk_gets_the_remedy_for_that_disk(empty_cache):
    error = explain_os_error(OSError(errno.ENOSPC, "No space left on device", str(empty_cache / "blob")))
    assert (error.exit_code, error.message) == (3, f"the disk that holds {empty_cache}/blob is full")
    assert "imgbuild prune" in error.remedy

    with pytest.raises(OSError, match="No space") as caught:
        rewrite(Path("/dev/full"), "lock")
    error = explain_os_error(caught.value)
    assert (
        str(error)
        == "the disk that holds /dev/full is full\nFree some space there, then run the command again."
    )


@pytest.mark.parametrize("number", [errno.EACCES, errno.EROFS])
def test_a_cache_that_cannot_be_written_names_its_variable(empty_cache, number):
    for path in (empty_cache.parent, empty_cache / "oci/index.json"):
        assert "IMGBUILD_CACHE" in explain_os_error(OSError(number, "No", str(path))).remedy
    assert "IMGBUILD_CACHE" not in str(explain_os_error(OSError(number, "No", "/srv/app.lock")))


def test_a_home_that_cannot_hold_the_cache_names_its_variable(tmp_path):
    (tmp_path / "home").touch()
    env = {"HOME": str(tmp_path / "home"), "IMGBUILD_CACHE": "", "XDG_CACHE_HOME": ""}
    assert "Set IMGBUILD_CACHE" in imgbuild("prune", env=env, status=3).stderr


def test_an_interrupt_that_lands_in_a_finaliser_is_not_lost():
    program = """if True:
        import os, signal, time
        from imgbuild.cli import Interrupts
        class Closing:
            def __del__(self):
                signal.raise_signal(signal.SIGINT)
        with Interrupts():
            try:
                Closing()
                time.sleep(20)
            except KeyboardInterrupt:
                print("stopped")
    """
    assert subprocess.run([sys.executable, "-c", program], capture_output=True).stdout == b"stopped\n"


def test_a_layer_that_repeats_gets_another_diff_id_and_keeps_its_files(empty_cache):
    store = Store()
    one, other = (tar_layer(store, member("file", data)) for data in (b"1", b"2"))
    image = without_repeats(store, store.put_image(SETTINGS, [one, other, one, one]))
    assert len({layer.diff_id for layer in image.layers}) == len({layer.blob for layer in image.layers}) == 4
    assert [contents(store, layer)["file"] for layer in image.layers] == [b"1", b"2", b"1", b"1"]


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
        check_room(Store(), wheels, embedded=True)
    check_room(Store(), wheels, embedded=False)
    assert "needs about 3.30 GB if the engine uses" in capsys.readouterr().err
