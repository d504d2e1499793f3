"""The checks that compile, and a spec's own probes.

Each package that compiles kernels when it runs must compile one here, with no GPU.
"""

from __future__ import annotations

import os
import re
import shlex
import shutil
import sys
import sysconfig
from glob import escape, glob

from imgbuild.check.companions import compilers_cuda, gpu_verdicts
from imgbuild.check.conventions import package_of_module
from imgbuild.check.diagnosis import apt, explain, failure_of, involved_in, wants_a_driver
from imgbuild.check.elf import UNSUPPORTED
from imgbuild.check.frameworks import Compiler
from imgbuild.check.gpus import gpu_number
from imgbuild.check.host_faults import AS_ITS_USER, HOSTS_LIBRARY, NOT_PERMITTED, THE_IMAGES, origin_of
from imgbuild.check.importing import REPAIR, strictest
from imgbuild.check.inventory import Inventory
from imgbuild.check.nvidia import NVCC_WHEEL, toolkit_wheel
from imgbuild.check.process import Done, ProcessRunner, ending, last_lines
from imgbuild.check.results import FAILED, PASSED, SKIPPED, WARNING, Check, Finding, Fix, conclude
from imgbuild.check.workers.api import KERNEL_PTX, KERNEL_SOURCE

_NO_HOST_COMPILER = r"cannot execute .cc1plus|(gcc|g\+\+|c\+\+)'?: (No such file|not found|command not found)"


def compile_check_id(compiler: Compiler) -> str:
    return f"compile.{compiler.name.replace('_', '-')}"


def _architecture_to_compile_for(inventory: Inventory) -> int:
    """Choose the spec's newest GPU, or else Hopper where the CUDA knows it."""
    wanted = inventory.stack.required_gpus if inventory.stack else []
    return max(map(gpu_number, wanted), default=90 if (inventory.cuda_major() or 12) >= 12 else 80)


def check_compiler(inventory: Inventory, runner: ProcessRunner, compiler: Compiler) -> Check:
    check_id, package = compile_check_id(compiler), inventory.compilers[compiler]
    if runner.scratch is None:
        return Check(check_id, SKIPPED, "no folder is writable, and a compiler needs one")
    gpu, runner = _architecture_to_compile_for(inventory), strictest(inventory, runner)
    answer = runner.worker("python:compile_for", compiler.name, gpu, env=runner.new_home())
    failure = failure_of(answer)
    if wants_a_driver(answer) or not (failure or answer.value["compiled"]):
        return Check(check_id, SKIPPED, f"the probe cannot drive the compiler of {package} without a GPU")
    if not failure:
        return conclude(check_id, [], f"{package.version} compiles {answer.value['compiled']} for sm_{gpu}")
    remedy = f"List {package.name} under `packages` in a spec, which then brings what its compiler needs."
    lacks_nvcc = inventory.stack and not inventory.stack.has_nvcc and compiler.runs_nvcc
    if inventory.is_locked(package):
        relock = f"The lock lacks its compiler. Run `imgbuild lock --upgrade-package {package.name}`."
        remedy = relock if lacks_nvcc else REPAIR
    answer = answer._replace(error=answer.error or last_lines(failure["error"]))
    finding = explain(inventory, f"{package} cannot compile for sm_{gpu}", answer, remedy)
    if not lacks_nvcc and re.search(_NO_HOST_COMPILER, f"{answer.error}\n{answer.output}"):
        finding = finding._replace(remedy="", fixes=(apt("g++"),))
    if inventory.stack and not inventory.is_locked(package) and not package.requested:
        # A child's `pip install torch` brings triton along, and breaks nothing that its parent promised.
        finding = finding._replace(status=WARNING)
    involved = () if lacks_nvcc else tuple(it.name for it in involved_in(inventory, failure))
    return conclude(check_id, [finding], "")._replace(involved=involved, cause=answer.error)


