"""One spec file's keys. The JSON Schema and the reference table are generated from this model."""

from collections.abc import Iterator
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from imgbuild.spec import values
from imgbuild.spec.conda import conda_entry
from imgbuild.spec.credentials import Place, has_credential, is_credential
from imgbuild.spec.model import DEFAULT_BASE, DEFAULT_PLATFORM, Origin
from imgbuild.spec.reading import QUOTE, Node
from imgbuild.spec.text import Invalid, SpecError, nearest, shown

SUFFICIENT = ("cuda", "packages", "requirements", "conda", "extends")
"""A spec needs one of these keys."""
_SCALAR = ["string", "number", "boolean"]
_FOR_A_STEP = "Have the step read a variable of the host instead, and name that in `secrets`."
# Words from Dockerfiles, Compose and conda, which no spelling distance would find.
_SYNONYMS = {
    "from": "extends",
    "parent": "extends",
    "image": "base",
    "base_image": "base",
    "environment": "env",
    "command": "cmd",
    "ports": "expose",
    "pip": "packages",
    "dependencies": "packages",
    "index_url": "indexes",
    "exclude_newer": "as_of",
    "apt_packages": "apt",
    "fail_on": "vulnerability_gate",
    "vulnerabilities": "vulnerability_gate",
    "weights": "models",
    "certs": "certificates",
    "ca_certificates": "certificates",
    "cuda_version": "cuda",
    "cudnn_version": "cudnn",
}


class Merge(Enum):
    """What a child's value does to its parent's."""

    REPLACE = "replaces"
    APPEND = "appends"
    BY_KEY = "merges"
    BY_PACKAGE = "appends; replaces the same package"
    OWN = "is not inherited"


_Text = Annotated[str, AfterValidator(values.single_line)]
_Word = Annotated[str, AfterValidator(values.trimmed)]
_Script = Annotated[str, AfterValidator(values.script)]
_Folder = Annotated[str, AfterValidator(values.absolute_path)]
_Gpu = Annotated[str, AfterValidator(values.gpu)]
_AptPackage = Annotated[str, AfterValidator(values.apt_package)]
_Platform = Annotated[str, AfterValidator(values.platform)]
_Reason = Annotated[str, AfterValidator(values.reason)]
_Duration = Annotated[str, AfterValidator(values.milliseconds)]
_Day = Annotated[str, AfterValidator(values.day)]

_MANY = BeforeValidator(values.one_or_many)
_WORDS = BeforeValidator(values.separated_by(r"[\s,]"))
_COMMAS = BeforeValidator(values.separated_by(r"[\n,]"))
_COLONS = BeforeValidator(values.separated_by(r"[\n:]"))
_ARGUMENTS = BeforeValidator(values.arguments)
_ASSIGNMENTS = BeforeValidator(values.assignments)


def _key(description: str, example: str) -> Any:
    return Field(default=None, description=description, examples=[example])


class SourceEntry(BaseModel):
    """How one package is built."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    env: Annotated[dict[Annotated[str, AfterValidator(values.build_variable)], _Text], _ASSIGNMENTS] = _key(
        "Variables for the build.", "{MAX_JOBS: 4}"
    )
    apt: Annotated[list[_AptPackage], _WORDS] = _key("OS packages for the build alone.", "[libpq-dev]")
    requires: Annotated[
        list[Annotated[str, AfterValidator(values.build_requirement)]], BeforeValidator(values.requirements)
    ] = _key("Python packages for the build alone.", "[setuptools<70]")
    cuda: Annotated[str, AfterValidator(values.yes_or_no)] = _key(
        "Whether the build gets nvcc and must yield GPU code.", "false"
    )
    timeout: Annotated[str, AfterValidator(values.seconds)] = _key("How long the build may take.", "4h")


class ExceptionEntry(BaseModel):
    """Why one advisory does not hold a release back, and for how long."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    reason: _Reason = Field(
        description="Why the release may go out.", examples=["we load no checkpoints from outside"]
    )
    until: _Day = Field(description="The last day on which this holds, in UTC.", examples=["2027-03-31"])
    justification: Annotated[str, AfterValidator(values.justification)] = _key(
        "OpenVEX's word for why the image is not affected.", "vulnerable_code_not_in_execute_path"
    )


