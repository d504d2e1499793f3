"""What the fork server of `support.cli` does once, for all commands."""

import importlib
import pkgutil

import imgbuild
from imgbuild.image import render

_OWN = [it.name for it in pkgutil.walk_packages(imgbuild.__path__, "imgbuild.")]
for name in (*_OWN, "httpcore", "support.cli"):
    if name != "imgbuild.__main__":
        importlib.import_module(name)
render._environment().get_template(render.STOCK)
