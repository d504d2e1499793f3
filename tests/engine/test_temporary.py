import subprocess
import sys

import pytest

from imgbuild.engine import remove_abandoned_tags, temporary_tag
from imgbuild.errors import SurroundingsError
from support.cli import imgbuild

KILLED = """
import os, signal, sys
from imgbuild.engine import find_engine, temporary_tag
engine = find_engine()
with temporary_tag(engine) as tag:
    engine.tag(sys.argv[1], tag)
    print(tag, flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.engine
@pytest.mark.parametrize("running", ["podman", "docker_containerd"], indirect=True)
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