class ModelEntry(BaseModel):
    """Which files of a model an image gets, and where."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    revision: Annotated[str, AfterValidator(values.revision)] = _key("A branch, a tag or a commit.", "main")
    include: Annotated[list[_Word], _MANY] = _key("Patterns of the files to take.", "['*.json', 'onnx/*']")
    exclude: Annotated[list[_Word], _MANY] = _key("Patterns of the files to leave.", "['*.md']")
    aliases: Annotated[list[Annotated[str, AfterValidator(values.repository)]], _WORDS] = _key(
        "More names by which it loads.", "[old-owner/model]"
    )
    to: Annotated[str, AfterValidator(values.model_place)] = _key(
        "A plain folder for a repository's files, or the path of a URL's file.", "/models/speech"
    )
    trust_remote_code: Annotated[str, AfterValidator(values.yes_or_no)] = _key(
        "Whether its check may run the model's own code.", "true"
    )
    license: _Word = _key("Its licence, for the SBOM, where the hub gives none.", "MIT")


class HealthEntry(BaseModel):
    """How to tell that the image's command is serving."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    command: Annotated[list[_Script], BeforeValidator(values.health_command), Field(min_length=1)] = Field(
        description="A line for the shell, or a list of words.", examples=["curl -f localhost:8000/health"]
    )
    interval: _Duration = _key("The time between two checks.", "30s")
    timeout: _Duration = _key("How long one check may take.", "30s")
    start_period: _Duration = _key("How long the start may take before failures count.", "2m")
    retries: Annotated[str, AfterValidator(values.count)] = _key("How many may fail in a row.", "3")


ENTRIES: dict[str, type[BaseModel]] = {
    "source": SourceEntry,
    "models": ModelEntry,
    "healthcheck": HealthEntry,
    "vulnerability_exceptions": ExceptionEntry,
}
"""The keys whose values, or the values of whose maps, have keys of their own."""


