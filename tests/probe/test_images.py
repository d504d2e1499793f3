"""probe, audit and imgbuild-check in real containers."""

import json
import shutil
import subprocess

import pytest

from imgbuild.engine.failures import StepFailed
from imgbuild.engine.model import Build, Run
from imgbuild.errors import Refused
from imgbuild.oci.store import Store
from imgbuild.probe.gate import receipts_for, reusable_receipt
from imgbuild.probe.images import audit_image, probe_image
from support.cli import imgbuild
from support.debian import debian_packages
from support.engines import run_read_only
from support.environments import CUBLAS, CUDNN9, Environment, Result, compiler, conda_prefix, shared_object
from support.wheels import make_wheel

pytestmark = pytest.mark.engine

SITE = "/opt/venv/lib/python/site-packages"
CUDART = f"{SITE}/nvidia/cuda_runtime/lib/libcudart.so.12"
FOREIGN = (
    "RUN rm -r /opt/imgbuild /usr/local/cuda /etc/ld.so.conf.d/imgbuild.conf /opt/venv/pip.conf && ldconfig"
)
"""Leaves what `pip install` alone would have made."""
NO_PYTHON = "RUN rm -r /opt/venv /usr/bin/python3*"
TOOLKIT = f"RUN mkdir -p /usr/local/cuda/lib64 && cp {CUDART} /usr/local/cuda/lib64"
PIP_INSTALL = "RUN --mount=type=bind,target=/wheels pip install --no-index /wheels/*.whl"


@pytest.fixture
def context(tmp_path):
    (tmp_path / "context").mkdir()
    return tmp_path / "context"


@pytest.fixture
def child(podman, small_image, context):
    """Builds an image from Dockerfile lines, on the small image."""
    tags = []

    def build(*lines, parent=small_image.tag, engine=podman.engine):
        tag = f"localhost/probe-test:{context.parent.name.lower()}-{len(tags)}"
        (context / "Dockerfile").write_text("\n".join([f"FROM {parent}", *lines]))
        engine.build(Build(context, tag, "linux/amd64", network=False))
        tags.append((engine, tag))
        return tag

    yield build
    for engine, tag in reversed(tags):
        engine.remove(tag)


@pytest.fixture
def probed(podman):
    return lambda tag: Result(probe_image(podman.engine, tag).to_json())


@pytest.fixture
def audited(podman):
    return lambda tag: Result(audit_image(podman.engine, tag).to_json())


def test_probe_stores_a_receipt_that_is_bound_to_the_image(small_image, podman, tmp_path):
    done = small_image.project("probe", "small", "--json", "--junit", tmp_path / "report.xml")
    result = Result(json.loads(done.stdout))
    result.assert_healthy()
    assert result.having("passed") >= {"load.cudart", "load.replaced-path"}
    assert result["image_id"] == podman.engine.inspect(small_image.tag).id
    assert reusable_receipt(result["image_id"], podman.engine).to_json() == result
    assert 'name="load.cudart"' in (tmp_path / "report.xml").read_text()
    assert str(small_image.project.folder.parent) not in done.stdout


def test_require_gpu_fails_the_command_and_not_the_images_receipt(small_image, podman):
    if podman.engine.has_gpu():
        pytest.skip("this engine has a GPU")
    done = small_image.project("probe", "small", "--require-gpu", status=1)
    assert "gpu.required" in done.stdout
    assert "The GPU checks did not run" in done.stdout
    assert [receipt.status for receipt in receipts_for(small_image.result["image_id"])] == ["passed"]


def test_it_works_as_any_user_on_a_read_only_root_with_an_empty_environment(small_image, podman):
    command = ["env", "-i", "/usr/local/bin/imgbuild-check", "--json"]
    Result(
        json.loads(run_read_only(podman.engine, small_image.tag, command, "12345:12345").stdout)
    ).assert_healthy()


def test_facts_are_read_from_the_image(small_image, podman):
    facts = json.loads(podman.engine.run(small_image.tag, Run(["imgbuild-check", "--facts"])).stdout)
    assert (facts["cuda"], facts["cudnn"], facts["python"][:5]) == ("12.1.1", None, "3.11.")
    assert facts["packages"]["nvidia-cuda-runtime-cu12"] == "12.1.105"


def test_the_images_own_copy_of_the_program_is_not_believed(child, probed):
    lie = "RUN cp /bin/true /usr/local/bin/imgbuild-check && rm /etc/ld.so.conf.d/imgbuild.conf && ldconfig"
    probed(child(lie)).assert_fault("load.cudart", CUDART, remedy="/etc/ld.so.conf.d")


