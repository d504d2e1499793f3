"""Signatures, made and checked by cosign."""

import getpass
import hashlib
import json
import os
import re
import shutil
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from imgbuild.errors import BadInput, ImgbuildError, SurroundingsError
from imgbuild.fetch.conda import conda_environment
from imgbuild.host import process
from imgbuild.host.cache import Folder, scratch_dir, secret_dir
from imgbuild.host.progress import step
from imgbuild.oci.logins import tool_environment
from imgbuild.oci.repository import MOVING_TAGS, Repository

_ask = cache(getpass.getpass)
_CONDA_SPEC = "cosign>=3.0.4,<4"
_LEGACY_FLAGS = ("--new-bundle-format", "--use-signing-config")
"""Turned off where cosign has them. Its tag format is the one that cosign 2, cosign 3 and Podman all read."""
_REJECTIONS = (
    "no signatures found",
    "no matching signatures",
    "no matching attestations",
    "no valid bundles",
)


@dataclass(frozen=True)
class Signer:
    """Signs with a key, and tells no public service."""

    key: str
    """A file, or any address that cosign takes (env://NAME, awskms://...)."""
    certificate: Path | None = None
    """For the key, from a private CA: it lets readers check an identity."""

    def sign(self, repository: Repository, digests: Sequence[str]) -> None:
        """Sign the digests that this machine has not signed yet. cosign unlocks the key for each."""
        unsigned = [digest for digest in digests if not self._is_noted(repository, digest)]
        if unsigned:
            self._sign(repository, unsigned)
        if lacking := [digest for digest in unsigned if not _signatures(repository, digest)]:
            raise SurroundingsError(
                f"cosign wrote no {_signature_tag(lacking[0])} tag, which Podman and cosign 2 need",
                f"No tag has moved. Put a cosign on PATH that can still write that format ({_CONDA_SPEC}), "
                "or none, so that imgbuild installs one.",
            )
        for note in filter(None, (self._note(repository, digest) for digest in unsigned)):
            note.touch()

    def attest(self, repository: Repository, digests: Collection[str], statement: bytes) -> None:
        """Sign a SLSA statement's predicate in the form that `cosign verify-attestation` reads."""
        for digest in sorted(digests):
            if not self._is_noted(repository, digest, statement):
                with scratch_dir() as folder:
                    (folder / "predicate.json").write_text(json.dumps(json.loads(statement)["predicate"]))
                    options = ["--type=slsaprovenance1", f"--predicate={folder / 'predicate.json'}"]
                    self._sign(repository, [digest], "attest", options)
                if note := self._note(repository, digest, statement):
                    note.touch()

    def _is_noted(self, repository: Repository, digest: str, statement: bytes = b"") -> bool:
        note = self._note(repository, digest, statement)
        return note is not None and note.exists()

    def _note(self, repository: Repository, digest: str, statement: bytes = b"") -> Path | None:
        """Name the marker for this key file and the signatures that `digest`, or its statement, has now.

        A KMS key may have rotated.
        """
        signatures = repository.get_digest(_signature_tag(digest, "att" if statement else "sig"))
        if signatures is None or not Path(self.key).is_file():
            return None
        files = [Path(file).read_bytes() for file in (self.key, self.certificate) if file]
        name = hashlib.sha256(b"\0".join([*files, signatures.encode() + statement])).hexdigest()
        return Folder.SIGNED.path() / name

    def _sign(
        self, repository: Repository, digests: Sequence[str], verb: str = "sign", more: Sequence[str] = ()
    ) -> None:
        options = [f"--key={self.key}", "--tlog-upload=false", "--yes"]
        options += [*_tag_format(find_cosign(), verb), *more]
        options += [f"--certificate={self.certificate}"] if self.certificate else []
        password = _password(self.key)
        with step("Signing" if verb == "sign" else "Signing the provenance"):
            result = _run(repository, verb, options, digests, password)
        if result.status:
            raise _failure(result, "sign", "Check that --key is the private key, and COSIGN_PASSWORD.")


