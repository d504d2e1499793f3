"""A SLSA v1 statement of where an image came from. The manual defines its build type."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass

from packageurl import PackageURL

from imgbuild.build.provenance import checkout_of, commit_objection, provenance_of, text_digests
from imgbuild.errors import Refused
from imgbuild.host.files import MALFORMED, Json, canonical_json
from imgbuild.host.progress import warn
from imgbuild.image.base import is_bootstrapped
from imgbuild.image.inputs import changed_inputs
from imgbuild.lock import Base, CondaPackage, Model, Source, Stack, dump_lock, with_nested
from imgbuild.oci.model import Image
from imgbuild.oci.records import read_record
from imgbuild.oci.reference import Reference
from imgbuild.oci.referrers import Artifact
from imgbuild.oci.store import Store
from imgbuild.publish.attachments import PROVENANCE, Attachments
from imgbuild.publish.references import model_purl
from imgbuild.spec.model import Pin, Spec

_PREDICATE_TYPE = "https://slsa.dev/provenance/v1"
_BUILD_TYPE = "urn:imgbuild:build-type:v1"
_OWN_BUILDER = "urn:imgbuild:builder:local"


@dataclass(frozen=True)
class Provenance:
    """What `verify` shows of a statement."""

    source: str | None
    revision: str | None
    dirty: bool | None
    spec: str | None
    base: str
    builder: str
    imgbuild: str
    run: str | None
    parent: str | None = None

    def to_json(self) -> Json:
        return asdict(self)

    def rows(self) -> list[tuple[str, str]]:
        state = "with uncommitted changes" if self.dirty else "clean"
        source = f"{self.source or 'git'} at {self.revision}, {state}" if self.revision else "no git revision"
        builder = f"imgbuild {self.imgbuild}" + (f" in {self.run}" if self.run else "")
        return [
            ("Source", source + (f" ({self.spec})" if self.spec else "")),
            *([("Parent", self.parent)] if self.parent else []),
            ("Base", self.base),
            ("Builder", builder),
        ]


def _make_provenance(
    repository: str, attachments: Attachments, facts: Json, supersedes: Sequence[str] = ()
) -> Artifact:
    """`facts` are the build's provenance, and `supersedes` the digests of earlier statements."""
    image, lock, stack, summary = attachments.image, attachments.lock, attachments.stack, attachments.summary
    assert lock and stack and summary
    dependencies = [_source(facts["source"])] if facts["source"] else []
    dependencies += [{"name": name, "digest": {"sha256": sha256}} for name, sha256 in facts["files"]]
    parameters = {**facts["options"], "name": summary.name, "platform": image.platform, "spec": facts["spec"]}
    predicate = {
        "buildDefinition": {
            "buildType": _BUILD_TYPE,
            "externalParameters": {name: value for name, value in parameters.items() if value is not None},
            **({"internalParameters": {"supersedes": list(supersedes)}} if supersedes else {}),
            "resolvedDependencies": [
                *dependencies,
                *([_parent(lock.built_on)] if lock.built_on else []),
                _base(lock.base, image),
                *_locked_files(stack),
                *map(_model, lock.models),
            ],
        },
        "runDetails": {
            "builder": {"id": facts.get("runner", _OWN_BUILDER), "version": {"imgbuild": facts["imgbuild"]}},
            "metadata": {"invocationId": facts["run"]} if facts.get("run") else {},
        },
    }
    statement = {
        "_type": "https://in-toto.io/Statement/v1",
        "subject": [{"name": repository, "digest": _digest(image.manifest.digest)}],
        "predicateType": _PREDICATE_TYPE,
        "predicate": predicate,
    }
    return Artifact(PROVENANCE, "provenance.json", canonical_json(statement))