class Document(BaseModel):
    """An imgbuild spec. It needs `cuda`, `packages` or `extends`; every other key is optional."""

    # Only the keys in model_fields_set are ever read, so the defaults need not fit the types.
    model_config = ConfigDict(extra="forbid", frozen=True, title="imgbuild spec")

    extends: _Word = _key(
        "The parent: an image's name, a path from this file, or a published image.", "cu121-cudnn8-runtime"
    )
    extends_key: Annotated[_Word, Merge.OWN] = _key(
        "The cosign public key that a published parent must be signed with.", "platform.pub"
    )
    description: Annotated[str, AfterValidator(values.paragraph)] = _key(
        "Shown in the catalog and in a label. Several lines are joined into one.", "Speech stack"
    )
    base: Annotated[str, AfterValidator(values.image_reference)] = _key(
        f"Any glibc image without CUDA. The default is `{DEFAULT_BASE}`.", "ubuntu:24.04"
    )
    python: Annotated[str, AfterValidator(values.python_version)] = _key(
        "Python's minor version, from 3.8 to 3.13. Left out, it is the base's own.", "3.11"
    )
    cuda: Annotated[str, AfterValidator(values.cuda_version)] = _key(
        "A CUDA release, as `12.1`, `12.1.1` or `cu121`. Left out, it follows from the packages.", "12.1"
    )
    cudnn: Annotated[str, AfterValidator(values.cudnn_version)] = _key(
        "`8`, `8.9`, `8.9.2.26` or `none`. Left out, it follows from the packages.", "8"
    )
    flavor: Annotated[str, AfterValidator(values.flavor)] = _key(
        "`runtime`, the default, or `devel`, which adds nvcc and a host compiler.", "devel"
    )
    libraries: Annotated[list[Annotated[str, AfterValidator(values.library)]], _WORDS] = _key(
        "Narrows the default set of CUDA libraries.", "[cublas, nvrtc]"
    )
    packages: Annotated[list[Annotated[str, AfterValidator(values.bounded)]], _MANY, Merge.BY_PACKAGE] = _key(
        "PEP 508 requirements, with git and URLs; or paths of wheels, archives and folders.",
        "[torch==2.3.1, ctranslate2<4.6]",
    )
    requirements: Annotated[
        list[_Word], BeforeValidator(values.separated_by(r"\n|,(?![^[]*\])")), Merge.BY_PACKAGE
    ] = _key(
        "A project's own files: requirements.txt, pyproject.toml, setup.cfg, Pipfile, or their locks.",
        "[requirements.txt]",
    )
    constraints: Annotated[list[_Word], _MANY, Merge.BY_PACKAGE] = _key(
        "Limits on packages, which hold if something installs them.", "[huggingface-hub<1]"
    )
    overrides: Annotated[list[_Word], _MANY, Merge.BY_PACKAGE] = _key(
        "Ranges that replace what the packages declare.", "[numpy<2]"
    )
    as_of: _Day = _key("Packages that are not pinned take no release from after this day.", "2024-09-01")
    indexes: Annotated[
        dict[
            Annotated[str, AfterValidator(values.package_glob)],
            Annotated[str, AfterValidator(values.index_url)],
        ],
        Merge.BY_KEY,
    ] = _key(
        "Sends a package, or a glob of packages, to an index.", "{torch: 'https://mirror.example/simple'}"
    )
    source: Annotated[
        dict[
            Annotated[str, AfterValidator(values.package_name)],
            Annotated[SourceEntry, BeforeValidator(lambda entry: entry or {})],
        ],
        Merge.BY_KEY,
    ] = _key("How packages are built from source.", "{flash-attn: {env: {MAX_JOBS: 4}}}")
    apt: Annotated[list[_AptPackage], _WORDS, Merge.APPEND] = _key("More OS packages.", "[ffmpeg]")
    omit: Annotated[list[_AptPackage], _WORDS] = _key(
        "OS packages that imgbuild would add for the stack, to leave out; also `compilers` and `verbs`.",
        "[compilers]",
    )
    conda: Annotated[
        list[Annotated[str, AfterValidator(conda_entry)]],
        BeforeValidator(values.requirements),
        Merge.BY_PACKAGE,
    ] = _key("Programs and libraries that only conda-forge has, as match specs.", "[hmmer, openmm>=8]")
    gpus: Annotated[list[_Gpu], _COMMAS] = _key(
        "Models or architectures that the stack must have code for.", "[A10G, sm_90]"
    )
    tested_on: Annotated[list[_Gpu], _COMMAS] = _key(
        "Publishing needs a GPU receipt from each of these architectures.", "[A10G]"
    )
    driver: Annotated[str, AfterValidator(values.driver_version)] = _key(
        "The oldest host driver that the image must run on.", "535"
    )
    platforms: Annotated[list[_Platform], _WORDS] = _key(
        f"The platforms to lock. The default is `{DEFAULT_PLATFORM}`.", "[linux/amd64, linux/arm64]"
    )
    optional_platforms: Annotated[list[_Platform], _WORDS, Merge.OWN] = _key(
        "More platforms to lock. A release has them only if they were built.", "[linux/arm64]"
    )
    env: Annotated[
        dict[Annotated[str, AfterValidator(values.env_name)], _Text], _ASSIGNMENTS, Merge.BY_KEY
    ] = _key("Environment variables, exactly as typed: `$` expands nothing.", "{HF_HOME: /srv/models}")
    path: Annotated[list[Annotated[str, AfterValidator(values.search_folder)]], _COLONS, Merge.APPEND] = _key(
        "Folders to put before `PATH`.", "[/srv/bin]"
    )
    library_paths: Annotated[
        list[Annotated[str, AfterValidator(values.library_folder)]], _COLONS, Merge.APPEND
    ] = _key("Folders to register with the loader, after the stack's.", "[/srv/lib]")
    certificates: Annotated[list[_Word], _MANY, Merge.APPEND] = _key(
        "Files with the certificates of CAs that every TLS client is to trust.", "[certs/acme-root.crt]"
    )
    labels: Annotated[
        dict[Annotated[str, AfterValidator(values.label_name)], _Text], _ASSIGNMENTS, Merge.BY_KEY
    ] = _key("Image labels, exactly as typed.", "{com.example.team: speech}")
    user: Annotated[str, AfterValidator(values.user)] = _key("The user that containers run as.", "app")
    workdir: _Folder = _key("The folder that containers start in.", "/srv")
    expose: Annotated[list[Annotated[str, AfterValidator(values.port)]], _WORDS, Merge.APPEND] = _key(
        "Ports that the image listens on. TCP is the default.", "[8080, 53/udp]"
    )
    models: Annotated[
        dict[
            Annotated[str, AfterValidator(values.model_location)],
            Annotated[ModelEntry, BeforeValidator(lambda entry: entry or {})],
        ],
        BeforeValidator(values.names_or_map),
        Merge.BY_KEY,
    ] = _key("Repositories on Hugging Face, and URLs of files, to lock and include.", "[openai/whisper-tiny]")
    secrets: Annotated[list[Annotated[str, AfterValidator(values.secret_name)]], _WORDS, Merge.APPEND] = _key(
        "Variables of the host that `setup` and `run` may read.", "[HF_TOKEN]"
    )
    setup: Annotated[list[_Script], _MANY, Merge.APPEND] = _key(
        "Like `run`, but before `copy`, so that an edit does not repeat them.", "[./install-tools.sh]"
    )
    copy_: Annotated[dict[_Word, _Word], Merge.BY_KEY] = Field(
        default_factory=dict,
        alias="copy",  # BaseModel has a method of that name.
        description="Files and folders of the project, each to its place in the image.",
        examples=["{..: /app}"],
    )
    run: Annotated[list[_Script], _MANY, Merge.APPEND] = _key(
        "Shell steps, run as root once the stack is in place.", "[python -m compileall /app]"
    )
    entrypoint: Annotated[list[_Text], _ARGUMENTS] = _key(
        "The image's entrypoint, as words. `[]` clears it.", "[python, -m, server]"
    )
    cmd: Annotated[list[_Text], _ARGUMENTS] = _key(
        "The image's command, as words. `[]` clears it.", "[--help]"
    )
    healthcheck: Annotated[
        HealthEntry, BeforeValidator(lambda entry: entry if isinstance(entry, dict) else {"command": entry})
    ] = _key(
        "A command that succeeds while the image serves, or `none`. With one, the probe starts the server.",
        "curl -f localhost:8000/health",
    )
    probes: Annotated[dict[Annotated[str, AfterValidator(values.probe_name)], _Script], Merge.BY_KEY] = _key(
        "Checks of your own: shell commands that must succeed in the image.", "{ffmpeg: ffmpeg -version}"
    )
    service_probes: Annotated[
        dict[Annotated[str, AfterValidator(values.service_probe_name)], _Script], Merge.BY_KEY
    ] = _key("The same, run while the image's own command serves.", "{transcribes: python tests/call.py}")
    probe_files: Annotated[list[_Word], _MANY, Merge.APPEND] = _key(
        "Files and folders that are there for those probes, and not in the image.", "[../tests/]"
    )
    imports: Annotated[list[Annotated[str, AfterValidator(values.module)]], _WORDS, Merge.APPEND] = _key(
        "Modules that must import, besides those of the packages.", "[my_app.server]"
    )
    accept: Annotated[
        dict[Annotated[str, AfterValidator(values.acceptable_check)], _Reason],
        Merge.BY_KEY,
    ] = _key(
        "Checks whose failure is only a warning, each with the reason.", "{import.foo: it opens a camera}"
    )
    vulnerability_gate: Annotated[str, AfterValidator(values.severity)] = _key(
        "`publish` refuses a fixable vulnerability of this severity or above. The default is `none`.", "high"
    )
    vulnerability_exceptions: Annotated[
        dict[Annotated[str, AfterValidator(values.advisory)], ExceptionEntry], Merge.BY_KEY
    ] = _key(
        "Advisories that the gate lets through, each with a reason and a last day.",
        "{CVE-2025-32434: {reason: we load only our own models, until: 2027-03-31}}",
    )
    template: _Word = _key("A Jinja template that extends the stock one.", "Dockerfile.j2")


