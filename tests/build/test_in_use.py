"""An image works for any user and on a read-only root, and `run` starts it in the ways that people do."""

import json
import re
import subprocess

import pytest

from imgbuild.engine.model import Run
from imgbuild.probe.gate import receipts_for
from support.cli import ROOT
from support.engines import run_read_only
from support.images import Project
from support.wheels import make_wheel

pytestmark = pytest.mark.engine

CACHING = """
import getpass, os
folder = os.path.expanduser(f"~/.cache/{getpass.getuser()}")
os.makedirs(folder, exist_ok=True)
open(f"{folder}/kernel", "w").close()
"""
BAKED = "mkdir -p /home/app/.cache/app; echo weights > /home/app/.cache/app/model; chown -R app /home/app"


@pytest.fixture(scope="module")
def app(podman, small_image, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("app"), podman)
    make_wheel(project.folder / "images", "caching", files={"caching.py": CACHING})
    project.spec("in-use", f"packages: [caching-1.0-py3-none-any.whl]\nuser: app\nrun: ['{BAKED}']")
    project.result = json.loads(project("build", "in-use", "--json").stdout)
    return project


def test_a_real_home_stays_and_any_other_user_gets_one_with_the_same_files(app, podman):
    code = "import caching, os; print(caching.folder, sorted(os.listdir(caching.folder)))"
    engine, image = podman.engine, app.result["image"]
    assert (
        engine.run(image, Run(["python", "-c", code])).stdout == "/home/app/.cache/app ['kernel', 'model']\n"
    )
    read_only = run_read_only(engine, image, ["python", "-c", code], "app")
    assert read_only.stdout == "/tmp/home-1000/.cache/app ['kernel', 'model']\n"
    unknown = [*engine.cli(), "run", "--rm", "--network=none", "--read-only", "--passwd=false", "--user=4242"]
    said = subprocess.check_output([*unknown, image, "python", "-c", code], text=True)
    assert said == "/tmp/home-4242/.cache/user4242 ['kernel']\n"


@pytest.mark.extended
def test_a_program_that_insists_on_an_account_is_lent_one(project):
    project.spec("with-ssh", "apt: [openssh-client]")
    project.build("with-ssh")
    stranger = [
        "run",
        "with-ssh",
        "--read-only",
        "--",
        "setpriv",
        "--reuid=4242",
        "--clear-groups",
        "--regid=0",
    ]
    assert "No user exists" in project(*stranger, "ssh", "-G", "host", status=255).stderr
    assert "user user4242" in project(*stranger, "python", "-c", "import os; os.system('ssh -G host')").stdout


def test_a_home_that_somebody_else_has_prepared_is_not_used(app):
    script = "mkdir -m 777 /tmp/home-4242 /tmp/home-4242/.ssh"
    script += "; python -c 'import caching; print(caching.folder)'"
    said = app("run", "in-use", "--network=none", "--user=4242", "--", "sh", "-ec", script).stdout
    assert said.startswith("/tmp/home-") and "home-4242/" not in said


@pytest.mark.parametrize("user", ["", "user: app"])
def test_an_import_that_works_only_for_the_images_own_user_fails(project, user):
    make_wheel(project.folder / "images", "selfish", files={"selfish.py": "open('/srv/own/log', 'w')"})
    project.spec("selfish", f"packages: [selfish-1.0-py3-none-any.whl]\nworkdir: /srv/own\n{user}")
    said = project("build", "selfish", status=1).stdout
    assert re.search(r"FAILED +import.selfish .*PermissionError", said) and "ID with no account" in said


@pytest.mark.parametrize("options", [[], ["--user=4242", "--read-only"]])
def test_pip_installs_beside_the_venv_and_leaves_the_gpu_stack(app, tmp_path, options):
    make_wheel(tmp_path, "caching", "2.0")
    make_wheel(tmp_path, "nvidia-cuda-runtime-cu12", "12.9")
    tmp_path.chmod(0o755)
    script = """
        pip install --no-index -f /w --user caching==2.0 > /dev/null
        python -c 'import caching; print(caching.VERSION)'
        python -m pip install --no-index -f /w nvidia-cuda-runtime-cu12==12.9 2>&1 | grep -c Impossible
    """
    said = app("run", "in-use", "--network=none", "-v", f"{tmp_path}:/w", *options, "--", "sh", "-ec", script)
    assert said.stdout == "2.0\n1\n"


