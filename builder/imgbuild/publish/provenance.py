"""A SLSA v1 statement of where an image came from. docs/security.md defines its build type."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass

from packageurl import PackageURL

from imgbuild.base.source import is_bootstrapped
from imgbuild.files import MALFORMED, Json, canonical_json
from imgbuild.lock.model import Base, CondaPackage, Source, Stack, with_nested
from imgbuild.oci.model import Image
from imgbuild.publish.evidence import PROVENANCE, Evidence
from imgbuild.registry import Artifact

PREDICATE_TYPE = "https://slsa.dev/provenance/v1"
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

    def to_json(self) -> Json:
        return asdict(self)

    def rows(self) -> list[tuple[str, str]]:
        state = "with uncommitted changes" if self.dirty else "clean"
        source = f"{self.source or 'git'} at {self.revision}, {state}" if self.revision else "no git revision"
        builder = f"imgbuild {self.imgbuild}" + (f" in {self.run}" if self.run else "")
        return [
            ("Source", source + (f" ({self.spec})" if self.spec else "")),
            ("Base", self.base),
            ("Builder", builder),
        ]


def make_provenance(
    repository: str, evidence: Evidence, facts: Json, supersedes: Sequence[str] = ()
) -> Artifact:
    """`facts` are the build's `circumstances`, and `supersedes` the digests of earlier statements."""
    image, lock, stack, summary = evidence.image, evidence.lock, evidence.stack, evidence.summary
    assert lock and stack and summary
    dependencies = [_source(facts["source"])] if facts["source"] else []
    dependencies += [{"name": name, "digest": {"sha256": sha256}} for name, sha256 in facts["files"]]
    parameters = {**facts["options"], "name": summary.name, "platform": image.platform, "spec": facts["spec"]}
    predicate = {
        "buildDefinition": {
            "buildType": _BUILD_TYPE,
            "externalParameters": {name: value for name, value in parameters.items() if value is not None},
            **({"internalParameters": {"supersedes": list(supersedes)}} if supersedes else {}),
            "resolvedDependencies": [*dependencies, _base(lock.base, image), *_locked_files(stack)],
        },
        "runDetails": {
            "builder": {"id": facts.get("runner", _OWN_BUILDER), "version": {"imgbuild": facts["imgbuild"]}},
            "metadata": {"invocationId": facts["run"]} if facts.get("run") else {},
        },
    }
    statement = {
        "_type": "https://in-toto.io/Statement/v1",
        "subject": [{"name": repository, "digest": _digest(image.manifest.digest)}],
        "predicateType": PREDICATE_TYPE,
        "predicate": predicate,
    }
    return Artifact(PROVENANCE, "provenance.json", canonical_json(statement))


def own_statements(evidence: Evidence) -> dict[Artifact, list[str]]:
    """Map each attached statement of imgbuild's build type to the digests of those that it supersedes."""
    found: dict[Artifact, list[str]] = {}
    for artifact in (it for it in evidence.statements if it.media_type == PROVENANCE):
        with suppress(*MALFORMED):
            definition = json.loads(artifact.data)["predicate"]["buildDefinition"]
            if definition["buildType"] == _BUILD_TYPE:
                found[artifact] = []
                found[artifact] += map(str, definition["internalParameters"]["supersedes"])
    return found


def standing_statements(evidence: Evidence) -> list[Artifact]:
    """List those that no other supersedes. Many registries let no client delete one."""
    gone = superseded(evidence)
    return [it for it in own_statements(evidence) if it.blob.digest not in gone]


def superseded(evidence: Evidence) -> set[str]:
    return {digest for digests in own_statements(evidence).values() for digest in digests}


def stated_facts(artifact: Artifact, evidence: Evidence) -> Json | None:
    """Return the `circumstances` in a statement, if all the rest is what this image and its lock give."""
    if not (shown := read_provenance(artifact, evidence.image)):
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
        if make_provenance(repository, evidence, facts, own_statements(evidence)[artifact]) == artifact:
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
        source, base = roles.get("source"), roles["base"]
        return Provenance(
            source=(source and source.get("uri", "").removeprefix("git+")) or None,
            revision=source and source["digest"]["gitCommit"],
            dirty=source and source["annotations"]["dirty"],
            spec=definition["externalParameters"].get("spec"),
            base=f"{base['name']}@sha256:{base['digest']['sha256']}" if "uri" in base else str(base["name"]),
            builder=details["builder"]["id"],
            imgbuild=details["builder"]["version"]["imgbuild"],
            run=details["metadata"].get("invocationId"),
        )
    except MALFORMED:
        return None


def _digest(digest: str) -> dict[str, str]:
    return {"sha256": digest.removeprefix("sha256:")}


def _source(source: Json) -> Json:
    where = {"uri": f"git+{source['url']}"} if source["url"] else {}
    notes = {"role": "source", "dirty": source["dirty"]}
    return {"name": "source", **where, "digest": {"gitCommit": source["commit"]}, "annotations": notes}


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