_FIELDS = {field.alias or name: field for name, field in Document.model_fields.items()}
MERGES = {
    key: next((rule for rule in field.metadata if isinstance(rule, Merge)), Merge.REPLACE)
    for key, field in _FIELDS.items()
}


def check_keys(nodes: dict[str, Node], path: Path, problems: list[SpecError]) -> dict[str, Node]:
    """Return the known keys that have a value, under their usual spelling."""
    known: dict[str, Node] = {}
    for typed, node in nodes.items():
        key = typed.strip().lower().replace("-", "_").replace(" ", "_")
        origin = Origin(path, node.line)
        if key not in _FIELDS:
            problems.append(SpecError(origin, f"unknown key {shown(typed)}", _key_remedy(key, len(problems))))
        elif key in known:
            message = f"duplicate key {shown(typed)}, first on line {known[key].line}"
            problems.append(SpecError(origin, message, "Keep one of the two, or join their values."))
        else:
            known[key] = node
    return {
        key: node
        for key, node in known.items()
        if not node.null and (node.value != "" or key == "description")
    }


def _key_remedy(key: str, earlier: int) -> str:
    if key == "name":
        return "Remove it: an image takes the name of its file."
    close = _SYNONYMS.get(key) or (nearest(key, _FIELDS) if earlier < 100 else None)
    return f"Did you mean `{close}`?" if close else "Remove it, or look the key up with `imgbuild schema`."