def test_run_takes_the_flags_of_a_cluster_job(app):
    options = ["--device=/dev/null:/dev/adapter", "--ulimit=nofile=321:432", "--ipc=host", "--read-only"]
    script = "test -c /dev/adapter; ulimit -n; touch /home/app/x 2> /dev/null || echo read-only"
    script += "; cp /bin/true /tmp; /tmp/true; readlink /proc/self/ns/ipc"
    said = app("run", "in-use", "--network=none", *options, "--entrypoint=sh", "--", "-ec", script).stdout
    assert said == "321\nread-only\n" + subprocess.check_output(["readlink", "/proc/self/ns/ipc"], text=True)
    assert "memlock=-1" in app("run", "in-use", "--ulimit=lots", status=2).stderr


def test_a_detached_container_outlives_the_command_and_keeps_its_name(app, podman):
    cli, start = podman.engine.cli(), ["run", "in-use", "--network=none", "--name=served"]
    try:
        container = app(*start, "--detach", "--", "sleep", "600").stdout.strip()
        assert "already called served" in app(*start, "--", "true", status=2).stderr
        state = subprocess.check_output([*cli, "inspect", "--format={{.Id}} {{.State.Running}}", "served"])
        assert state.decode().split() == [container, "true"]
    finally:
        subprocess.run([*cli, "rm", "--force", "--time=0", "served"], capture_output=True)


def test_probe_only_runs_those_checks_and_stores_no_receipt(app):
    before = receipts_for(app.result["image_id"])
    result = json.loads(app("probe", "in-use", "--only", "import.caching", "--json").stdout)
    assert [(it["id"], it["status"]) for it in result["checks"]] == [("import.caching", "passed")]
    assert receipts_for(app.result["image_id"]) == before
    assert (
        "no check here is called load.absent" in app("probe", "in-use", "--only=load.absent", status=2).stderr
    )


@pytest.mark.extended
@pytest.mark.timeout(1800)
def test_torch_compiles_for_any_user_and_the_recipes_for_several_nodes_run(project, tmp_path):
    page = (ROOT / "docs/your-image.md").read_text().partition("## Several nodes")[2]
    spec, script, torchrun, mpirun = re.findall(r"(?s)```\w+\n(.*?)```", page)[:4]
    project.spec("train", spec)
    (project.folder / "images/train.py").write_text(script)
    checks = {
        it["id"]: it["status"] for it in json.loads(project("build", "train", "--json").stdout)["checks"]
    }
    try:
        assert (checks["compile.torch"], checks["load.verbs"], set(checks.values()) - {"skipped"}) == (
            "passed",
            "passed",
            {"passed"},
        )
        # This host has no adapter to hand over, and may not raise the limit.
        words = re.sub(r"--device \S+|--ulimit \S+|\\\n", "", torchrun).replace("HEAD", "127.0.0.1")
        env = {**project.environment(), "PATH": f"{ROOT}:{project.environment()['PATH']}"}
        nodes = [
            subprocess.Popen(
                ["env", *map("=".join, env.items()), f"RANK={rank}", "sh", "-ec", words],
                cwd=project.folder,
                stdout=subprocess.PIPE,
                text=True,
            )
            for rank in (0, 1)
        ]
        assert [node.communicate(timeout=300)[0].strip().splitlines()[-1] for node in nodes] == ["2.0"] * 2
        assert project.shell("train", mpirun).split()[-2:] == ["2", "2"]

        (tmp_path / "class/infiniband_verbs/uverbs0").mkdir(parents=True)
        check = ["-v", f"{tmp_path}/class:/sys/class", "--", "imgbuild-check", "--only=load.verbs"]
        assert "--device /dev/infiniband" in project("run", "train", *check).stdout
        remove = "rm /usr/lib/*/libibverbs.so.1*; imgbuild-check --only=load.verbs"
        assert "use TCP" in project("run", "train", "--user=0", "--", "sh", "-c", remove, status=1).stdout

        # Open MPI would bring the verbs libraries.
        project.spec("train", "extends: cu121-cudnn8-torch2.3\nomit: [compilers, verbs]")
        said = project("build", "train").stdout
        assert "torch.compile will fail" in said and "use TCP" in said and "FAILED" not in said
    finally:
        project("prune", "--image", "train")
