"""What an earlier release wrote is corrected when it is opened, and is not rewritten for its format."""

import shutil
from pathlib import Path

from imgbuild.lock import FORMAT, existing_lock, read_lock, unless_the_same, write_lock
from imgbuild.migrations import migrate_gpu_code, migrate_lock
from imgbuild.solve import ensure_lock
from imgbuild.spec import load_spec

LEGACY = Path(__file__).parents[1] / "promises/0.1.0/legacy.lock"
AMD64 = "linux/amd64"


def test_claims_are_corrected_where_kernels_are_compiled_at_run_time(tmp_path):
    runtime = ensure_lock(load_spec("cu128-cudnn9-runtime"), locked=True).platforms[AMD64]
    shipped = load_spec("cu128-cudnn9-cupy")
    spec, lock = load_spec(shutil.copy(shipped.path, tmp_path)), existing_lock(shipped)
    old = lock.platforms[AMD64].model_copy(update={"gpus": runtime.gpus})
    write_lock(spec.lock_path, lock.model_copy(update={"platforms": lock.platforms | {AMD64: old}}))
    written = spec.lock_path.read_bytes()

    cupy = ensure_lock(spec, locked=True).platforms[AMD64]
    assert set(runtime.gpus) - set(cupy.gpus) == {"sm_103", "sm_107", "sm_121"}
    assert spec.lock_path.read_bytes() == written
    verdicts = {"sm_100": "native", "sm_103": "native"}
    assert migrate_gpu_code(verdicts, cupy) == {"sm_100": "native", "sm_103": "unsupported"}
    assert migrate_gpu_code(verdicts, runtime) == verdicts


def test_a_lock_with_true_claims_is_left_as_it_is():
    assert migrate_lock(read_lock(LEGACY)) == read_lock(LEGACY)


def test_a_lock_takes_the_newest_format_only_with_another_change():
    previous = read_lock(LEGACY)
    solved = previous.model_copy(update={"format": FORMAT})
    changed = solved.model_copy(update={"spec_digest": "another"})
    assert (unless_the_same(solved, previous).format, unless_the_same(solved, None).format) == (1, FORMAT)
    assert unless_the_same(changed, previous) == changed