def check_values(nodes: dict[str, Node], path: Path, problems: list[SpecError]) -> dict[str, Any]:
    """Return the values that are valid. The others become problems, and the caller reads on."""
    data: dict[str, values.Data] = {key: node.data() for key, node in nodes.items()}
    try:
        document = Document.model_validate(data)
    except ValidationError as error:
        faults = error.errors(include_url=False)
        problems += [_explain(fault, nodes, path) for fault in faults]
        bad = {fault["loc"][0] for fault in faults}
        document = Document.model_validate({key: data[key] for key in data if key not in bad})
    keys = document.model_dump(by_alias=True, exclude_unset=True)
    problems += _credentials(keys, nodes, path)
    return keys


def _credentials(keys: dict[str, Any], nodes: dict[str, Node], path: Path) -> Iterator[SpecError]:
    """Refuse a credential in the text that an image's config, history or attachments would hold."""

    def refusal(key: str, member: str | int, what: str, remedy: str) -> SpecError:
        message = f"{key}: {what} holds a credential, which anyone who has the image could read"
        return SpecError(Origin(path, nodes[key].line_of(member)), message, remedy)

    def at_run_time(name: str) -> str:
        return (
            f"Remove it, and pass it when a container starts: `imgbuild run -e {name} SPEC`, "
            f"`docker run -e {name}`, or a Kubernetes Secret."
        )

    for key in ("env", "labels"):
        for name, value in keys.get(key, {}).items():
            if is_credential(name, value):
                yield refusal(key, name, name, at_run_time(name if key == "env" else "NAME"))
    for package, entry in keys.get("source", {}).items():
        for name, value in entry.get("env", {}).items():
            if is_credential(name, value):
                remedy = "Remove it. Put the login for an index or a repository in ~/.netrc."
                yield refusal("source", package, f"{name} for {package}", remedy)
    texts: dict[str, dict[Any, Any]] = {
        key: {"": " ".join(keys.get(key, ()))} for key in ("entrypoint", "cmd")
    }
    texts |= {key: {"": keys.get(key, "")} for key in ("description", "healthcheck")}
    texts |= {key: dict(enumerate(keys.get(key, ()))) for key in ("setup", "run")}
    texts |= {
        key: keys.get(key, {}) for key in ("probes", "service_probes", "accept", "vulnerability_exceptions")
    }
    for key, members in texts.items():
        for member, text in members.items():
            if has_credential(str(text), Place.CONFIG):
                remedy = _FOR_A_STEP if key in ("setup", "run") else at_run_time("NAME")
                yield refusal(key, member, "this text", remedy)
    for location in keys.get("models", ()):
        if has_credential(location, Place.CONFIG):
            yield refusal("models", location, "an address", "Remove it, and put a login in ~/.netrc.")


