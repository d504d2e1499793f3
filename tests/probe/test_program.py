"""The program as a whole: its archive, its output, `doctor`, and its documentation."""

import ast
import io
import json
import os
import re
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path
from xml.etree import ElementTree

import pytest

import imgbuild as package
from imgbuild.check.compilers import compile_check_id
from imgbuild.check.diagnosis import dockerfile_lines, register, unlist
from imgbuild.check.frameworks import COMPILERS, FRAMEWORKS
from imgbuild.check.gpu import _LIBRARY_WORK
from imgbuild.check.nvidia import LIBRARIES
from imgbuild.context import Context
from imgbuild.image.program import program
from imgbuild.probe import host
from support.cli import ROOT, imgbuild
from support.environments import CUDART, NVCC, NVRTC, Environment, Result
from support.wheels import make_wheel


def test_the_archive_is_stored_with_fixed_times_and_imports_only_the_standard_library():
    assert program().startswith(b"#!/opt/venv/bin/python\n")
    with zipfile.ZipFile(io.BytesIO(program())) as archive:
        assert {(m.compress_type, m.date_time[0]) for m in archive.infolist()} == {(zipfile.ZIP_STORED, 1980)}
        sources = [name for name in archive.namelist() if name.endswith(".py")]
        nodes = [node for name in sources for node in ast.walk(ast.parse(archive.read(name)))]
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    assert {module.partition(".")[0] for module in modules} - sys.stdlib_module_names == {"imgbuild"}
    assert {module.split(".")[1] for module in modules if module.startswith("imgbuild.")} == {"check"}


@pytest.mark.network
@pytest.mark.heavy
def test_every_module_works_on_python_3_8(tmp_path):
    env = Environment.create(tmp_path / "old", CUDART, NVRTC, python="3.8")
    env.check().assert_healthy()
    with zipfile.ZipFile(env.prefix / "imgbuild-check") as archive:
        modules = [
            it[:-3].replace("/", ".") for it in archive.namelist() if "__" not in it and it.endswith(".py")
        ]
    done = env.execute("-c", f"import {', '.join(modules)}", PYTHONPATH=env.prefix / "imgbuild-check")
    assert done.returncode == 0, done.stderr


def test_every_check_has_an_entry_in_the_troubleshooting_guide():
    source = "".join(path.read_text() for path in Path(package.__file__).parent.glob("[cp][hr]*/**/*.py"))
    ids = set(re.findall(r'"((?:files|load|gpu|host|probe|service)\.(?!tar"|cu"|json")[a-z-]+)"', source))
    ids |= {f"load.{row.name}" for row in (*LIBRARIES, *FRAMEWORKS)}
    ids |= {f"gpu.{name}" for name in (*_LIBRARY_WORK, *(row.name for row in FRAMEWORKS))}
    ids |= {f"gpu.{row.name}-{name}" for row in FRAMEWORKS for name, _ in row.trials}
    ids |= {f"gpu.{row.name}" for row in COMPILERS if row.launches_from}
    ids |= {"spec.NAME", "import.NAME", "accept.unused", "compile.torch", *map(compile_check_id, COMPILERS)}
    ids |= {"model.NAME", "service.NAME"}
    headings = re.findall(r"^### .*", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    assert set(re.findall(r"`([^`]+)`", " ".join(headings))) == ids


def test_doctor_prints_a_table_and_writes_junit(cudnn9, tmp_path):
    report = tmp_path / "reports" / "junit.xml"
    env = {"LD_LIBRARY_PATH": "", "CUDA_VISIBLE_DEVICES": ""}
    table = imgbuild("doctor", "--python", cudnn9.python, "--junit", report, env=env, status=1).stdout
    assert re.search(r"^FAILED +load\.ctranslate2 .*libcudnn_graph", table, re.MULTILINE)
    assert "Remedy: List" in table
    assert table.splitlines()[-1].startswith("The GPU checks did not run")
    suite = ElementTree.parse(report).find("testsuite")
    assert [case.get("name") for case in suite if case.find("failure") is not None] == ["load.ctranslate2"]
    assert (suite.get("failures"), suite.get("tests")) == ("1", str(len(suite)))


def test_doctor_checks_the_active_environment_and_the_host(small):
    done = imgbuild("doctor", "--json", env={"VIRTUAL_ENV": str(small.prefix), "LD_LIBRARY_PATH": ""})
    result = Result(json.loads(done.stdout))
    assert result["load.nvrtc"]["status"] == "passed"
    assert {"host.driver", "host.toolkit"} <= {check["id"] for check in result["checks"]}
    assert "image_id" not in result


def test_doctor_refuses_what_is_no_python(tmp_path):
    assert "is not a Python" in imgbuild("doctor", "--python", tmp_path, status=2).stderr
    assert "probe.run" in imgbuild("doctor", "--python", "/bin/true", status=1).stdout


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """The statuses of the host's checks, on a host whose nvidia-smi is that script."""

    def check(script=None, *, card=True, cdi=False):
        files = {"pci/0/vendor": "0x10de\n", "pci/0/class": "0x030200\n"} if card else {}
        files |= {"etc/cdi/nvidia.yaml": "kind: nvidia.com/gpu"} if cdi else {}
        files |= {"bin/nvidia-smi": f"#!/bin/sh\n{script}"} if script else {}
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
            (tmp_path / name).chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path / "bin"))
        monkeypatch.setattr(host, "PCI_DEVICES", tmp_path / "pci")
        monkeypatch.setattr("imgbuild.engine.gpus._ROOT", tmp_path)
        return [f"{check.status} {check.summary} {check.remedy}" for check in host.host_checks(Context())]

    return check


