"""Image references, read as Docker reads them, and the tags that imgbuild gives."""

import re
from dataclasses import dataclass, replace

from imgbuild.errors import BadInput
from imgbuild.host.platforms import AMD64, PLATFORMS

HUB = "docker.io"
MAX_TAG = 128

_LABEL = r"[A-Za-z0-9](?:[A-Za-z0-9-]*[A-Za-z0-9])?"
_HOST = re.compile(rf"(?:{_LABEL}(?:\.{_LABEL})*|\[[0-9A-Fa-f:]+\])(?::(?P<port>[0-9]{{1,5}}))?")
_COMPONENT = re.compile(r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*")
TAG = re.compile(rf"[A-Za-z0-9_][A-Za-z0-9_.-]{{0,{MAX_TAG - 1}}}")
DIGEST = re.compile(r"sha256:[0-9a-f]{64}")


@dataclass(frozen=True)
class Reference:
    registry: str
    repository: str
    tag: str | None = None
    digest: str | None = None

    @staticmethod
    def parse(text: str) -> "Reference":
        """Parse a reference.

        `debian` is docker.io/library/debian. A missing tag stays None; `target` supplies `latest`.
        """
        if "://" in text or re.match(r"[^/]*@[^/]*/", text):
            # The text may hold a password, so it is not repeated.
            raise BadInput(
                "an image reference takes no scheme and no login",
                "Write REGISTRY/REPOSITORY[:TAG], and log in with `docker login`.",
            )
        name, at, digest = text.partition("@")
        tag = None
        if ":" in name.rpartition("/")[2]:
            name, _, tag = name.rpartition(":")
        first, slash, rest = name.partition("/")
        is_host = slash and ("." in first or ":" in first or first == "localhost" or first != first.lower())
        registry, repository = (first, rest) if is_host else (HUB, name)
        if registry in (HUB, "index.docker.io"):
            registry = HUB
            repository = repository if "/" in repository else f"library/{repository}"
        reference = Reference(registry, repository, tag, digest if at else None)
        if fault := reference._fault():
            raise BadInput(
                f"{text!r} is not an image reference: {fault}",
                "Write REGISTRY/REPOSITORY[:TAG][@sha256:DIGEST], such as ghcr.io/acme/gpu:speech.",
            )
        return reference

    @property
    def name(self) -> str:
        return f"{self.registry}/{self.repository}"

    @property
    def target(self) -> str:
        """What to ask the registry for."""
        return self.digest or self.tag or "latest"

    def with_tag(self, tag: str) -> "Reference":
        return Reference.parse(f"{self.name}:{tag}")

    def with_digest(self, digest: str) -> "Reference":
        return replace(self, tag=None, digest=digest)

    def __str__(self) -> str:
        return self.name + (f":{self.tag}" if self.tag else "") + (f"@{self.digest}" if self.digest else "")

    def _fault(self) -> str | None:
        host = _HOST.fullmatch(self.registry)
        if not host or not 0 < int(host["port"] or 1) < 65536:
            return f"{self.registry!r} is not a host name with an optional port"
        if not all(_COMPONENT.fullmatch(part) for part in self.repository.split("/")):
            return "a repository is lower-case letters and digits, joined by . _ - or /"
        if len(self.repository) > 255:
            return "the repository is longer than 255 characters"
        if self.tag is not None and not TAG.fullmatch(self.tag):
            return f"a tag is 1 to {MAX_TAG} letters, digits, _ . or -, and starts with neither . nor -"
        if self.digest is not None and not DIGEST.fullmatch(self.digest):
            return "a digest is sha256: and 64 lower-case hex digits"
        return None


def image_tag(name: str, platform: str | None = None) -> str:
    """Name a spec's image. Without `localhost/`, a child's FROM could pull a stranger's image."""
    suffix = f"-{platform.split('/')[1]}" if platform and platform != AMD64.name else ""
    return f"localhost/imgbuild/{name}:latest{suffix}"


def image_tags(name: str) -> list[str]:
    """Return the image's tag for each platform."""
    return [image_tag(name, platform) for platform in PLATFORMS]


def is_image_tag(tag: str) -> bool:
    return tag in image_tags(tag.rpartition("/")[2].partition(":")[0])


def candidate_tag(name: str) -> str:
    """Name a staged image. No image's name starts with an underscore, so this is never a release's tag."""
    return f"_candidate-{name}"[:MAX_TAG]