def _own_statements(attachments: Attachments) -> dict[Artifact, list[str]]:
    """Map each attached statement of imgbuild's build type to the digests of those that it supersedes."""
    found: dict[Artifact, list[str]] = {}
    for artifact in (it for it in attachments.statements if it.media_type == PROVENANCE):
        with suppress(*MALFORMED):
            definition = json.loads(artifact.data)["predicate"]["buildDefinition"]
            if definition["buildType"] == _BUILD_TYPE:
                found[artifact] = []
                found[artifact] += map(str, definition["internalParameters"]["supersedes"])
    return found


def standing_statements(attachments: Attachments) -> list[Artifact]:
    """List those that no other supersedes. Many registries let no client delete one."""
    gone = superseded(attachments)
    return [it for it in _own_statements(attachments) if it.blob.digest not in gone]


def superseded(attachments: Attachments) -> set[str]:
    return {digest for digests in _own_statements(attachments).values() for digest in digests}


def _stated_facts(artifact: Artifact, attachments: Attachments) -> Json | None:
    """Return the provenance in a statement, if all the rest is what this image and its lock give."""
    if not (shown := read_provenance(artifact, attachments.image)):
        return None
    with suppress(*MALFORMED):
        statement = json.loads(artifact.data)
        definition = statement["predicate"]["buildDefinition"]
        source = {"url": shown.source, "commit": shown.revision, "dirty": shown.dirty}
        parameters = definition["externalParameters"]
        facts = {
            "source": source if shown.revision else None,
            "spec": shown.spec,
            "files": [
                [str(it["name"]), str(it["digest"]["sha256"])]
                for it in definition["resolvedDependencies"]
                if it.keys() == {"name", "digest"}
            ],
            "imgbuild": shown.imgbuild,
            "options": {key: parameters.get(key) for key in ("refreshOs", "cacheFrom", "recordedAtPublish")},
            "runner": shown.builder,
            "run": shown.run,
        }
        # A candidate may have been copied from another repository.
        repository = statement["subject"][0]["name"]
        supersedes = _own_statements(attachments)[artifact]
        if _make_provenance(repository, attachments, facts, supersedes) == artifact:
            return facts
    return None


def read_provenance(artifact: Artifact, image: Image) -> Provenance | None:
    """Read a statement, if it is one of imgbuild's about this image."""
    try:
        statement = json.loads(artifact.data)
        definition, details = (statement["predicate"][key] for key in ("buildDefinition", "runDetails"))
        subjects = [subject["digest"] for subject in statement["subject"]]
        if definition["buildType"] != _BUILD_TYPE or _digest(image.manifest.digest) not in subjects:
            return None
        roles = {it.get("annotations", {}).get("role"): it for it in definition["resolvedDependencies"]}
        source, parent, base = roles.get("source"), roles.get("parent"), roles["base"]
        return Provenance(
            source=(source and source.get("uri", "").removeprefix("git+")) or None,
            revision=source and source["digest"]["gitCommit"],
            dirty=source and source["annotations"]["dirty"],
            spec=definition["externalParameters"].get("spec"),
            base=f"{base['name']}@sha256:{base['digest']['sha256']}" if "uri" in base else str(base["name"]),
            builder=details["builder"]["id"],
            imgbuild=details["builder"]["version"]["imgbuild"],
            run=details["metadata"].get("invocationId"),
            parent=parent and f"{parent['name']}@sha256:{parent['digest']['sha256']}",
        )
    except MALFORMED:
        return None


def _digest(digest: str) -> dict[str, str]:
    return {"sha256": digest.removeprefix("sha256:")}


def _source(source: Json) -> Json:
    where = {"uri": f"git+{source['url']}"} if source["url"] else {}
    notes = {"role": "source", "dirty": source["dirty"]}
    return {"name": "source", **where, "digest": {"gitCommit": source["commit"]}, "annotations": notes}


def _parent(pin: Pin) -> Json:
    name = pin.reference.partition("@")[0]
    return {
        "name": name,
        "uri": f"docker://{name}",
        "digest": _digest(pin.digest),
        "annotations": {"role": "parent"},
    }


