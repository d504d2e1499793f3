"""What differs between two specs or published images, and what a host with the first must pull."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace

from imgbuild.check.gpus import gpu_number
from imgbuild.fetch.claims import newer_drivers
from imgbuild.host.files import Json
from imgbuild.host.progress import format_size, printable
from imgbuild.image.config import variables
from imgbuild.image.inputs import recorded_inputs
from imgbuild.image.system import os_packages
from imgbuild.lock import Change, base_change, model_changes, parent_change, stack_changes
from imgbuild.publish.contents import Contents, parent_contents
from imgbuild.solve.pins import Status, lock_status
from imgbuild.spec.model import Spec

_TITLES = {
    "stack": "Stack",
    "packages": "Package",
    "os": "OS package",
    "models": "Model",
    "settings": "Setting",
    "files": "Copied file",
}
_IN_THE_CONFIG = {
    "user": "User",
    "workdir": "WorkingDir",
    "entrypoint": "Entrypoint",
    "cmd": "Cmd",
    "healthcheck": "Healthcheck",
}
_RECORDED = ("flavor", "tested_on", "probes", "imports", "accept")
_STATED = ("service_probes", "library_paths", "omit", "vulnerability_gate", "vulnerability_exceptions")
# An image holds only their digests, since they may be long, and need not be public.
_HASHED = ("setup", "setup_files", "run", "template", "certificates", "secrets", "probe_files")
_FOLLOWS_FROM_THE_STACK = re.compile(
    r"env (CUDA_VERSION|NV_CUD\w+|NVIDIA_REQUIRE_CUDA)|labels (imgbuild\..*|com\.nvidia\..*|io\.buildah\..*"
    r"|org\.opencontainers\.image\.(title|version|created|base\..*))"
)


@dataclass(frozen=True)
class Difference:
    old: Contents
    new: Contents
    changes: dict[str, list[Change]]
    """Under each key of `_TITLES`."""

    @property
    def is_estimate(self) -> bool:
        return not (self.old.image and self.new.image)

    @property
    def pull_bytes(self) -> int:
        """The layers that the old image lacks. Without both images, the locked and copied files instead."""
        old, new = self.old, self.new
        if old.image and new.image:
            has = {it.diff_id for it in old.image.layers}
            return sum(it.blob.size for it in set(new.image.layers) if it.diff_id not in has)
        before, after = (
            {it.sha256: it.size for it in each.stack.files}
            | {it.sha256: it.size for model in each.lock.models for it in model.files}
            for each in (old, new)
        )
        copied = sum(it.size for it in new.copied) if self.changes["files"] else 0
        return copied + sum(size for sha256, size in after.items() if sha256 not in before)

    @property
    def unpack_bytes(self) -> int | None:
        """All layers from the first that differs. An engine that keeps no downloads pulls these too."""
        if not (self.old.image and self.new.image):
            return None
        before, after = ([it.diff_id for it in each.layers] for each in (self.old.image, self.new.image))
        shared = next((at for at, it in enumerate(after) if before[at : at + 1] != [it]), len(after))
        return sum(it.blob.size for it in self.new.image.layers[shared:])

    def to_json(self) -> Json:
        return {
            "old": _named(self.old),
            "new": _named(self.new),
            "platform": self.new.platform,
            **{kind: list(map(asdict, changes)) for kind, changes in self.changes.items()},
            "pull_bytes": self.pull_bytes,
            "unpack_bytes": self.unpack_bytes,
            "estimated": self.is_estimate,
        }

    def markdown(self) -> str:
        """The columns are aligned, so that it reads in a terminal too."""
        old, new = (_cell(re.sub(r"(@sha256:\w{12})\w+", r"\1", _named(it))) for it in (self.old, self.new))
        tables = [_table(_TITLES[kind], changes) for kind, changes in self.changes.items() if changes]
        pull = f"A host with the first pulls {format_size(self.pull_bytes)}"
        if self.unpack_bytes is None:
            pull = (
                f"{pull.replace('pulls', 'pulls about')}, counting packages, models and copied files. "
                "Exact sizes and the versions of OS packages need both images built."
            )
        elif self.unpack_bytes > self.pull_bytes:
            pull += f", and unpacks {format_size(self.unpack_bytes)} of compressed layers."
        else:
            pull += "."
        return "\n\n".join([f"From {old} to {new}:", *(tables or ["No package or setting differs."]), pull])


def compare(old: Contents, new: Contents) -> Difference:
    stack, packages = stack_changes(old.stack, new.stack)
    origins = [parent_change(old.lock.built_on, new.lock.built_on), base_change(old.lock.base, new.lock.base)]
    if old.inventory and new.inventory:
        # Steps and child Dockerfiles install what no lock has.
        locked = {it.name for it in packages}
        installed = _differing(_versions(old, "wheels"), _versions(new, "wheels"))
        packages += [it for it in installed if it.name not in locked]
    inputs = _differing(*(recorded_inputs(it.config.get("Labels") or {}) for it in (old, new)))
    if bool(old.lock.built_on) != bool(new.lock.built_on):
        # A child's record lacks the steps and files that it inherits.
        inputs = [it for it in inputs if (it.new if new.lock.built_on else it.old)]
    changes = {
        "stack": [*filter(None, origins), *stack, *_differing(_hardware(old), _hardware(new))],
        "packages": packages,
        "os": _os_changes(old, new),
        "models": model_changes(old.lock.models, new.lock.models),
        "settings": _setting_changes(old, new, inputs),
        "files": [_placed(it, old, new) for it in inputs if it.name.partition("/")[0] == "files"],
    }
    return Difference(old, new, changes)


def following_status(spec: Spec, today: Spec) -> Status:
    """Add to a lock's status what has changed of its published parent. `today` follows that one's tag."""
    status = lock_status(spec)
    if not (spec.published and today.published and status.lock):
        return status
    if not (moved := parent_change(spec.published.pin, today.published.pin)):
        return status
    changes = [*status.changes, moved]
    for platform in [it for it in spec.all_platforms if it in today.published.configs][:1]:
        found = compare(parent_contents(spec.published, platform), parent_contents(today.published, platform))
        changes += [it for each in found.changes.values() for it in each if it not in changes]
    summary = f"the parent of {spec.name} moved: {spec.published.pin.reference} is another release now"
    if status.state == "stale":
        return replace(status, summary=f"{status.summary}\n{summary}:", changes=tuple(changes))
    return Status("parent-moved", status.lock, f"{summary}:", tuple(changes))


def _differing(old: Mapping[str, str], new: Mapping[str, str]) -> list[Change]:
    return [Change(it, old.get(it), new.get(it)) for it in sorted({*old, *new}) if old.get(it) != new.get(it)]


def _versions(contents: Contents, kind: str) -> dict[str, str]:
    return {name: it["version"] for name, it in contents.installed(kind).items()}


def _hardware(contents: Contents) -> dict[str, str]:
    stack = contents.stack
    by_ptx = {f"driver for {gpu}": driver for gpu, driver in newer_drivers(stack).items()}
    gpus = " ".join(sorted(stack.gpus, key=gpu_number))
    return {"GPUs": gpus, "driver": stack.driver, "platforms": " ".join(contents.lock.platforms), **by_ptx}


def _os_changes(old: Contents, new: Contents) -> list[Change]:
    """Of a spec that has not been built, only the names that it asks for are known."""
    before, after = _versions(old, "os"), _versions(new, "os")
    if old.inventory and new.inventory:
        return _differing(before, after)
    had, has = (
        {*(os_packages(it.spec, it.lock.base, it.stack) if it.spec else ()), *it.rules.apt, *it.stack.system}
        for it in (old, new)
    )
    added = [Change(it, None, after.get(it, "any version")) for it in sorted(has - had - before.keys())]
    return added + [
        Change(it, before.get(it, "any version"), None) for it in sorted(had - has - after.keys())
    ]


def _settings(contents: Contents, rules: Iterable[str]) -> dict[str, str]:
    config = contents.config
    keys: Json = {key: config.get(name) for key, name in _IN_THE_CONFIG.items()}
    keys |= {"env": variables(config), "labels": config.get("Labels")}
    keys |= {"expose": sorted(config.get("ExposedPorts") or ())}
    keys |= contents.rules.model_dump(mode="json", include=set(rules))
    flat = {key: value for key, value in keys.items() if value and not isinstance(value, dict)}
    flat |= {
        f"{key} {name}": it for key in keys if isinstance(keys[key], dict) for name, it in keys[key].items()
    }
    return {
        name: it if isinstance(it, str) else json.dumps(it, ensure_ascii=False)
        for name, it in flat.items()
        if not _FOLLOWS_FROM_THE_STACK.fullmatch(name)
    }


def _setting_changes(old: Contents, new: Contents, inputs: list[Change]) -> list[Change]:
    rules = (*_RECORDED, *(_STATED if old.states_rules and new.states_rules else ()))
    changes = _differing(_settings(old, rules), _settings(new, rules))
    lack_the_base = [bool(it.spec and not it.image) for it in (old, new)]
    if any(lack_the_base) and not all(lack_the_base) and not (old.lock.built_on or new.lock.built_on):
        # Only the image has the settings of its base, so a key counts where the specs differ.
        edited = {*rules, *(it.name.replace("search_path", "env") for it in inputs)}
        edited |= {"labels"} if "description" in edited else set()
        changes = [it for it in changes if it.name.partition(" ")[0] in edited]
    targets = ({"copy": " ".join(it.target for it in each.copied)} for each in (old, new))
    changes += _differing(*targets) if old.states_rules and new.states_rules else []
    hashed = {it.name: it for it in inputs if it.name in _HASHED}
    return changes + [it for name, it in hashed.items() if name != "setup_files" or "setup" not in hashed]


def _placed(change: Change, old: Contents, new: Contents) -> Change:
    """Name a copied file by its place in the image, and not by the number of its entry."""
    copied = (new if change.new else old).copied
    _, number, path = [*change.name.split("/", 2), "", ""][:3]
    if number.isdecimal() and int(number) < len(copied):
        target = copied[int(number)].target
        is_file = path and target.endswith(f"/{path}") and copied[int(number)].files == 1
        path = target if is_file or not path else f"{target.rstrip('/')}/{path}"
    return replace(change, name=path or "copy")


def _named(contents: Contents) -> str:
    return str(contents.reference or contents.name)


def _cell(text: str) -> str:
    """Put what Markdown could take for markup, a link or a mention into a code span."""
    text = printable(text.replace("\n", " "))
    if re.fullmatch(r"[\w.+:/ (),'=-]*", text) and not re.search(r"\b_|://|www\.", text):
        return text
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    pad = " " * (len(fence) > 1)
    return f"{fence}{pad}{text}{pad}{fence}".replace("|", r"\|")


def _table(title: str, changes: list[Change]) -> str:
    rows = [(title, "Before", "After")]
    rows += [
        (_cell(it.name.removeprefix("model ")), _cell(it.old or "-"), _cell(it.new or "-")) for it in changes
    ]
    widths = [min(40, max(map(len, column))) for column in zip(*rows, strict=True)]
    lines = [rows[0], tuple("-" * it for it in widths), *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in lines)
