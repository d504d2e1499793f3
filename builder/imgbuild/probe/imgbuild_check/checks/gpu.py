"""The gpu tier. Its checks run one at a time, on every visible GPU."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

from imgbuild.nvidia.releases import FAMILIES

from ..diagnosis import explain, shadowing
from ..inventory import Inventory
from ..process import Answer, ProcessRunner
from ..results import FAILED, PASSED, SKIPPED, Check, Finding, conclude
from ..workers.api import RUNTIME_MESSAGES, UPGRADE_DRIVER
from .loading import name_to_open, uses_gpu

_WORK = {
    "kernel": ("nvrtc", "a kernel"),
    "cublas": ("cublas", "a GEMM"),
    "cudnn": ("cudnn", "a convolution"),
}


class GpuResult(NamedTuple):
    checks: list[Check]
    gpus: Sequence[dict[str, str]] = ()
    driver: str | None = None


def gpu_tier(inventory: Inventory, runner: ProcessRunner) -> GpuResult:
    answer = runner.worker("workers.gpu.survey")
    if answer.error:
        finding = _explain(inventory, "the driver", answer)
        return GpuResult([conclude("gpu.driver", [finding], "")])
    if "absent" in answer.value:
        return GpuResult([Check("gpu.driver", SKIPPED, answer.value["absent"])])
    driver = _judge_driver(inventory, answer.value)
    # An imitation of the driver names no GPU in any receipt.
    gpus = answer.value["gpus"] if answer.value["has_hardware"] else []
    checks = work_checks(inventory, runner, gpus) if driver.status == PASSED else []
    return GpuResult([driver, *checks], gpus, answer.value["version"])


def _judge_driver(inventory: Inventory, survey: dict[str, Any]) -> Check:
    supported = f"CUDA {survey['cuda'] // 1000}.{survey['cuda'] % 1000 // 10}"
    driver = f"driver {survey['version'] or 'of unknown version'} ({supported})"
    major = inventory.cuda_major()
    if major and survey["cuda"] // 1000 < major:
        floor = f", which needs {FAMILIES[major].driver} or newer" if major in FAMILIES else ""
        return Check("gpu.driver", FAILED, f"{driver} is too old for CUDA {major}{floor}", UPGRADE_DRIVER)
    if not survey["has_hardware"]:
        return Check(
            "gpu.driver",
            FAILED,
            f"{survey['path']} lists a GPU, but opened no NVIDIA device of this kernel",
            "Remove that library. Only NVIDIA's own driver, on a local GPU, can pass the GPU checks.",
        )
    return Check("gpu.driver", PASSED, f"{driver} with {len(survey['gpus'])} GPU(s)")


def work_checks(inventory: Inventory, runner: ProcessRunner, gpus: Sequence[dict[str, str]]) -> list[Check]:
    def on_each_gpu(name: str, what: str, function: str, *arguments: object) -> Check:
        findings: list[Finding] = []
        for ordinal, gpu in enumerate(gpus):
            who = f"{name} on GPU {ordinal} ({gpu['name']}, {gpu['architecture']})"
            answer = runner.worker(function, *arguments, ordinal)
            if inventory.stack:
                findings += shadowing(inventory, who, answer.mapped)
            if answer.error:
                findings.append(_explain(inventory, who, answer))
        return conclude(f"gpu.{name}", findings, f"{what} gives the CPU's numbers on {len(gpus)} GPU(s)")

    checks = []
    for name, (component, what) in _WORK.items():
        library = next((name_to_open(inventory, lib) for lib in inventory.main_libraries(component)), None)
        if library or name == "kernel":
            checks.append(on_each_gpu(name, what, "workers.gpu.run", name, library))
    for framework in inventory.frameworks:
        if uses_gpu(inventory, framework):
            checks.append(
                on_each_gpu(framework.name, "its convolution", "workers.frameworks.compute", framework.name)
            )
    return checks


def _explain(inventory: Inventory, who: str, answer: Answer) -> Finding:
    text = f"{answer.error}\n{answer.output}"
    known = (remedy for message, remedy in RUNTIME_MESSAGES.items() if message in text)
    fallback = "Check that `nvidia-smi` works on the host, and that files.architectures lists this GPU."
    return explain(inventory, who, answer, next(known, fallback))
