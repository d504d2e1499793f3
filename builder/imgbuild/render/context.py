"""The files of a build context."""

from dataclasses import dataclass

from imgbuild.errors import BadInput
from imgbuild.lock.model import Lock
from imgbuild.recipe.copies import check_names
from imgbuild.recipe.folders import Files, files_digest
from imgbuild.recipe.model import SECRET_IDS, Recipe, choose_platform
from imgbuild.recipe.tools import tool_files
from imgbuild.render.template import render_sections
from imgbuild.spec.ignoring import name_withheld
from imgbuild.spec.model import Spec


@dataclass(frozen=True)
class Context:
    files: Files
    sections: dict[str, str]
    """The Dockerfile's lines, by the name of their part."""

    def under(self, *folders: str) -> Files:
        return {path: content for path, content in self.files.items() if path.startswith(folders)}


def render_context(spec: Spec, lock: Lock, prefix: str = "", platform: str | None = None) -> Files:
    """Return a context for plain `docker build`. With a prefix, images can share one folder and its tools."""
    return render(Recipe(spec, lock, choose_platform(spec, platform)), prefix).files


def render(recipe: Recipe, prefix: str = "", *, whole: bool = True) -> Context:
    """Render a recipe. Unless `whole`, the archives of sources are left out of the files."""
    spec, base = recipe.spec, recipe.lock.base
    if spec.apt and not base.apt:
        raise BadInput(
            f"{spec.origin('apt')}: the base {base.reference} has no apt",
            "Install these packages in a `run` step, with the base's own package manager.",
        )
    check_names(spec, recipe.copied)
    if not recipe.builds:
        local = (it.address.path for it in spec.packages if it.address and it.address.kind == "folder")
        name_withheld([*local, *(copy.source for copy in spec.copy)])
    files = {name: content for part in recipe.parts for name, content in part.context_files().items()}
    generated = {name: content for name, content in files.items() if not name.startswith("copy/")}
    variables = {
        "spec": spec,
        "base": base,
        "stack": recipe.stack,
        "platform": recipe.platform,
        "config": recipe.config,
        "prefix": prefix,
        "secrets": SECRET_IDS,
        "conda_roles": sorted({*recipe.conda, *(it.role for it in recipe.stack.build_conda)}),
        # Older Podman does not notice a change in a mounted file; an argument makes it.
        "inputs": files_digest(generated)[:16],
        **{name: value for part in recipe.parts for name, value in part.variables().items()},
    }
    sections = render_sections(spec.template, [part.name for part in recipe.parts], variables)
    for part in recipe.parts if whole else ():
        files |= part.carried_files()
    files["Dockerfile"] = "".join(sections.values()).encode()
    return Context({prefix + path: content for path, content in files.items()} | tool_files(), sections)
