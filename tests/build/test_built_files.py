"""A project whose build makes files that its code imports, from `init` to `run`."""

import pytest

from support.images import SMALL
from support.sources import C_MODULE, write_tree

pytestmark = [pytest.mark.engine, pytest.mark.extended]

SETUP = """
from setuptools import Extension, setup
with open("kit/version.py", "w") as stream:
    stream.write("NUMBER = '1.2'")
setup(name="some-kit", version="1.2", packages=["kit"], ext_modules=[Extension("kit.core", ["core.c"])])
"""


def test_the_copy_in_the_working_folder_has_them(project):
    files = {
        "setup.py": SETUP,
        "core.c": C_MODULE.replace("NAME", "core"),
        "kit/__init__.py": "from . import core, version",
        "main.py": "import kit; print(kit.__file__, kit.version.NUMBER, kit.core.__doc__)",
        "small.yaml": SMALL,
    }
    write_tree(project.folder, files)
    project("init", "kit", "--from", "small.yaml")
    project("build", "kit")
    assert project.shell("kit", "python main.py") == "/app/kit/__init__.py 1.2 compiled\n"