def _base(base: Base, image: Image) -> Json:
    """Without a pinned image, the base is known by the diff ID of its first layer."""
    name, notes = base.reference.partition("@")[0], {"annotations": {"role": "base"}}
    if base.digest and not is_bootstrapped(image):
        return {"name": name, "uri": f"docker://{name}", "digest": _digest(base.digest), **notes}
    name = f"Debian {base.suite}, from its packages" if is_bootstrapped(image) else f"{name}, not pinned"
    return {"name": name, "digest": _digest(image.layers[0].diff_id), **notes}


def _locked_files(stack: Stack) -> Iterator[Json]:
    sources = list(with_nested(stack.sources))
    tools = [*(wheel for source in sources for wheel in source.requires), *stack.build_conda]
    for file in dict.fromkeys([*stack.files, *sources, *tools]):
        purl = PackageURL(
            "conda" if isinstance(file, CondaPackage) else "pypi", None, file.name, file.version
        )
        commit = {"gitCommit": file.commit} if isinstance(file, Source) and file.commit else {}
        yield {"name": file.filename, "uri": str(purl), "digest": {"sha256": file.sha256, **commit}}


def _model(model: Model) -> Json:
    digest = {"gitCommit" if model.commit else "sha256": model.version}
    return {"name": model.name, "uri": str(model_purl(model)), "digest": digest}


def release_statement(
    spec: Spec, item: Attachments, to: Reference, store: Store, *, promoting: bool, signing: bool
) -> Artifact:
    """Return the one statement that a release carries, or refuse what is attached.

    A machine that has not built the image passes on what it can confirm.
    """
    if promoting:
        statement, stated = _attached(spec, item, check_commit=signing)
        if signing and stated["source"] and not checkout_of(spec):
            warn(
                f"{spec.path.name} is in no git checkout here, so the provenance is signed without its commit"
            )
            return _superseding(item, to, stated | {"source": None})
        return statement
    facts = read_record(store, item.image.id).get("provenance")
    if not facts:
        with suppress(Refused):
            statement, stated = _attached(spec, item, check_commit=True)
            if not stated["source"] or checkout_of(spec):
                return statement
    return _superseding(item, to, facts or provenance_of(spec, {"recordedAtPublish": True}))


def _superseding(item: Attachments, to: Reference, facts: Json) -> Artifact:
    """Make the one statement that stands from now on, unless that is attached already."""
    attached, standing = _own_statements(item), standing_statements(item)
    if len(standing) == 1 and standing[0] == _make_provenance(to.name, item, facts, attached[standing[0]]):
        return standing[0]
    return _make_provenance(to.name, item, facts, sorted(it.blob.digest for it in attached))


def _attached(spec: Spec, item: Attachments, *, check_commit: bool) -> tuple[Artifact, Json]:
    """Return the image's one statement and its facts, or refuse."""
    standing = standing_statements(item)
    if len(standing) != 1:
        fault = f"it has {len(standing) or 'no'} provenance statements, where it needs one"
    elif not (facts := _stated_facts(standing[0], item)) or _names_another_lock(spec, item, facts):
        fault = "its provenance statement does not agree with the image and its lock"
    elif check_commit and (
        objection := commit_objection(spec, facts, is_current=not changed_inputs(spec, item.image.labels))
    ):
        fault = f"its provenance statement names {objection}"
    else:
        return standing[0], facts
    raise Refused(
        f"will not publish {spec.name} ({item.image.platform}, {item.image.id[:19]}): {fault}",
        f"Run `imgbuild publish {spec.typed} --stage` where the image was built, which supersedes what is "
        "attached. If no build of yours explains this, find out who else can push.",
    )


def _names_another_lock(spec: Spec, item: Attachments, facts: Json) -> bool:
    assert item.lock
    if facts["options"]["recordedAtPublish"] and not any(it.endswith(".lock") for it, _ in facts["files"]):
        return False
    digests = text_digests(dump_lock(item.lock).encode())
    digests |= text_digests(spec.lock_path.read_bytes()) if spec.lock_path.is_file() else set()
    return digests.isdisjoint(sha256 for _, sha256 in facts["files"])
