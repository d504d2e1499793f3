import subprocess
import sys

import pytest

from imgbuild.engine.jobs import remove_abandoned_tags, temporary_tag
from imgbuild.errors import SurroundingsError
from imgbuild.host.cache import Folder
from support.cli import imgbuild

KILLED = """
import os, signal, sys
from imgbuild.engine.discovery import find_engine
from imgbuild.engine.jobs import temporary_tag
engine = find_engine()
with temporary_tag(engine) as tag:
    engine.tag(sys.argv[1], tag)
    print(tag, flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.engine
@pytest.mark.parametrize("running", ["podman"], indirect=True)
def test_prune_removes_a_killed_builds_tag_and_spares_a_running_ones(engine, shell):
    abandoned = subprocess.run([sys.executable, "-c", KILLED, shell], capture_output=True, text=True).stdout
    with temporary_tag(engine) as live:
        engine.tag(shell, live)
        imgbuild("prune", "--older-than", "52w", "--dry-run")
        assert engine.inspect(abandoned.strip())
        imgbuild("prune", "--older-than", "52w")
        assert not engine.inspect(abandoned.strip())
        assert engine.inspect(live)
    remove_abandoned_tags(lambda: pytest.fail("nothing is left, so no engine is needed"))


def test_a_tag_that_cannot_be_removed_now_is_removed_later(empty_cache, capsys):
    class Engine:
        name, down, removed = "docker", True, None

        def remove(self, tag):
            if self.down:
                raise SurroundingsError("Docker broke off the connection", "Start it.")
            self.removed = tag

    engine = Engine()
    with temporary_tag(engine) as tag:
        pass
    remove_abandoned_tags(lambda: engine)
    assert f"{tag} stays in the engine: Docker broke off" in capsys.readouterr().err
    engine.down = False
    remove_abandoned_tags(lambda: engine)
    assert engine.removed == tag


KILLED_PUSH = """
import os, signal, sys
from pathlib import Path
from docker import APIClient
from imgbuild.engine.discovery import find_engine
from imgbuild.oci.store import Store
APIClient.push = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
find_engine().export(sys.argv[1], Store(Path(sys.argv[2])))
"""


@pytest.mark.engine
@pytest.mark.parametrize("running", ["docker_containerd"], indirect=True)
def test_prune_removes_the_tag_of_a_killed_push_and_spares_its_like(engine, shell, maker):
    def tags():
        listing = subprocess.check_output(
            ["docker", "images", "--format={{.Repository}}:{{.Tag}}"], text=True
        )
        return {tag for tag in listing.split() if tag.startswith("127.0.0.1:") and "/imgbuild-" in tag}

    engine.tag(shell, own := f"127.0.0.1:5000/imgbuild-{'0' * 32}:latest")
    subprocess.run([sys.executable, "-c", KILLED_PUSH, shell, maker.store.root])
    (left,) = tags() - {own}
    assert left in imgbuild("prune", "--older-than", "52w", "--dry-run").stdout.split()
    assert tags() == {own, left}
    with temporary_tag(engine) as live:
        engine.tag(shell, live)
        assert left in remove_abandoned_tags(lambda: engine)
        assert engine.inspect(live)
    assert tags() == {own}
    engine.remove(own)
    assert engine.inspect(shell)


def test_a_users_files_among_the_notes_are_left_alone(empty_cache):
    folder = Folder.STAGES.path()
    (folder / "docker-compose.yml").touch()
    (folder / f"podman-{'0' * 12}").mkdir()
    assert remove_abandoned_tags(lambda: pytest.fail("these are no notes")) == []
    assert len(list(folder.iterdir())) == 2
