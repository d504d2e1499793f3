"""Renders a build context. The stock template, or a fork's extension of it, runs in Jinja's sandbox."""

import difflib
import re
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import jinja2
from jinja2 import nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment
from pydantic import BaseModel

from imgbuild.errors import BadInput
from imgbuild.fetch.settings import IndexSettings
from imgbuild.fetch.user_config import index_settings
from imgbuild.host.files import shipped
from imgbuild.image.config import FILTERS
from imgbuild.image.copies import check_names
from imgbuild.image.folders import Files, files_digest, tool_files
from imgbuild.image.parts import carried_archives, part_inputs
from imgbuild.image.recipe import SECRET_IDS, Part, Recipe, choose_platform
from imgbuild.lock import Lock
from imgbuild.spec.model import Origin, Spec
from imgbuild.spec.walking import name_withheld

STOCK = "Dockerfile.j2"
BLOCKS = ("os_start", "os_end", "steps", "image_end")

_OS_PARTS = (Part.BASE, Part.PYTHON, Part.OS)
_SECTION = "\n# These steps run again only if they change, or something above them.\n"
_HELP = "docs/your-image.md lists the template's blocks, variables and filters."


@dataclass(frozen=True)
class Rendered:
    files: Files
    sections: dict[str, str]
    """The Dockerfile's lines, by the name of their part."""

    @property
    def steps(self) -> list[str]:
        """The lines of each section of the spec's steps, after the settings that all of them run under."""
        settings, *sections = self.sections[Part.STEPS].split(_SECTION)
        return [settings + lines for lines in sections] or [settings]

    def under(self, *folders: str) -> Files:
        return {path: content for path, content in self.files.items() if path.startswith(folders)}


def render_context(
    spec: Spec,
    lock: Lock,
    prefix: str = "",
    platform: str | None = None,
    *,
    indexes: Callable[[], IndexSettings] = index_settings,
) -> Files:
    """Return a context for plain `docker build`. With a prefix, images can share one folder and its tools.

    `indexes` is called only if an archive must be fetched, since reading their settings runs uv.
    """
    recipe = Recipe(spec, lock, choose_platform(spec, platform))
    files = render(recipe, prefix).files
    return files | {prefix + name: it for name, it in carried_archives(recipe, indexes).items()}


def render(recipe: Recipe, prefix: str = "") -> Rendered:
    """Render a recipe, without the archives of sources, which `imgbuild build` takes from the cache."""
    spec, base = recipe.spec, recipe.lock.base
    if spec.apt and not base.apt:
        raise BadInput(
            f"the base {base.reference} has no apt",
            "Install these packages in a `run` step, with the base's own package manager.",
            origin=spec.origin("apt"),
        )
    check_names(spec, recipe.copied)
    if not recipe.builds:
        local = (it.address.path for it in spec.packages if it.address and it.address.kind == "folder")
        name_withheld([*local, *(copy.source for copy in spec.copy)])
    inputs = [part_inputs(recipe, part) for part in recipe.parts]
    files = {name: content for _, own in inputs for name, content in own.items()}
    generated = {name: content for name, content in files.items() if not name.startswith("copy/")}
    variables = {
        "spec": spec,
        "base": base,
        "stack": recipe.stack,
        "platform": recipe.platform,
        "config": recipe.config,
        "prefix": prefix,
        "depth": recipe.depth,
        "replaces": Part.REPLACED in recipe.parts,
        "secrets": SECRET_IDS,
        "section_mark": _SECTION,
        "conda_roles": sorted({*recipe.conda, *(it.role for it in recipe.stack.build_conda)}),
        "conda_layers": recipe.conda_layers,
        "has_other_channels": any(package.channel for package in recipe.stack.conda),
        # Older Podman does not notice a change in a mounted file; an argument makes it.
        "inputs": files_digest(generated)[:16],
        **{name: value for own, _ in inputs for name, value in own.items()},
    }
    sections = _render_sections(spec.template, recipe.parts, variables)
    text = "".join(sections.values())
    if recipe.parent:
        # The parent's Dockerfile has the os stage, and this one's goes on from its last.
        inherited = render(recipe.parent, f"{prefix}parent/").files
        start = inherited.pop(f"{prefix}parent/Dockerfile")
        assert isinstance(start, bytes)
        text = start.decode() + "".join(it for part, it in sections.items() if part not in _OS_PARTS)
        files |= {
            name.removeprefix(prefix): it
            for name, it in inherited.items()
            if name.startswith(f"{prefix}parent/")
        }
    files["Dockerfile"] = text.encode()
    return Rendered({prefix + path: content for path, content in files.items()} | tool_files(), sections)


