"""Publishes what was proven, and checks what was published."""

from imgbuild.probe.gate import Proof, weigh
from imgbuild.publish.caching import RegistryCache
from imgbuild.publish.evidence import Evidence, remote_evidence, stored_receipts
from imgbuild.publish.fetching import probe_reference, pull_release
from imgbuild.publish.fit import Host, find_host
from imgbuild.publish.names import find_digest, find_reference, find_repository, frameworks
from imgbuild.publish.releasing import Options, Publication, publish_specs
from imgbuild.publish.signing import Signer, Trust, find_signer, find_trust
from imgbuild.publish.verifying import Verdict, verify_reference

__all__ = [
    "Evidence",
    "Host",
    "Options",
    "Proof",
    "Publication",
    "RegistryCache",
    "Signer",
    "Trust",
    "Verdict",
    "find_digest",
    "find_host",
    "find_reference",
    "find_repository",
    "find_signer",
    "find_trust",
    "frameworks",
    "probe_reference",
    "publish_specs",
    "pull_release",
    "remote_evidence",
    "stored_receipts",
    "verify_reference",
    "weigh",
]