def check_torch_compile(inventory: Inventory, runner: ProcessRunner) -> Check:
    """Compile a graph for the CPU, as even a model on a GPU does for an optimiser's step counter."""
    check_id, torch = "compile.torch", inventory.packages["torch"]
    if runner.scratch is None:
        return Check(check_id, SKIPPED, "no folder is writable, and a compiler needs one")
    status = FAILED if inventory.is_locked(torch) else WARNING
    if not shutil.which(os.environ.get("CXX", "g++")):
        summary = "torch.compile will fail on any graph with a CPU tensor: there is no C++ compiler"
        return conclude(check_id, [Finding(summary, "", (apt("g++"),), status)], "")
    runner = strictest(inventory, runner)
    answer = runner.worker("python:compile_graph", env=runner.new_home())
    if failure := failure_of(answer):
        answer = answer._replace(error=answer.error or last_lines(failure["error"]))
        finding = explain(inventory, f"torch.compile fails in {torch}", answer, REPAIR)
        if module := failure.get("absent"):
            package = package_of_module(module)
            remedy = f"Install the package that has {module}. In the spec:\n  packages: [{package}]"
            finding = finding._replace(remedy=remedy, fixes=(Fix("package", package),))
        involved = tuple(it.name for it in involved_in(inventory, failure))
        return conclude(check_id, [finding._replace(status=status)], "")._replace(
            involved=involved, cause=answer.error
        )
    if refusal := answer.value["refusal"]:
        return Check(
            check_id, WARNING, f"{torch} has no torch.compile here: {refusal}", "Use an older `python`."
        )
    return Check(check_id, PASSED, f"{torch.version} compiles a graph for the CPU, with the right result")


def _failed(done: Done, summary: str, remedy: str) -> Finding:
    return Finding(summary, remedy, output=last_lines(done.output), origin=origin_of("", done.status))