@pytest.mark.parametrize(
    ("setup", "driver", "toolkit"),
    [
        ({"card": False}, "skipped", "skipped"),
        ({}, "failed .* no working driver", "warning .* not installed"),
        ({"script": "echo Driver/library version mismatch; exit 18"}, "failed .* Reboot", "warning"),
        ({"script": "echo NVIDIA A10G, 8.6, 535.104.05", "cdi": True}, r"passed .*A10G \(sm_86\)", "passed"),
    ],
)
def test_the_hosts_driver_and_toolkit(machine, setup, driver, toolkit):
    found = machine(**setup)
    assert re.match(driver, found[0])
    assert re.match(toolkit, found[1])


def test_a_spec_probe_that_hangs_floods_or_leaves_a_daemon_does_not_stop_the_others(small, copy, tmp_path):
    env = copy(small)
    probes = {
        "hang": "echo waiting; sleep 60",
        "flood": "yes",
        "daemon": f"sleep 60 & echo $! > {tmp_path}/pid",
    }
    result = env.check("spec", options=[*env.lock(probes=probes), "--timeout=1"])
    result.assert_fault("spec.hang", "did not finish in time", remedy="probes")
    assert result["spec.hang"]["output"] == "waiting"
    assert len(result["spec.flood"]["output"]) < 1000
    assert result["spec.daemon"]["status"] == "passed"
    assert not is_running(tmp_path / "pid")


def is_running(pid_file):
    stat = Path("/proc", pid_file.read_text().strip(), "stat")
    return stat.exists() and stat.read_text().split()[2] != "Z"


def test_an_interrupt_leaves_no_process_behind(small, copy, tmp_path):
    env, pid = copy(small), tmp_path / "pid"
    locked = env.lock(probes={"slow": f"echo $$ > {pid}.new; mv {pid}.new {pid}; exec sleep 60"})
    with subprocess.Popen([env.python, env.prefix / "imgbuild-check", *locked, "--only=spec"]) as process:
        while not pid.exists():
            time.sleep(0.02)
        process.send_signal(signal.SIGTERM)
    assert process.returncode == 130
    assert not is_running(pid)


def test_output_loses_passwords_and_control_characters(small, copy, tmp_path):
    env = copy(small)
    probes = {"ok": "echo hunter2", "bad": r"printf '\033[31mhttps://me:hunter2@host/ \001\377 <&>'; false"}
    options = [*env.lock(probes=probes), "--junit", tmp_path / "junit.xml"]
    result = env.check("spec", options=options, LC_ALL="C")
    assert "hunter2" not in json.dumps(result)
    assert "https://***@host/" in ElementTree.parse(tmp_path / "junit.xml").find(".//failure").text


def test_a_path_from_the_image_cannot_add_an_instruction(monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", '/bad:/a"$b')
    wanted = [register("/x\nRUN evil"), register("/it's; here"), unlist("/bad")]
    variable, run = dockerfile_lines(wanted)
    assert variable == r'ENV LD_LIBRARY_PATH="/a\"\$b"'
    assert subprocess.check_output(run[4:].partition(">>")[0], shell=True, text=True) == "/it's; here\n"


def test_a_check_that_does_not_exist_is_bad_usage(small):
    assert small.run("--only=load.typo").returncode == 2


def test_xla_needs_ptxas_and_libdevice(empty, tmp_path):
    empty.install(CUDART, NVCC, make_wheel(tmp_path, "tensorflow"))
    empty.check("load.ptxas").assert_healthy()
    (empty.site / "nvidia/cuda_nvcc/nvvm/libdevice/libdevice.10.bc").unlink()
    if not os.path.exists("/usr/local/cuda/nvvm"):
        empty.check("load.ptxas").assert_fault("load.ptxas", "libdevice", remedy="nvidia-cuda-nvcc-cu12")
    empty.write("nvidia/cuda_nvcc/nvvm/libdevice/libdevice.10.bc", "")
    empty.write("nvidia/cuda_nvcc/bin/ptxas", "not a program")
    empty.check("load.ptxas").assert_fault("load.ptxas", "bin/ptxas", remedy="nvidia-cuda-nvcc-cu12")


def test_a_devel_stack_needs_an_nvcc_that_compiles(small, copy):
    env = copy(small)
    result = env.check("load.nvcc", options=env.lock(flavor="devel"), PATH="/nowhere")
    result.assert_fault("load.nvcc", "nvcc cannot build", remedy="PATH")
