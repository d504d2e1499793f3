"""Faults of the frameworks, planted among the real wheels."""

import pytest

from support.environments import CUDNN9, Environment, compiler
from support.wheels import make_wheel


def test_ctranslate2_with_cudnn_off_the_search_path(cudnn9):
    assert cudnn9.execute("-c", "import ctranslate2").returncode == 0
    result = cudnn9.check()
    assert result.having("failed") == {"load.ctranslate2"}
    folder = cudnn9.folder("cudnn")
    result.assert_fault("load.ctranslate2", folder / "libcudnn_graph.so.9", remedy=folder)
    assert "Unable to load any of" in result["load.ctranslate2"]["output"]


def test_ctranslate2_without_cublas_on_the_search_path(cudnn9):
    result = cudnn9.check("load.ctranslate2", LD_LIBRARY_PATH=cudnn9.folder("cudnn"))
    result.assert_fault("load.ctranslate2", "libcublas.so.12", remedy=cudnn9.folder("cublas"))


def test_ctranslate2_with_the_wrong_cudnn_major(cudnn9, copy):
    env = copy(cudnn9).install("ctranslate2==4.4.0")
    result = env.check("load.ctranslate2", LD_LIBRARY_PATH=env.library_path)
    result.assert_fault("load.ctranslate2", "libcudnn_ops_infer.so.8", "9.1.0.70", remedy="cudnn 8")


def test_torch_and_ctranslate2_load_together_on_one_cudnn(torch, copy):
    env = copy(torch).install("ctranslate2==4.4.0", "pyyaml")
    result = env.check("load.together", LD_LIBRARY_PATH=env.library_path)
    result.assert_healthy()
    assert "both orders" in result["load.together"]["summary"]


def test_two_frameworks_that_each_work_but_mix_two_cudnns(torch, cudnn9, copy):
    env = copy(torch).install("onnxruntime-gpu==1.19.2")
    path = f"{env.library_path}:{cudnn9.folder('cudnn')}"
    result = env.check("load.together", LD_LIBRARY_PATH=path)
    assert result.having("failed") == {"load.together"}
    result.assert_fault(
        "load.together", "import torch, onnxruntime", "import onnxruntime, torch", remedy="Keep one"
    )


@pytest.mark.extended
@pytest.mark.parametrize("release", ["8.8.1.3", "8.9.7.29"], ids=["older", "newer"])
def test_another_cudnn_shadows_torchs(torch, tmp_path, release):
    folder = Environment.create(tmp_path / "other", f"nvidia-cudnn-cu12=={release}").folder("cudnn")
    result = torch.check("load.torch", LD_LIBRARY_PATH=folder)
    result.assert_fault(
        "load.torch", f"{folder}/libcudnn_", "8.9.2.26", remedy=f"Take {folder} out of LD_LIBRARY_PATH"
    )


def test_a_cudnn_that_torch_accepts_silently_is_still_not_the_installed_one(torch, tmp_path):
    """The extended test above does this with real releases."""
    name = "libcudnn_ops_train.so.8"
    (tmp_path / name).write_bytes((torch.folder("cudnn") / name).read_bytes() + b"another build")
    result = torch.check("load.torch", LD_LIBRARY_PATH=tmp_path)
    assert result["load.torch"]["summary"].count("\n") == 0, "torch itself raised no error"
    result.assert_fault("load.torch", tmp_path / name, remedy="out of LD_LIBRARY_PATH")


def test_a_cudnn_other_than_the_one_that_torch_pins(torch, copy):
    result = copy(torch).install(CUDNN9).check("files.stack", "files.needs")
    result.assert_fault("files.stack", "9.1.0.70", remedy="nvidia-cudnn-cu12==8.9.2.26", status="warning")
    result.assert_fault("files.needs", "libcudnn.so.8", remedy="cudnn 8")


def test_a_cpu_only_torch(torch, copy):
    """The index has no such wheel for Linux. An extended test has conda's real one."""
    env = copy(torch)
    env.write("torch/version.py", (env.site / "torch/version.py").read_text().replace("'12.1'", "None"))
    env.check("load.torch").assert_fault("load.torch", env.site / "torch", "CPU-only", remedy="CUDA build")


def test_triton_without_a_c_compiler(empty, tmp_path):
    empty.install(make_wheel(tmp_path, "triton", "2.3.1"))
    empty.check("load.triton", CC=compiler()).assert_healthy()
    empty.check("load.triton", PATH="/nowhere").assert_fault("load.triton", "no C compiler", remedy="gcc")
    empty.check("load.triton", CC="/bin/false").assert_fault("load.triton", "/bin/false", remedy="CC")