class _Sandbox(ImmutableSandboxedEnvironment):
    def is_safe_attribute(self, obj: object, attr: str, value: object) -> bool:
        # The methods of a Path or a model would read and write the host's files.
        if isinstance(obj, Path):
            return attr in ("name", "stem", "suffix")
        if isinstance(obj, BaseModel):
            return attr in type(obj).model_fields
        return super().is_safe_attribute(obj, attr, value)


@cache
def _environment() -> jinja2.Environment:
    """Make it once, since it keeps the compiled stock template."""
    stock = shipped("templates") / STOCK
    environment = _Sandbox(
        loader=jinja2.FunctionLoader(lambda name: stock.read_text() if name == STOCK else None),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(FILTERS)
    return environment


def _render_sections(
    template: Path | None, parts: Sequence[str], values: Mapping[str, object]
) -> dict[str, str]:
    """Render each part's block of the stock template, with a fork's blocks inside them."""
    environment = _environment()
    if template is None:
        return _render_parts(environment.get_template(STOCK), parts, values)
    return _render_fork(environment, template, parts, values)


def _render_parts(
    template: jinja2.Template, parts: Sequence[str], values: Mapping[str, object]
) -> dict[str, str]:
    context = template.new_context(dict(values))
    # A run from the top gives the context its parent's blocks and macros.
    "".join(template.root_render_func(context))
    return {name: "".join(context.blocks[f"part_{name}"][0](context)) for name in parts}


def _render_fork(
    environment: jinja2.Environment, path: Path, parts: Sequence[str], values: Mapping[str, object]
) -> dict[str, str]:
    try:
        tree = environment.parse(path.read_text("utf-8-sig"), filename=str(path))
        _check_shape(tree, path)
        tree.set_environment(environment)
        code = environment.compile(tree, path.name + " (fork)", str(path))
        return _render_parts(jinja2.Template.from_code(environment, code, environment.globals), parts, values)
    except jinja2.TemplateSyntaxError as error:
        raise BadInput(str(error.message), _HELP, origin=Origin(path, error.lineno)) from error
    except Exception as error:  # A template is a program, and can raise anything.
        if isinstance(error, BadInput) and error.remedy == _HELP:
            raise
        lines = [frame.lineno for frame in _template_frames(environment) if frame.filename == str(path)]
        reason = f"{error} cannot be included" if isinstance(error, jinja2.TemplateNotFound) else error
        raise BadInput(str(reason), _HELP, origin=Origin(path, (lines[-1] if lines else 1) or 1)) from error


def _template_frames(environment: jinja2.Environment) -> traceback.StackSummary:
    """Return the frames of the exception that is being handled, with the templates' own line numbers."""
    try:
        environment.handle_exception()
    except Exception as rewritten:
        return traceback.extract_tb(rewritten.__traceback__)


def _check_shape(tree: nodes.Template, path: Path) -> None:
    """Refuse a fork's template whose text would be lost.

    Jinja drops unknown blocks and text outside blocks without a word.
    """

    def refuse(node: nodes.Node | None, reason: str) -> BadInput:
        return BadInput(reason, _HELP, origin=Origin(path, node.lineno if node else 1))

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