def test_a_python_that_exits_early_is_a_failure(child, probed):
    result = probed(child(f"RUN echo 'import os; os._exit(0)' > {SITE}/quit.pth"))
    result.assert_fault("probe.run", "gave no result", remedy="Python must start")


def test_a_missing_zlib_stops_debians_python_itself(child, probed):
    result = probed(child("RUN rm /usr/lib/*/libz.so*"))
    result.assert_fault("files.needs", "/opt/venv/bin/python", "libz.so.1", remedy="zlib1g")


def test_probe_sends_an_image_without_its_python_to_audit(child, probed):
    with pytest.raises(Refused, match="imgbuild audit"):
        probed(child(NO_PYTHON))


def test_a_missing_libgomp(child, probed, context, tmp_path):
    user = shared_object(tmp_path / "core.so", "", shared_object(tmp_path / "libgomp.so.1"))
    loads = "import ctypes\nctypes.CDLL(f'{__path__[0]}/core.so')\n"
    make_wheel(context, "app", files={"app/__init__.py": loads, "app/core.so": user.read_bytes()})
    shutil.copy(tmp_path / "libgomp.so.1", context)
    healthy = child(PIP_INSTALL, "COPY libgomp.so.1 /usr/local/lib/", "RUN ldconfig")
    probed(healthy).assert_healthy()
    result = probed(child("RUN rm -f /usr/local/lib/libgomp.so.1 /usr/lib/*/libgomp.so*", parent=healthy))
    result.assert_fault("import.app", "libgomp.so.1", remedy="libgomp1")
    result.assert_fault("files.needs", "app/core.so", "libgomp.so.1", remedy="libgomp1", status="warning")


def test_a_child_build_fails_only_if_it_broke_the_stack(child, context):
    make_wheel(context, "harmless")
    child(PIP_INSTALL, "ENV LD_LIBRARY_PATH=/srv/lib", "USER 4321", "RUN imgbuild-check")
    with pytest.raises(StepFailed, match=r"imgbuild-check"):
        child("RUN pip uninstall -y nvidia-cuda-runtime-cu12", "RUN imgbuild-check")


def test_a_specs_probes_are_inherited_and_run_as_its_user(project):
    project.spec("parent", "user: app\nprobes: {who: 'test $(whoami) = app'}")
    project.spec("fork", "extends: parent\nprobes: {tool: 'echo no such tool; exit 3'}")
    result = Result(json.loads(project("build", "fork", "--json", status=1).stdout))
    assert result["spec.who"]["status"] == "passed"
    result.assert_fault("spec.tool", "status 3", remedy="probes")
    assert result["spec.tool"]["output"] == "no such tool"


def test_audit_prints_lines_that_fix_the_image(child, audited, podman, context):
    shared_object(context / "libcuda.so.1")
    wrong = f"ENV LD_LIBRARY_PATH={CUDART}:/usr/local/nvidia/lib64"
    broken = child(FOREIGN, "COPY libcuda.so.1 /usr/local/lib/", "RUN ldconfig", wrong, "USER 1234")
    before = podman.engine.inspect(broken)
    result = audited(broken)
    result.assert_fault("files.driver", "/usr/local/lib/libcuda.so.1", remedy="Delete it")
    result.assert_fault("files.search-path", CUDART, remedy="instead")
    assert result["gpu"] != "passed"
    assert podman.engine.inspect(broken) == before
    assert receipts_for(before.id) == []

    printed = imgbuild("audit", broken, env=podman.env, status=1).stdout
    lines = printed.partition("Add these lines to its Dockerfile:")[2].strip().splitlines()
    assert lines == result["dockerfile"]
    fixed = child(*lines, parent=broken)
    audited(fixed).assert_healthy()
    assert podman.engine.inspect(fixed).config["User"] == "1234"


def test_audit_counts_the_bytes_of_second_copies_but_not_of_links(child, audited, small):
    link = f"RUN ln -s {CUDART} /usr/local/lib/libcudart.so.12 && ldconfig"
    result = audited(child(FOREIGN, TOOLKIT, link))
    assert result["wasted_bytes"] == (small.folder("cuda_runtime") / "libcudart.so.12").stat().st_size
    result.assert_fault(
        "files.copies", "/usr/local/cuda/lib64/libcudart.so.12", remedy="without CUDA", status="warning"
    )