def test_triton_that_a_child_image_added_only_warns_of_the_compiler(empty, tmp_path):
    locked = empty.lock()
    result = empty.install(make_wheel(tmp_path, "triton")).check(
        "load.triton", options=locked, PATH="/nowhere"
    )
    result.assert_fault("load.triton", "no C compiler", remedy="gcc", status="warning")


def test_a_healthy_onnxruntime_passes_though_its_provider_crashes_without_a_driver(onnxruntime):
    result = onnxruntime.check(LD_LIBRARY_PATH=onnxruntime.library_path)
    result.assert_healthy()
    assert "CUDA 12" in result["load.onnxruntime"]["summary"]


def test_onnxruntime_with_the_wheels_off_the_search_path(onnxruntime):
    result = onnxruntime.check("load.onnxruntime")
    result.assert_fault("load.onnxruntime", "libcublasLt.so.12", remedy=onnxruntime.folder("cublas"))


def test_onnxruntime_for_cuda_11_on_cuda_12(onnxruntime, copy):
    env = copy(onnxruntime).install("onnxruntime-gpu==1.18.0")
    result = env.check("files.needs", "load.onnxruntime", LD_LIBRARY_PATH=env.library_path)
    result.assert_fault("load.onnxruntime", "libcublasLt.so.11", "12.1.3.1", remedy="built for cublas 12")
    result.assert_fault("files.needs", "libonnxruntime_providers_cuda.so", remedy="built for cublas 12")


def test_onnxruntime_installed_over_onnxruntime_gpu(onnxruntime, copy):
    env = copy(onnxruntime).install("onnxruntime==1.19.2")
    result = env.check("files.owners", "load.onnxruntime", LD_LIBRARY_PATH=env.library_path)
    result.assert_fault(
        "files.owners", "onnxruntime-gpu 1.19.2", "onnxruntime/capi/", remedy="Uninstall onnxruntime,"
    )
    result.assert_fault("load.onnxruntime", "without CUDAExecutionProvider", remedy="Uninstall onnxruntime,")


def test_a_metadata_only_onnxruntime_is_no_second_owner(onnxruntime, copy, tmp_path):
    env = copy(onnxruntime).install(make_wheel(tmp_path, "onnxruntime", "1.19.2+gpu", files={}))
    env.check("files", "load.onnxruntime", LD_LIBRARY_PATH=env.library_path).assert_healthy()


def test_onnxruntime_for_the_cpu_alone_is_no_fault(empty):
    result = empty.install("onnxruntime==1.19.2").check("load.onnxruntime")
    assert result["load.onnxruntime"]["status"] == "skipped"


def test_a_numpy_abi_break(empty):
    result = empty.install("onnxruntime-gpu==1.18.0", "numpy==2.2.6").check("load.onnxruntime")
    result.assert_fault("load.onnxruntime", "onnxruntime-gpu 1.18.0", "numpy 2.2.6", remedy="numpy<2")
    assert "_ARRAY_API not found" in result["load.onnxruntime"]["output"]


def test_a_file_in_the_working_folder_is_not_taken_for_the_framework(cudnn9, tmp_path, monkeypatch):
    (tmp_path / "ctranslate2.py").write_text("raise SystemExit(1)")
    monkeypatch.chdir(tmp_path)
    cudnn9.check("load.ctranslate2", LD_LIBRARY_PATH=cudnn9.library_path).assert_healthy()


def test_the_cuda_inside_torch_is_held_to_the_lock(empty, tmp_path):
    source = """
from types import SimpleNamespace as Space
version, backends = Space(cuda="10.2"), Space(cudnn=Space(version=lambda: 7605))
"""
    env = empty.install(make_wheel(tmp_path, "torch", "1.11.0", {"torch/__init__.py": source}))
    locked = {"cuda": "10.2", "cudnn": "7.6.5", "bundled_by": "torch", "driver": "440.33"}
    result = env.check("load.torch", options=env.lock(**locked))
    result.assert_healthy()
    facts = result["facts"]
    assert (facts["cuda"], facts["cudnn"], facts["gpus"]["sm_80"]) == ("10.2", "7.6.5", "unsupported")
    for wrong in ({"cuda": "10.1"}, {"cudnn": "8"}):
        result = env.check("load.torch", options=env.lock(**locked | wrong))
        result.assert_fault("load.torch", "has CUDA 10.2, cuDNN 7.6.5 inside it", remedy="+cu113")
