"""The table of commands. A command's module is imported only when it runs, so `--help` starts quickly."""

import importlib
import inspect
from collections import UserDict, defaultdict
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

import imgbuild

# In the order of the pipeline. Each names a function in that module of this package.
COMMANDS = {
    "list": ("specs.list_images", "List the images in ./images and in the shipped catalog."),
    "new": ("specs.new", "Start a fork of an image, in ./images."),
    "init": ("locking.init", "Write images/NAME.yaml for the project in this folder."),
    "schema": ("locking.schema", "Print the JSON Schema of a spec, for editors."),
    "lock": ("locking.lock", "Solve specs, and write NAME.lock beside each."),
    "show": ("inspecting.show", "One image's resolved stack, and why it is so large. Downloads no layer."),
    "diff": ("inspecting.diff", "Compare two specs or published images, in Markdown. Downloads no layer."),
    "render": ("locking.render", "Write a build context that plain `docker build` accepts."),
    "fetch": ("building.fetch", "Fill the cache, for `build --offline`."),
    "build": ("building.build", "Lock if needed, build, and probe."),
    "run": ("building.run", "Run a command in the built image, with the GPU if there is one."),
    "export": ("building.export", "Write the built image as an OCI layout."),
    "prune": (
        "building.prune",
        "Free space in the cache. With no limit, all goes that no built image needs.",
    ),
    "probe": ("probing.probe", "Check an image that imgbuild built, and store a receipt."),
    "audit": ("probing.audit", "Check anyone's image, and print the Dockerfile lines that fix it."),
    "doctor": ("probing.doctor", "Check a Python environment, and this host's driver and container toolkit."),
    "publish": ("publishing.publish", "Push images whose receipts allow it, or promote staged ones."),
    "history": ("inspecting.history", "List a published image's releases, with their tags and receipts."),
    "verify": (
        "publishing.verify",
        "Check a published image's receipts, signatures and fit with this host. Downloads no layer.",
    ),
    "pull": ("publishing.pull", "Verify a published image, then pull the very digest that was verified."),
    "sbom": ("publishing.sbom", "Print an image's CycloneDX SBOM, which is always JSON. Downloads no layer."),
    "scan": (
        "publishing.scan",
        "Report an image's known vulnerabilities, and what to do about each. Downloads no layer.",
    ),
    "bake": ("locking.bake", "Write bake.hcl and contexts/ here, for `docker buildx bake`."),
    "matrix": ("locking.matrix", "Print a CI matrix of the images to build."),
    "catalog": ("publishing.catalog", "Write the catalog as a Markdown table and an HTML page."),
}
# typer loads pydantic to check any value but True and False, and its own flags default to None.
_SETTINGS = {"default_map": dict.fromkeys(["help", "install_completion", "show_completion"], False)}


def load_command(name: str) -> Any:
    """Import a command, and return it as typer's parser has it."""
    path, summary = COMMANDS[name]
    module, function = path.split(".")
    holder = typer.Typer(add_completion=False, rich_markup_mode=None)
    callback = _with_groups(getattr(importlib.import_module(f"{__package__}.{module}"), function))
    holder.command(name, cls=_Command, help=summary, context_settings=_SETTINGS)(callback)
    return typer.main.get_command(holder)


def _with_groups(function: Callable[..., None]) -> Callable[..., None]:
    """Show typer the fields of each parameter that is a NamedTuple, and hand `function` the tuple."""
    own = inspect.signature(function).parameters
    groups = {name: it.annotation for name, it in own.items() if hasattr(it.annotation, "_fields")}

    def command(**values: object) -> None:
        grouped = {name: group(*map(values.pop, group._fields)) for name, group in groups.items()}
        function(**values, **grouped)

    fields = [
        field.replace(kind=field.KEYWORD_ONLY)
        for name, it in own.items()
        for field in (inspect.signature(groups[name]).parameters.values() if name in groups else [it])
    ]
    command.__signature__ = inspect.Signature(fields)  # type: ignore[attr-defined]
    return command


class _Command(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        """List options under their headings, which typer does only when it draws boxes."""
        sections = defaultdict[str, list[tuple[str, str]]](list, Arguments=[], Options=[])
        for parameter in self.get_params(ctx):
            if row := parameter.get_help_record(ctx):
                heading = getattr(parameter, "rich_help_panel", None)
                sections[heading or f"{parameter.param_type_name.title()}s"].append(row)
        for heading, rows in sections.items():
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows)


class _Commands(UserDict[str, Any]):
    def __getitem__(self, name: str) -> Any:
        return load_command(name)


class _Root(TyperGroup):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.commands = _Commands(COMMANDS)

    def get_command(self, ctx: Any, name: str) -> TyperCommand | None:
        """Return the name and summary alone, which is all that `--help` and completion show."""
        return TyperCommand(name, help=COMMANDS[name][1]) if name in COMMANDS else None

    def list_commands(self, ctx: Any) -> list[str]:
        return list(COMMANDS)

    def resolve_command(self, ctx: Any, args: list[str]) -> tuple[str | None, Any, list[str]]:
        name, _, rest = super().resolve_command(ctx, args)
        return name, self.commands[name] if name else None, rest


app = typer.Typer(
    cls=_Root,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings=_SETTINGS,
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"imgbuild {imgbuild.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Solve, build, probe and publish GPU base images."""