@pytest.mark.parametrize("running", ["podman", pytest.param("docker_classic", marks=pytest.mark.extended)])
def test_audit_brings_a_python_to_an_image_with_none(request, running, child, small_image, small, context):
    engine = request.getfixturevalue(running).engine
    if not engine.inspect(small_image.tag):
        engine.load(Store(), Store().get(small_image.tag), small_image.tag)
    command = [compiler(), "-xc", "-", "-xnone", "-Wl,--no-as-needed", "-o", context / "server"]
    subprocess.run(
        [*command, small.folder("cuda_runtime") / "libcudart.so.12"], input=b"int main() {}", check=True
    )
    broken = child(FOREIGN, TOOLKIT, NO_PYTHON, "COPY server /app/", "USER 1234", engine=engine)
    result = Result(audit_image(engine, broken).to_json())
    result.assert_fault(
        "files.needs", "/app/server", "/usr/local/cuda/lib64/libcudart.so.12", remedy="ld.so.conf.d"
    )
    assert result["facts"]["python"] is None

    fixed = Result(audit_image(engine, child(*result["dockerfile"], parent=broken, engine=engine)).to_json())
    fixed.assert_healthy()
    assert fixed["load.cudart"]["summary"] == "12.1 from /usr/local/cuda/lib64"


@pytest.mark.parametrize("libc", ["none", "musl"])
def test_audit_says_that_an_image_needs_glibc(child, audited, context, libc):
    (context / "root/lib").mkdir(parents=True)
    (context / "root/data").touch()
    if libc == "musl":
        (loader,) = debian_packages(["musl"]).glob("**/libc.so")
        shutil.copy(loader, context / "root/lib/ld-musl-x86_64.so.1")
    with pytest.raises(Refused, match=r"(?s)lacks a glibc.*Use a base such as Debian"):
        audited(child("COPY root /", parent="scratch"))


def test_audit_finds_a_venv_that_only_the_entrypoint_activates(child, audited, context):
    cpu = {"ctranslate2/__init__.py": "raise ImportError('planted')", "ctranslate2/_ext.so": "not a binary"}
    make_wheel(context, "ctranslate2", files=cpu)
    venv = "RUN python -m venv --without-pip /app/.venv"
    install = PIP_INSTALL.replace("pip install", "pip --python /app/.venv/bin/python install")
    audited(child(FOREIGN, venv, install)).assert_fault("load.ctranslate2", "planted", remedy="reinstall")


@pytest.mark.extended
def test_audit_of_a_conda_layout_with_python_3_8(child, audited, context):
    unused = shutil.ignore_patterns("share", "include", "*.a", "__pycache__", "test")
    shutil.copytree(conda_prefix("3.8"), context / "conda", symlinks=True, ignore=unused)
    result = audited(child(FOREIGN, NO_PYTHON, "COPY conda /opt/conda", "ENV PATH=/opt/conda/bin:$PATH"))
    result.assert_healthy()
    assert result["facts"]["python"].startswith("3.8.")
    assert result["load.cudart"]["summary"].startswith("12.1 from cuda-cudart")


def test_audit_of_an_image_that_the_engine_lacks(podman):
    assert "pull localhost/absent" in imgbuild("audit", "localhost/absent", env=podman.env, status=2).stderr


@pytest.mark.extended
def test_audit_fixes_ctranslate2_with_cudnn_installed_by_pip_alone(child, audited, context):
    wheels = [CUBLAS, CUDNN9, "ctranslate2==4.5.0", "numpy<2", "pyyaml", "setuptools"]
    Environment.create(context.parent / "env", *wheels, python="3.11").site.rename(context / "site")
    broken = child(FOREIGN, f"COPY site {SITE}")
    result = audited(broken)
    result.assert_fault("load.ctranslate2", "libcudnn_graph.so.9", remedy=f"{SITE}/nvidia/cudnn/lib")
    audited(child(*result["dockerfile"], parent=broken)).assert_healthy()

    by_variable = f"ENV LD_LIBRARY_PATH={SITE}/nvidia/cudnn/lib:{SITE}/nvidia/cublas/lib"
    result = audited(child(by_variable, parent=broken))
    result.assert_fault("load.replaced-path", "load.ctranslate2", remedy="ld.so.conf.d", status="warning")


@pytest.mark.parametrize("name", ["podman", pytest.param("docker_containerd", marks=pytest.mark.extended)])
def test_a_failed_hand_over_is_not_run_and_ends_nothing(small_image, request, name):
    running = request.getfixturevalue(name)
    if running.engine.has_gpu():
        pytest.skip("this engine has a GPU")
    project, env = small_image.project, running.env | {"IMGBUILD_GPUS": "0"}
    done = project("probe", "small", "--json", "--timeout=600", env=env)
    result = Result(json.loads(done.stdout))
    result.assert_fault("gpu.driver", "cannot give a container a GPU", remedy="nvidia-ctk", status="skipped")
    assert (result["status"], result["gpu"], "Going on without a GPU" in done.stderr) == (
        "passed",
        "not-run",
        True,
    )
    assert project("run", "small", "--", "printenv", "NVIDIA_VISIBLE_DEVICES", env=env).stdout == "void\n"
