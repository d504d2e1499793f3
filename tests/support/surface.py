"""Describes what programs may rely on: the manual's names, commands, spec keys and template blocks.

To record a release, run this file with that release's Python, and save the output in tests/promises.
"""

import dataclasses
import inspect
import json
import pkgutil
from functools import cached_property

import typer.main

from imgbuild.cli.app import app
from imgbuild.image.render import BLOCKS
from imgbuild.spec.document import json_schema

CALLED = """
    spec.load_spec solve.ensure_lock engine.find_engine build.build_image build.Options repair.repair_image
    advisories.scan_sbom advisories.upgrade_vulnerable publish.find_repository publish.publish_specs
    publish.Options publish.RegistryCache
""".split()  # noqa: SIM905
RETURNED = {
    "spec.Spec": f"name path lock_path search_path {' '.join(json_schema()['properties'])}",
    "lock.Lock": "platforms",
    "lock.Stack": "cuda cudnn python driver gpus packages frameworks",
    "errors.ImgbuildError": "exit_code",
    "build.Built": "image size exit_code to_json receipt",
    "repair.Repaired": "built constraints tried",
    "advisories.Report": "findings",
    "publish.Publication": "reference tags image_ids to_json",
}
"""Each with the members that the manual shows."""


def parameters(function):
    """Each as `name`, with `=` if it is optional. `*` comes before those that are keyword-only."""
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:
        return []
    words = []
    for it in found:
        if it.kind == it.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        stars = {it.VAR_POSITIONAL: "*", it.VAR_KEYWORD: "**"}.get(it.kind, "")
        words.append(stars + it.name + "=" * (it.default is not it.empty))
    return words


def members(cls):
    """A method's parameters, or None for an attribute."""
    own = [parent for parent in cls.__mro__ if parent.__module__.startswith("imgbuild")]
    found = {name: None for parent in own for name in vars(parent).get("__annotations__", ())}
    found |= (
        dict.fromkeys(field.name for field in dataclasses.fields(cls))
        if dataclasses.is_dataclass(cls)
        else {}
    )
    for name in (name for parent in own for name in vars(parent)):
        value = inspect.getattr_static(cls, name)
        if isinstance(value, property | cached_property):
            found[name] = None
        elif inspect.isfunction(value) or isinstance(value, classmethod | staticmethod):
            found[name] = parameters(getattr(cls, name))
    return {name: value for name, value in found.items() if not name.startswith(("_", "model_"))}


def python_names():
    found = {name: parameters(pkgutil.resolve_name(f"imgbuild.{name}")) for name in CALLED}
    for name, shown in RETURNED.items():
        own = members(pkgutil.resolve_name(f"imgbuild.{name}"))
        found |= {name: None} | {f"{name}.{it}": own[it] for it in shown.split() if it in own}
    return found


def commands():
    """Each command's arguments by position, and its options by each of their spellings."""
    root, found = typer.main.get_command(app), {}
    for name, command in {"imgbuild": root, **root.commands}.items():
        found[name] = {}
        arguments = [it for it in command.params if it.param_type_name == "argument"]
        for it in command.params:
            takes = "nothing" if getattr(it, "is_flag", False) else "one"
            takes = "several" if it.multiple or it.nargs == -1 else takes
            names = (
                [f"argument {arguments.index(it) + 1}"] if it in arguments else it.opts + it.secondary_opts
            )
            found[name] |= dict.fromkeys(names, f"{'required' if it.required else 'optional'} {takes}")
    return found


def surface():
    return {
        "python": python_names(),
        "commands": commands(),
        "spec_keys": sorted(json_schema()["properties"]),
        "blocks": sorted(BLOCKS),
    }


if __name__ == "__main__":
    # One entry a line, for readable diffs.
    parts = []
    for title, part in surface().items():
        if isinstance(part, dict):
            lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(it)}" for name, it in sorted(part.items()))
            parts.append(f' "{title}": {{\n{lines}\n }}')
        else:
            parts.append(f' "{title}": {json.dumps(part)}')
    print("{\n" + ",\n".join(parts) + "\n}")
