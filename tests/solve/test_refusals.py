"""Specs that have no working stack, against real releases."""

import pytest

from imgbuild.errors import BadInput
from imgbuild.solve.update import ensure_lock
from support.solving import offers, stack_of

pytestmark = pytest.mark.usefixtures("real_index")


def test_two_cudnn_majors(refuse):
    message = refuse("packages: | - torch==2.3.1 | - ctranslate2==4.5.0")
    assert message.splitlines()[:3] == [
        "app.yaml:3: these packages cannot share one cuDNN",
        "  app.yaml:2  torch 2.3.1        needs CUDA 12.1 and cuDNN 8.9.2.26",
        "  app.yaml:3  ctranslate2 4.5.0  needs CUDA 12 and cuDNN 9.1 or a later 9 "
        "(it opens libcudnn_cnn.so.9 at run time)",
    ]
    assert offers(message) == ["torch==2.4.1", "ctranslate2==4.4.0", "ctranslate2==4.6.3"]


def test_no_onnxruntime_for_cuda_12_with_cudnn_8(refuse):
    message = refuse("cuda: 12.1 | cudnn: 8 | packages: [onnxruntime-gpu]")
    assert "has no build of onnxruntime-gpu for CUDA 12.1 with cuDNN 8" in message
    assert "_packaging/onnxruntime-cuda-12/" in message
    assert offers(message) == ["cuda: 11.8", "cudnn: 9"]


def test_no_code_for_a_gpu_and_the_offer_resolves(refuse, write):
    message = refuse("packages: [torch==2.5.1] | gpus: [rtx5090]")
    assert "torch 2.5.1 has no code for sm_120" in message
    assert offers(message) == ["torch==2.8.0"]
    assert "sm_120" in stack_of(ensure_lock(write("packages: [torch==2.8.0] | gpus: [rtx5090]"))).gpus


def test_a_fork_is_told_which_of_its_parents_lines_are_in_the_way(refuse):
    message = refuse("extends: cu121-cudnn8-runtime | packages: [torch==2.7.1]")
    assert "cu121-cudnn8-runtime.yaml:3  cuda: 12.1.1" in message
    assert offers(message) == ["torch==2.3.1", "cuda: 12.6 and cudnn: 9"]


def test_a_local_version_names_the_index_it_needs(refuse):
    message = refuse("cuda: 12.1 | cudnn: 8 | packages: [torch==2.3.1+cu121]")
    assert "indexes: {torch: https://download.pytorch.org/whl/cu121}" in message
    assert offers(message) == ["torch==2.3.1"]


@pytest.mark.parametrize(
    ("text", "cause", "offer"),
    [
        ("cuda: 13.0 | driver: 535", "CUDA 13.0 needs driver 580 or newer", "driver: 580"),
        ("cuda: 13.0 | gpus: [v100]", "CUDA 13.0 has no code for sm_70", "cuda: 12.8"),
        ("cuda: 13.0 | cudnn: 8", "no cuDNN 8 wheel for CUDA 13", "cudnn: 9"),
        ("cuda: 12.1 | platforms: [linux/arm64]", "no wheels from NVIDIA for linux/arm64", "cuda: 12.8"),
        # conda-forge is asked whether it has that nvcc.
        pytest.param(
            "cuda: 11.8 | flavor: devel", "CUDA 11.8 has no nvcc", "cuda: 12.8", marks=pytest.mark.network
        ),
        ("cuda: 12.8 | flavor: devel | base: debian:trixie-slim", "those of glibc 2.41", "cuda: 13.0"),
        (
            "base: debian:trixie-slim | python: 3.12 | packages: [ctranslate2==4.5.0]",
            "ctranslate2 4.5.0 asks for an executable stack",
            "ctranslate2==4.6.3",
        ),
        (
            "cuda: 12.1 | packages: [ctranslate2==4.6.3] | gpus: [H100] | driver: 535",
            "has only PTX for sm_90, which needs driver 570.26",
            "driver: 570",
        ),
    ],
)
def test_the_cause_and_a_way_out(refuse, text, cause, offer):
    message = refuse(text)
    assert cause in message.splitlines()[0]
    assert offer in offers(message)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "cuda: 12.7",
            "app.yaml:1: there is no CUDA 12.7 among NVIDIA's wheels\nThe nearest: 12.6 and 12.8.",
        ),
        ("cuda: 12.1 | cudnn: 9.1.7", "app.yaml:2: there is no cuDNN 9.1.7"),
        ("cuda: 12.1 | libraries: [cublass]", "no library named cublass\nDid you mean cublas?"),
        ("cuda: 12.1 | python: 3.7", "app.yaml:2: Python 3.7 is not supported"),
        ("cuda: 12.1 | tested_on: [a1000]", "app.yaml:2: 'a1000' is not a GPU that imgbuild knows"),
    ],
)
def test_what_does_not_exist_is_bad_input(refuse, text, expected):
    assert expected in refuse(text, BadInput)


@pytest.mark.parametrize("name", ["tensorrt", "tensorrt-cu12", "tensorrt-cu12-libs>=10"])
def test_a_stub_on_pypi_leads_to_nvidias_index_and_not_to_the_next_stub(refuse, name):
    assert "indexes: {tensorrt-cu12-libs: https://pypi.nvidia.com}" in refuse(
        f"cuda: 12.8 | packages: [{name}]"
    )


def test_a_cuda_suffix_alone_does_not_make_a_package_nvidias(tiny, refuse):
    tiny.release("acme-cu12", "1", "2024-01-01", tag="cp27-cp27m-win32")
    said = refuse("cuda: 12.1 | libraries: [] | packages: [acme-cu12]")
    assert "If it is NVIDIA's" in said
    assert "only a placeholder" not in said


def test_a_stack_that_compiles_kernels_needs_a_cuda_that_knows_the_gpu(refuse):
    assert "cannot compile kernels for sm_103" in refuse(
        "cuda: 12.8 | packages: [torch==2.8.0] | gpus: [B300]"
    )