def check_triton(inventory: Inventory, runner: ProcessRunner) -> Check:
    """Build a C extension as triton does.

    triton builds a C extension at its first launch, so `torch.compile` fails only in production.
    """
    compiler = shlex.split(os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang") or "")
    # Debian's default scheme names a folder under /usr/local that does not exist.
    headers = sysconfig.get_paths("posix_prefix")["include"]
    findings = []
    if not compiler:
        findings.append(
            Finding(
                "triton finds no C compiler on PATH, so torch.compile will fail",
                "Install gcc and libc6-dev, or set CC.",
                (apt("gcc"), apt("libc6-dev")),
            )
        )
    if not os.path.exists(f"{headers}/Python.h"):
        package = "libpython{}.{}-dev".format(*sys.version_info)
        summary = f"triton needs {headers}/Python.h, which is missing"
        findings.append(Finding(summary, f"Install {package}.", (apt(package),)))
    if not findings:
        output = (
            ["-shared", "-fPIC", "-o", f"{runner.scratch}/triton.so"] if runner.scratch else ["-fsyntax-only"]
        )
        done = runner.command([*compiler, f"-I{headers}", "-include", "Python.h", *output, "-xc", os.devnull])
        if done.status != 0:
            summary = f"{compiler[0]} cannot build a Python extension for triton: it {ending(done.status)}"
            remedy = "Install gcc and libc6-dev, and check CC."
            findings.append(_failed(done, summary, remedy)._replace(fixes=(apt("libc6-dev"),)))
    if inventory.stack and not inventory.is_locked(inventory.packages.get("triton")):
        # A child's `pip install torch` brings triton along, and breaks nothing that its parent promised.
        findings = [finding._replace(status=WARNING) for finding in findings]
    return conclude("load.triton", findings, f"{' '.join(compiler)} builds Python extensions")


def check_nvcc(inventory: Inventory, runner: ProcessRunner) -> Check:
    if runner.scratch is None:
        return Check("load.nvcc", SKIPPED, "no folder is writable, and nvcc needs one")
    source = f"{runner.scratch}/probe.cu"
    with open(source, "wb") as stream:
        stream.write(KERNEL_SOURCE + b"int main() { square_add<<<1, 1>>>(0, 0); }\n")
    done = runner.command(["nvcc", source, "-o", f"{runner.scratch}/probe"])
    if done.status == 0:
        return Check("load.nvcc", PASSED, "nvcc compiles and links a program")
    finding = _failed(
        done,
        f"nvcc cannot build a small program: it {ending(done.status)}",
        "Keep /usr/local/cuda/bin on PATH, with a g++ that this nvcc accepts.",
    )
    return conclude("load.nvcc", [finding._replace(status=FAILED if inventory.stack else WARNING)], "")


def check_ptxas(inventory: Inventory, runner: ProcessRunner) -> Check:
    """Check that XLA finds ptxas and libdevice.

    XLA compiles every GPU program at run time, with ptxas and libdevice from one of these places.
    """
    roots = [f"{folder}/nvidia/{name}" for folder in sys.path for name in ("cuda_nvcc", "cu13")]
    flags = os.environ.get("XLA_FLAGS", "").split()
    roots += [flag.partition("=")[2] for flag in flags if flag.startswith("--xla_gpu_cuda_data_dir=")]
    roots += [os.environ.get("CUDA_HOME", ""), "/usr/local/cuda", sys.prefix]

    def find(pattern: str) -> str | None:
        return next(
            (path for root in filter(None, roots) for path in glob(f"{escape(root)}/{pattern}")), None
        )

    ptxas = find("bin/ptxas") or shutil.which("ptxas")
    wheel = toolkit_wheel(NVCC_WHEEL, inventory.cuda_major() or 12)
    remedy = f"Install {wheel}, which has both ptxas and libdevice."
    findings, gpu = [], max(75, _architecture_to_compile_for(inventory))
    if ptxas is None:
        findings.append(Finding("XLA finds no ptxas", remedy))
    elif find("nvvm/libdevice/libdevice*.bc") is None:
        findings.append(Finding("XLA finds no nvvm/libdevice/libdevice.10.bc", remedy))
    else:
        for target in dict.fromkeys([gpu, *_claimed(inventory)]):
            source = ["--input-as-string", KERNEL_PTX.decode()]
            done = runner.command([ptxas, f"-arch=sm_{target}", "-o", os.devnull, *source])
            if done.status != 0:
                findings.append(_failed(done, f"{ptxas} {ending(done.status)} for sm_{target}", remedy))
                break
    return conclude("load.ptxas", findings, f"ptxas compiles a kernel for sm_{gpu}, and libdevice is present")


def _claimed(inventory: Inventory) -> list[int]:
    """List the GPUs for which a locked stack says that it can compile."""
    verdicts = gpu_verdicts(inventory) if inventory.stack and compilers_cuda(inventory) else {}
    return [gpu_number(name) for name, verdict in verdicts.items() if verdict != UNSUPPORTED]


def check_targets(inventory: Inventory, runner: ProcessRunner, nvrtc: str) -> Check:
    gpus = _claimed(inventory)
    answer = runner.worker("libraries:refused_targets", nvrtc, gpus)
    if answer.error:
        return Check("load.targets", SKIPPED, "NVRTC does not run; see load.nvrtc")
    remedy = "Keep the NVRTC of the lock's CUDA. An older one cannot compile for every GPU that is claimed."
    findings = [Finding(f"NVRTC cannot compile for sm_{gpu}", remedy) for gpu in answer.value]
    return conclude("load.targets", findings, f"NVRTC compiles for sm {' '.join(map(str, gpus))}")


def check_spec_probe(
    inventory: Inventory, runner: ProcessRunner, check_id: str, command: str, folder: str | None = None
) -> Check:
    tier, _, name = check_id.partition(".")
    key = "probes" if tier == "spec" else "service_probes"
    # Neither the command nor its successful output is reported: a receipt is published.
    done = runner.command(["/bin/sh", "-c", command], cwd=folder)
    if done.status == 0:
        return Check(check_id, PASSED, "the spec's own probe succeeds")
    check = Check(
        check_id,
        FAILED,
        f"the spec's probe {name} {ending(done.status)}",
        f"Fix the image, or {name} under `{key}` in the spec. It runs as the image's user, offline.",
        last_lines(done.output),
        origin=origin_of(last_lines(done.output).rpartition("\n")[2], done.status),
    )
    end = "\n".join(check.output.splitlines()[-3:])
    if re.search(HOSTS_LIBRARY[0], end):
        return check._replace(status=SKIPPED, remedy=HOSTS_LIBRARY[1])
    if not inventory.as_stranger or (done.status or 0) <= 0 or THE_IMAGES.search(check.output):
        return check
    # It has passed as the image's user. If it fails alike with no GPU, the GPU has no part in it.
    if NOT_PERMITTED.search(end.rpartition("\n")[2]) or _gist(done) == _gist(
        runner.command(["/bin/sh", "-c", command], {"CUDA_VISIBLE_DEVICES": ""}, folder)
    ):
        return check._replace(status=SKIPPED, remedy=AS_ITS_USER)
    return check


def _gist(done: Done) -> tuple[int | None, str]:
    """Return the status and the last line, without what changes from run to run: numbers and paths."""
    return done.status, re.sub(r"\S*[/\d]\S*", "", done.output.strip().rpartition("\n")[2])
