"""Where a build's inputs came from, and who ran it. The image's ID must not depend on that."""

import hashlib
import os
import re
import subprocess
from pathlib import Path

from imgbuild import __version__
from imgbuild.host.files import Json, sha256_of
from imgbuild.image.copies import copied_files, source_of
from imgbuild.image.folders import read_entries
from imgbuild.oci.model import Image
from imgbuild.oci.records import update_record
from imgbuild.oci.store import Store
from imgbuild.spec.finding import is_read_only
from imgbuild.spec.model import Spec


def note_provenance(store: Store, spec: Spec, image: Image, options: Json) -> None:
    update_record(store, image.config, provenance=provenance_of(spec, options))


def checkout_of(spec: Spec) -> Path | None:
    folder = spec.path.parent if spec.path.is_file() else Path.cwd()
    top = None if is_read_only(spec) else _git(folder, "rev-parse", "--show-toplevel")
    return Path(top.removesuffix("\n")) if top else None


def commit_objection(spec: Spec, facts: Json, *, is_current: bool) -> str | None:
    """Say why, by this checkout, the commit in another machine's provenance cannot be the image's.

    `is_current` says that the image holds the copied files as they are here.
    """
    if not facts["source"] or not (root := checkout_of(spec)):
        return None
    commit = str(facts["source"]["commit"])
    if not re.fullmatch("[0-9a-f]{40,64}", commit) or _git(root, "cat-file", "-t", commit) != "commit\n":
        return f"the commit {commit[:64]!r}, which this checkout lacks (if it is shallow, fetch the rest)"
    if facts["source"]["dirty"]:
        return None
    differing, spec_name, own = [], str(facts["spec"]), {it.resolve() for it in _files(spec)}
    for name in {spec_name, *(name for name, _ in facts["files"] if root / name in own)}:
        text = _git(root, "cat-file", "--filters", f"{commit}:{name}") if name.isprintable() else None
        stated = (sha256 for it, sha256 in facts["files"] if it == name)
        # A file that git ignores, or a submodule's, is in no commit.
        if name == spec_name if text is None else text_digests(os.fsencode(text)).isdisjoint(stated):
            differing.append(name)
    if is_current and spec.copy:
        sources = (source_of(spec, name) for name in read_entries(copied_files(spec)))
        copied = {it.parent.resolve() / it.name for it in sources}
        options = ("--name-only", "-z", "--no-renames", "--diff-filter=AM", "--ignore-submodules")
        edited = (_git(root, "diff", *options, commit, "--") or "").split("\0")
        differing += [name for name in edited if name and root / name in copied]
    return f"the commit {commit}, whose {min(differing)!r} is not the image's" if differing else None


def text_digests(text: bytes) -> set[str]:
    """Hash a file as each checkout may have it: git converts line ends."""
    unix = text.replace(b"\r\n", b"\n")
    return {hashlib.sha256(it).hexdigest() for it in (text, unix, unix.replace(b"\n", b"\r\n"))}


def provenance_of(spec: Spec, options: Json) -> Json:
    """Describe a build that runs now. No path of this machine's is in it."""
    root = checkout_of(spec)

    def name(path: Path) -> str:
        inside = (
            path.resolve().relative_to(root) if root and path.resolve().is_relative_to(root) else path.name
        )
        return os.fsencode(inside).decode(errors="replace")

    return {
        "source": _source(root, spec) if root else None,
        "spec": name(spec.path) if spec.path.is_file() else None,
        "files": [[name(it), sha256_of(it)] for it in _files(spec)],
        "imgbuild": __version__,
        "options": options,
        **_runner(),
    }


def _files(spec: Spec) -> list[Path]:
    paths = [spec.path, spec.lock_path, *(it.path for it in spec.ancestors), *spec.requirement_files]
    return [it for it in filter(None, (*paths, *spec.certificate_files, spec.template)) if it.is_file()]


def _source(root: Path, spec: Spec) -> Json | None:
    lines = (
        _git(root, "status", "--porcelain=v2", "--branch", "--untracked-files=normal") or ""
    ).splitlines()
    commit = next((m[1] for line in lines if (m := re.fullmatch(r"# branch\.oid ([0-9a-f]+)", line))), None)
    if commit is None:
        return None
    # A spec that git ignores is in no revision, though the tree is clean.
    is_ignored = spec.path.is_file() and not _git(root, "ls-files", "--", f":(literal){spec.path.resolve()}")
    is_dirty = is_ignored or any(not line.startswith("#") for line in lines)
    return {
        "url": _address(_git(root, "config", "--get", "remote.origin.url") or ""),
        "commit": commit,
        "dirty": is_dirty,
    }


def _address(remote: str) -> str | None:
    """Return a remote's address without its login. A path on this machine is none."""
    if found := re.fullmatch(r"(https?|ssh|git)://(?:.*@)?([^?#]+).*", remote.strip()):
        return f"{found[1]}://{found[2]}"
    found = re.fullmatch(r"(?:[^/]*@)?([\w.-]+):(?!//)/?([^?#@]+)", remote.strip())
    return f"ssh://{found[1]}/{found[2]}" if found else None


def _runner() -> dict[str, str]:
    """Name the workflow and its run, on GitHub Actions and GitLab."""
    env = os.environ
    if server := env.get("GITHUB_SERVER_URL") if env.get("GITHUB_ACTIONS") else None:
        run = f"{env.get('GITHUB_REPOSITORY')}/actions/runs/{env.get('GITHUB_RUN_ID')}"
        return {"runner": f"{server}/{env.get('GITHUB_WORKFLOW_REF')}", "run": f"{server}/{run}"}
    if env.get("GITLAB_CI"):
        return {
            "runner": f"{env.get('CI_PROJECT_URL')}/-/runners/{env.get('CI_RUNNER_ID')}",
            "run": env.get("CI_JOB_URL", ""),
        }
    return {}


def _git(folder: Path, *arguments: str) -> str | None:
    try:
        done = subprocess.run(["git", "--no-optional-locks", "-C", folder, *arguments], capture_output=True)
    except FileNotFoundError:
        return None
    return None if done.returncode else os.fsdecode(done.stdout)
