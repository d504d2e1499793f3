import json
import subprocess
import tarfile
from pathlib import Path

import pytest

from imgbuild.engine.embedded import single_id_profile
from imgbuild.image.render import render_context
from imgbuild.spec.loading import load_spec
from support.cli import ROOT
from support.images import Project
from support.locks import make_lock


@pytest.fixture
def dockerfile(tmp_path):
    """Of a child with `user: worker`, whose parent has that step."""

    def dockerfile(step):
        Project(tmp_path).spec("parent", f"run:\n  - {step}")
        child = Project(tmp_path).spec("child", "extends: parent.yaml\nuser: worker")
        return render_context(load_spec(str(child)), make_lock())["Dockerfile"].decode()

    return dockerfile


@pytest.mark.parametrize(
    "step",
    [
        "useradd --create-home app",
        "useradd worker2",
        "useradd -G worker app",
        "adduser --home /home/worker app",
        "useradd app && echo worker",
        "groupadd worker",
    ],
)
def test_a_step_that_adds_another_account_does_not_stand_for_the_user(dockerfile, step):
    text = dockerfile(step)
    assert text.index("add_user.py worker") < text.index(step)


@pytest.mark.parametrize("step", ["useradd -m worker", "true && adduser --system 'worker'"])
def test_a_step_that_adds_the_user_is_left_to_do_so(dockerfile, step):
    assert "add_user.py" not in dockerfile(step)


def test_an_id_that_a_step_gives_out_is_not_taken_first(dockerfile):
    assert "add_user.py --taken=1000 worker" in dockerfile("useradd -u 1000 app")


def test_a_name_in_a_variable_may_be_the_user_so_the_step_goes_first(dockerfile):
    text = dockerfile("useradd $NAME")
    assert text.index("useradd $NAME") < text.index("add_user.py worker")


@pytest.mark.engine
def test_the_users_folders_are_theirs_where_chown_does_nothing(podman, small_image, tmp_path):
    (program,) = podman.engine.cli()
    profile = json.loads((Path(program).parents[1] / "seccomp.json").read_text())
    (tmp_path / "seccomp.json").write_text(json.dumps(single_id_profile(profile)))
    (tmp_path / "plan").write_text(
        json.dumps({"user": "app", "workdir": "/srv/app", "targets": ["/srv/app"]})
    )
    options = [
        f"--security-opt=seccomp={tmp_path}/seccomp.json",
        "--network=none",
        f"--volume={tmp_path}:/work",
    ]
    options += [f"--volume={ROOT}/templates/tools/image:/tools:ro", small_image.tag]
    prepare = ["python", "-B", "/tools/prepare.py", "/work/plan", "/work/layer"]
    places = json.loads(subprocess.check_output([program, "run", "--rm", *options, *prepare]))["places"]
    with tarfile.open(tmp_path / "layer") as layer:
        owned = {it.name: (it.uid, it.gid) for it in layer if it.uid}
    assert owned == {"home/app": (1000, 1000), "srv/app": (1000, 1000), "opt/user-packages": (1000, 1000)}
    assert places["/srv/app"][1:] == [1000, 1000]
