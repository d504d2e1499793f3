"""Runs the stock template, or a fork's extension of it, in Jinja's sandbox."""

import difflib
import re
import traceback
from collections.abc import Mapping
from pathlib import Path

import jinja2
from jinja2 import nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment
from pydantic import BaseModel

from imgbuild.errors import BadInput
from imgbuild.paths import shipped
from imgbuild.render.escaping import FILTERS
from imgbuild.spec.model import Origin

STOCK = "Dockerfile.j2"
BLOCKS = ("os_start", "os_end", "steps", "image_end")

_MARK = "\0"
_HELP = "docs/forking.md lists the template's blocks, variables and filters."


class _Sandbox(ImmutableSandboxedEnvironment):
    def is_safe_attribute(self, obj: object, attr: str, value: object) -> bool:
        # The methods of a Path or a model would read and write the host's files.
        if isinstance(obj, Path):
            return attr in ("name", "stem", "suffix")
        if isinstance(obj, BaseModel):
            return attr in type(obj).model_fields
        return super().is_safe_attribute(obj, attr, value)


def render_sections(template: Path | None, values: Mapping[str, object]) -> dict[str, str]:
    """The Dockerfile in order, cut where the stock template calls section()."""
    stock = shipped("templates") / STOCK
    environment = _Sandbox(
        loader=jinja2.FunctionLoader(lambda name: stock.read_text() if name == STOCK else None),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(FILTERS)
    environment.globals["section"] = lambda name: f"{_MARK}{name}{_MARK}"
    if template is None:
        text = environment.get_template(STOCK).render(values)
    else:
        text = _render_fork(environment, template, values)
    head, *rest = text.split(_MARK)
    return {"head": head} | dict(zip(rest[::2], rest[1::2], strict=True))


def _render_fork(environment: jinja2.Environment, path: Path, values: Mapping[str, object]) -> str:
    try:
        tree = environment.parse(path.read_text("utf-8-sig"), filename=str(path))
        _check_shape(tree, path)
        tree.set_environment(environment)
        code = environment.compile(tree, path.name + " (fork)", str(path))
        return jinja2.Template.from_code(environment, code, environment.globals).render(values)
    except jinja2.TemplateSyntaxError as error:
        raise BadInput(f"{Origin(path, error.lineno)}: {error.message}", _HELP) from error
    except Exception as error:  # A template is a program, and can raise anything.
        if isinstance(error, BadInput) and error.remedy == _HELP:
            raise
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)
        ]
        reason = f"{error} cannot be included" if isinstance(error, jinja2.TemplateNotFound) else error
        raise BadInput(f"{Origin(path, (lines[-1] if lines else 1) or 1)}: {reason}", _HELP) from error


def _check_shape(tree: nodes.Template, path: Path) -> None:
    """Jinja drops unknown blocks and text outside blocks without a word."""

    def refuse(node: nodes.Node | None, reason: str) -> BadInput:
        return BadInput(f"{Origin(path, node.lineno if node else 1)}: {reason}", _HELP)

    parent = tree.find(nodes.Extends)
    if parent is None or not isinstance(parent.template, nodes.Const) or parent.template.value != STOCK:
        raise refuse(parent, f'a template must start with {{% extends "{STOCK}" %}}')
    for node in tree.body:
        if isinstance(node, nodes.Block):
            if node.name not in BLOCKS:
                nearest = difflib.get_close_matches(node.name, BLOCKS, 1, 0)[0]
                raise refuse(node, f"there is no block {node.name}; did you mean {nearest}?")
            # A block that ends mid-line would swallow the next instruction.
            node.body.append(nodes.Output([nodes.TemplateData("\n")]).set_lineno(node.lineno))
        elif isinstance(node, nodes.Output):
            for part in node.nodes:
                if not isinstance(part, nodes.TemplateData) or re.search(
                    r"^\s*[^\s#]", part.data, re.MULTILINE
                ):
                    raise refuse(
                        part, f"text outside a block has no effect; put it in one of {', '.join(BLOCKS)}"
                    )