def _explain(fault: ErrorDetails, nodes: dict[str, Node], path: Path) -> SpecError:
    key, *inside = fault["loc"]
    node = nodes[str(key)]
    where = str(key)
    if inside and isinstance(node.value, list) and isinstance(inside[0], int):
        node = node.value[inside[0]]
    elif inside and isinstance(node.value, dict):
        node = node.value.get(str(inside[0]), node)
        where += f" {shown(str(inside[0]))}" if len(inside) == 1 else ""
    origin = Origin(path, node.line)
    if isinstance(invalid := fault.get("ctx", {}).get("error"), Invalid):
        return SpecError(origin, f"{where}: {invalid.cause}", invalid.remedy)
    example = f"For example, `{key}: {(_FIELDS[str(key)].examples or [''])[0]}`."
    entry = " ".join([str(key), *(shown(str(it)) for it in inside[:-1])])
    if fault["type"] == "missing":
        return SpecError(origin, f"{entry}: it has no `{inside[-1]}`", example)
    if fault["type"] == "extra_forbidden":
        message = f"{entry}: unknown key {shown(str(inside[-1]))}"
        return SpecError(origin, message, f"The keys are {', '.join(ENTRIES[str(key)].model_fields)}.")
    a_map = "a map of names to values"
    wanted = {"list_type": "a list", "dict_type": a_map, "model_type": a_map}.get(fault["type"], "text")
    found = {"list": "a list", "dict": "a map"}.get(type(fault["input"]).__name__, "text")
    remedy = f"{example} {QUOTE}" if wanted == "text" else example
    return SpecError(origin, f"{where}: expected {wanted}, but YAML reads this as {found}", remedy)


def json_schema() -> dict[str, Any]:
    """Make the JSON Schema for editors, whose parsers read 3.11 as a number and an empty key as null."""
    schema = Document.model_json_schema()
    definitions = schema.pop("$defs")
    properties = {key: _as_typed(key, each) for key, each in schema["properties"].items()}
    for outer, model in ENTRIES.items():
        entry = definitions[model.__name__]
        inner = {key: _as_typed(key, each) for key, each in entry["properties"].items()}
        entry |= {"type": ["object", "null"], "properties": inner}
        if outer == "healthcheck":
            properties[outer] = entry | {"examples": properties[outer]["examples"]}
        else:
            properties[outer]["additionalProperties"] = entry
    for key in ("models", "healthcheck"):
        properties[key]["type"] = ["object", "array", "string", "null"]
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        **schema,
        "properties": properties,
        "anyOf": [{"required": [key]} for key in SUFFICIENT],
    }


def _as_typed(key: str, entry: dict[str, Any]) -> dict[str, Any]:
    shapes: dict[str, dict[str, Any]] = {
        "string": {"type": [*_SCALAR, "null"]},
        "array": {"type": ["array", *_SCALAR, "null"], "items": {"type": _SCALAR}},
        "object": {"type": ["object", "null"], "additionalProperties": {"type": [*_SCALAR, "null"]}},
    }
    shape = shapes[entry.get("type", "object")]
    if key in ("env", "labels"):
        shape |= {"type": ["object", "array", "string", "null"], "items": {"type": "string", "pattern": "="}}
    if key == "flavor":
        shape = {"enum": ["runtime", "devel", None]}
    examples = [yaml.load(example, yaml.BaseLoader) for example in entry["examples"]]
    return {"description": entry["description"], **shape, "examples": examples}


def key_table() -> str:
    """List the keys in Markdown, for the manual."""
    rows = [
        f"| `{key}` | {field.description} | `{(field.examples or [''])[0]}` | "
        f"{'' if key == 'extends' else MERGES[key].value} |"
        for key, field in _FIELDS.items()
    ]
    return "\n".join(["| Key | Meaning | Example | In a child |", "|---|---|---|---|", *rows])
