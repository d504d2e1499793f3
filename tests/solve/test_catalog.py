"""The shipped specs and locks, and the constraints that they give a child image."""

import json
import os
import subprocess
import sys

import pytest
from packaging.requirements import Requirement
from uv import find_uv_bin

from imgbuild.context import Context
from imgbuild.fetch.download import placeholder_wheel
from imgbuild.fetch.user_config import index_settings
from imgbuild.solve.pins import Start, lock_status
from imgbuild.solve.update import ensure_lock, solve_spec
from imgbuild.spec.finding import spec_names
from imgbuild.spec.loading import load_spec
from support.cli import ROOT, imgbuild
from support.solving import LINUX, stack_of
from support.wheels import make_wheel

NAMES = sorted(path.stem for path in (ROOT / "images").glob("*.yaml"))


def shipped_stack(name):
    return stack_of(ensure_lock(load_spec(name), locked=True))


def test_every_lock_is_current_and_holds_no_address():
    assert spec_names() == NAMES
    for spec in map(load_spec, NAMES):
        assert lock_status(spec).state == "current", spec.name
        assert spec.description
        assert "://" not in spec.lock_path.read_text()


def test_names_tell_the_truth():
    for name in NAMES:
        stack = shipped_stack(name)
        major, minor, _ = stack.cuda.split(".")
        assert name.startswith(f"cu{major}{minor}-cudnn{stack.cudnn.partition('.')[0]}-")
        assert stack.packages.get("torch", "").startswith(name.partition("-torch")[2])


def test_an_image_starts_with_its_runtime_images_files():
    # TensorFlow needs a newer NCCL than its runtime image has.
    for name in set(NAMES) - {"cu128-cudnn9-tensorflow"}:
        runtime = shipped_stack(name.rpartition("-")[0] + "-runtime").wheels
        assert shipped_stack(name).wheels[: len(runtime)] == runtime, name


def test_each_stack_meets_its_own_constraints():
    for stack in map(shipped_stack, NAMES):
        for constraint in map(Requirement, stack.constraints):
            version = stack.packages.get(constraint.name)
            assert version is None or constraint.specifier.contains(version), constraint


def test_the_flagship_solves_to_the_files_that_torch_pins(real_index):
    spec = load_spec("cu121-cudnn8-runtime")
    assert stack_of(solve_spec(spec, Context(), Start()).lock).wheels == shipped_stack(spec.name).wheels


def test_show():
    facts = json.loads(imgbuild("show", "--offline", "cu121-cudnn8-whisper", "--json").stdout)
    assert (facts["cuda"], facts["cudnn"], facts["python"]) == ("12.1.1", "8.9.2.26", "3.11")
    assert facts["packages"]["ctranslate2"] == "4.4.0"
    text = imgbuild("show", "--offline", "cu121-cudnn8-runtime").stdout
    for part in ("525.60.13 or newer; 530.30.02 to compile PTX", "sm_90 (H100)", "GB in 12 files"):
        assert part in text


@pytest.fixture
def constraints(tmp_path):
    def written(name):
        (tmp_path / "constraints.txt").write_text("\n".join(shipped_stack(name).constraints))
        return str(tmp_path / "constraints.txt")

    return written


def test_uv_in_a_child_gets_the_frameworks_that_fit(real_index, constraints, shared_cache):
    settings = index_settings()
    command = [find_uv_bin(), "pip", "compile", "-", "-c", constraints("cu121-cudnn8-runtime")]
    command += ["--python", sys.executable, "--no-python-downloads", "--python-version", "3.11"]
    command += ["--python-platform", "x86_64-manylinux_2_36", "--cache-dir", str(shared_cache / "uv")]
    wanted = "torch\nctranslate2<4.6.3"
    output = subprocess.check_output(
        command + settings.uv_arguments(), input=wanted, env=settings.uv_environment(), text=True
    )
    assert {"torch==2.3.1", "ctranslate2==4.4.0", "nvidia-nvjitlink-cu12==12.1.105"} <= set(output.split())


def test_pip_in_a_child_keeps_the_placeholder_and_bans_other_families(constraints, tmp_path):
    version = shipped_stack("cu128-cudnn9-onnxruntime").packages["onnxruntime"]
    filename, content = placeholder_wheel("onnxruntime", version)
    (tmp_path / filename).write_bytes(content)
    offered = tmp_path / "offered"
    make_wheel(offered, "onnxruntime", "1.99.0", tag="py3-none-any")
    make_wheel(offered, "nvidia-cudnn-cu13", "9.24.0.43", tag=LINUX)
    make_wheel(offered, "speech", "1.0", requires=["onnxruntime>=1.14"])
    make_wheel(offered, "speech", "2.0", requires=["nvidia-cudnn-cu13"])

    pip = [sys.executable, "-m", "pip", "--isolated", "install", "--no-index", "--quiet"]
    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "site"), "PIP_CONFIG_FILE": os.devnull}
    subprocess.run([*pip, "--target", tmp_path / "site", tmp_path / filename], env=environment, check=True)
    pip += ["--dry-run", "--report", "-", "-f", offered, "-c", constraints("cu128-cudnn9-onnxruntime")]
    report = json.loads(subprocess.check_output([*pip, "-U", "speech", "onnxruntime"], env=environment))
    assert [(each["metadata"]["name"], each["metadata"]["version"]) for each in report["install"]] == [
        ("speech", "1.0")
    ]