@dataclass(frozen=True)
class Trust:
    """Whose signatures count: a public key's, or those of an identity in a certificate."""

    key: str | None = None
    identity: str | None = None
    issuer: str | None = None
    ca: Path | None = None
    """A private CA. Without one, cosign checks an identity against Sigstore's public services."""

    def signed(self, repository: Repository, digests: Sequence[str]) -> set[str]:
        """List those of `digests` that bear a valid signature. cosign stops at the first that does not."""
        if not digests or self._holds(repository, digests):
            return set(digests)
        if len(digests) == 1:
            return set()
        held = repository.in_parallel(lambda digest: self._holds(repository, [digest]), digests)
        return {digest for digest, holds in zip(digests, held, strict=True) if holds}

    def _holds(self, repository: Repository, digests: Sequence[str]) -> bool:
        if self.key:
            options = [f"--key={self.key}", "--insecure-ignore-tlog"]
        else:
            options = [f"--certificate-identity={self.identity}", f"--certificate-oidc-issuer={self.issuer}"]
        if self.ca:
            options += [f"--certificate-chain={self.ca}", "--insecure-ignore-tlog", "--insecure-ignore-sct"]
        # cosign picks one format for all, and would take bundles if the first digest had any.
        if self.ca or _signatures(repository, digests[0]):
            options += _tag_format(find_cosign(), "verify")
        result = _run(repository, "verify", options, digests)
        if result.status and not any(words in result.stderr for words in _REJECTIONS):
            raise _failure(result, "check the signatures", "Check that --key is the public key.")
        return result.status == 0

    def __str__(self) -> str:
        return f"the key {self.key}" if self.key else f"{self.identity} ({self.issuer})"


def find_signer(key: str | None, certificate: Path | None) -> Signer:
    key = key or os.environ.get("COSIGN_KEY")
    if not key:
        raise BadInput(
            "--sign needs a key", "Pass --key, or set COSIGN_KEY. `cosign generate-key-pair` makes one."
        )
    _require_files(key, certificate)
    return Signer(key, certificate)


def find_trust(key: str | None, identity: str | None, issuer: str | None, ca: Path | None) -> Trust | None:
    """Turn the options into whom to trust.

    An empty value is an error, lest an unset shell variable turn the check off.
    """
    if all(value is None for value in (key, identity, issuer, ca)):
        return None
    by_key = key and not (identity or issuer or ca)
    if not by_key and not (identity and issuer and not key):
        raise BadInput("cannot tell whom to trust", "Pass --key, or both --identity and --issuer.")
    _require_files(key, ca)
    return Trust(key, identity, issuer, ca)


def _require_files(*files: str | Path | None) -> None:
    for file in files:
        if file and "://" not in str(file) and not os.path.isfile(file):
            # Never repeated: it may be the key itself, plain or in base64, pasted in place of its name.
            shown = "the value given" if re.search(r"\n|PRIVATE KEY|[A-Za-z0-9+=]{64}", str(file)) else file
            raise BadInput(f"{shown} is not a file", "`cosign generate-key-pair` makes a key.")


def _password(key: str) -> str:
    """Ask for the key's password here, because cosign's own prompt would be captured with its output."""
    if "COSIGN_PASSWORD" in os.environ or not (sys.stdin.isatty() and Path(key).is_file()):
        return os.environ.get("COSIGN_PASSWORD", "")
    return _ask(f"Password for {key}: ")


@cache
def find_cosign() -> str:
    return shutil.which("cosign") or str(conda_environment("cosign", [_CONDA_SPEC]) / "bin" / "cosign")


@cache
def _tag_format(cosign: str, verb: str) -> list[str]:
    """Return the options that select the tag format. Each is tried, as cosign 3.1's help hides them."""
    options = (f"{flag}=false" for flag in _LEGACY_FLAGS)
    return [it for it in options if not process.run([cosign, verb, it, "--help"]).status]


def _signature_tag(digest: str, kind: str = "sig") -> str:
    return f"{digest.replace(':', '-')}.{kind}"


def _signatures(repository: Repository, digest: str) -> str | None:
    return repository.get_digest(_signature_tag(digest))


def _run(
    repository: Repository, verb: str, options: list[str], digests: Sequence[str], password: str = ""
) -> process.Outcome:
    plain = ["--allow-http-registry"] if repository.session.scheme == "http" else []
    references = [str(repository.reference.with_digest(digest)) for digest in digests]
    with secret_dir() as folder:
        own = tool_environment(repository.reference, folder) | {"COSIGN_PASSWORD": password}
        result = process.run([find_cosign(), verb, *options, *plain, *references], env=os.environ | own)
    if result.status and re.search("TOOMANYREQUESTS|429 Too Many Requests", result.stderr):
        raise repository.session.rate_limited("429, to cosign")
    return result


def _failure(result: process.Outcome, doing: str, key_remedy: str) -> ImgbuildError:
    cause = result.stderr.rpartition("error during command execution: ")[2]
    cause = re.sub(r"^signing \[.*?\]: ", "", " ".join(cause.split()))[-500:]
    message = f"cosign could not {doing}: {cause or f'exit status {result.status}'}"
    if re.search(r"(reading|loading|public) key|getting signer", cause):
        return BadInput(message, key_remedy)
    if re.search("immutab|TAG_INVALID", cause):
        return SurroundingsError(message, MOVING_TAGS)
    return SurroundingsError(message, "Run the command again when the registry is back.")
