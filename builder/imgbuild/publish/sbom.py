"""A CycloneDX bill of materials. The same image always gives the same bytes."""

import json
import uuid
from collections.abc import Iterator, Sequence

from cyclonedx.contrib.license.factories import LicenseFactory
from cyclonedx.model import HashAlgorithm, HashType, Property
from cyclonedx.model.bom import Bom
from cyclonedx.model.component import Commit, Component, ComponentType, Pedigree
from cyclonedx.output.json import JsonV1Dot6
from packageurl import PackageURL
from packaging.utils import canonicalize_name, canonicalize_version
from pydantic import BaseModel

import imgbuild
from imgbuild.host.files import canonical_json
from imgbuild.lock import Model, Source, Stack
from imgbuild.oci.model import Image
from imgbuild.oci.reference import Reference
from imgbuild.publish.references import model_purl
from imgbuild.spec.model import Pin

_LONGEST_LICENCE = 200
"""Some wheels put a whole licence text in the field that should name it."""


class _Installed(BaseModel):
    name: str
    version: str
    license: str | None = None
    architecture: str = ""
    source: str | None = None
    sha256: str | None = None


class _Binary(BaseModel):
    path: str
    sha256: str


class _Distro(BaseModel):
    id: str
    version: str | None = None


class InstalledPackages(BaseModel):
    """What the build found in the image at its end."""

    wheels: list[_Installed]
    os: list[_Installed]
    distro: _Distro
    binaries: list[_Binary] = []
    """In a child image, the programs and libraries that no package owns."""


def make_sbom(
    name: str,
    image: Image,
    stack: Stack,
    inventory: InstalledPackages,
    models: Sequence[Model] = (),
    parent: Pin | None = None,
) -> bytes:
    bom = Bom(serial_number=uuid.uuid5(uuid.NAMESPACE_URL, image.id))
    bom.metadata.tools.components.add(
        Component(
            name="imgbuild", version=imgbuild.__version__, type=ComponentType.APPLICATION, bom_ref="tool"
        )
    )
    root = Component(
        name=name,
        version=image.id,
        type=ComponentType.CONTAINER,
        bom_ref=image.id,
        properties=[Property(name="imgbuild:platform", value=image.platform)],
    )
    if parent:
        root.pedigree = Pedigree(ancestors=[_parent(parent)])
    bom.metadata.component = root
    distro = inventory.distro
    system = Component(
        name=distro.id, version=distro.version, type=ComponentType.OPERATING_SYSTEM, bom_ref="os"
    )
    packages = (*_os_packages(inventory), *_wheels(stack, inventory), *_conda_packages(stack))
    components = [system, *{str(package.purl): package for package in packages}.values()]
    components += [*map(_binary, inventory.binaries), *map(_model, models)]
    bom.components.update(components)
    bom.register_dependency(root, components)

    document = json.loads(JsonV1Dot6(bom).output_as_string())
    del document["metadata"]["timestamp"]  # the library's is the time of this call
    if created := image.settings.get("created"):
        document["metadata"]["timestamp"] = created
    return canonical_json(document)


def _os_packages(inventory: InstalledPackages) -> Iterator[Component]:
    distro = inventory.distro
    release = f"{distro.id}-{distro.version}" if distro.version else distro.id
    for package in inventory.os:
        # Scanners match advisories by the source package.
        source = (package.source or "").replace(" (", "@").removesuffix(")")
        qualifiers = {"arch": package.architecture, "distro": release, "upstream": source}
        purl = PackageURL("deb", distro.id, package.name, package.version, qualifiers)
        yield _component(purl, package.sha256, package.license)


def _wheels(stack: Stack, inventory: InstalledPackages) -> Iterator[Component]:
    """List the installed wheels.

    What is installed decides. A wheel that a fork's own step added has no hash, as no lock pinned it.
    """
    locked = {
        (canonicalize_name(wheel.name), canonicalize_version(wheel.version)): wheel for wheel in stack.wheels
    }
    built = {source.name: source for source in stack.sources}
    for package in inventory.wheels:
        name = canonicalize_name(package.name)
        public = canonicalize_version(package.version.partition("+")[0])
        if (source := built.get(name)) and canonicalize_version(source.version.partition("+")[0]) == public:
            yield _built(PackageURL("pypi", None, name, package.version), package.license, source, stack)
            continue
        wheel = locked.get((name, canonicalize_version(package.version)))
        component = _component(
            PackageURL("pypi", None, name, package.version), wheel.sha256 if wheel else None, package.license
        )
        component.properties.add(
            Property(name="imgbuild:source", value=wheel.source if wheel else "unlocked")
        )
        if wheel:
            component.properties.add(Property(name="imgbuild:file", value=wheel.filename))
        yield component


def _built(purl: PackageURL, licence: str | None, source: Source, stack: Stack) -> Component:
    """Describe a package that was built from source. Its ancestor is the archive or the commit."""
    component = _component(purl, None, licence)
    ancestor = Component(
        name=source.name,
        version=source.version,
        type=ComponentType.FILE,
        bom_ref=f"{purl}#source",
        hashes=[HashType(alg=HashAlgorithm.SHA_256, content=source.sha256)],
    )
    component.pedigree = Pedigree(
        ancestors=[ancestor], commits=[Commit(uid=source.commit)] if source.commit else []
    )
    tools = [
        *(it for it in stack.wheels if it.name in source.shares),
        *source.requires,
        *source.built_requires,
    ]
    nvcc = (
        it for it in (*stack.conda, *stack.build_conda) if it.role == "nvcc" and source.compiler == "cuda"
    )
    facts = [("source", "built"), ("built-from", source.kind), ("file", source.filename)]
    facts += [("built-for", gpu) for gpu in source.gpus]
    facts += [("built-with", f"{it.name}=={it.version} sha256:{it.sha256}") for it in (*tools, *nvcc)]
    facts += [("built-with", name) for name in source.system]
    component.properties.update(Property(name=f"imgbuild:{name}", value=value) for name, value in facts)
    return component


def _parent(pin: Pin) -> Component:
    reference = Reference.parse(pin.reference)
    qualifiers = {"repository_url": reference.name, **({"tag": reference.tag} if reference.tag else {})}
    purl = PackageURL("oci", None, reference.repository.rpartition("/")[2], pin.digest, qualifiers)
    name = pin.reference.partition("@")[0]
    return Component(name=name, version=pin.digest, type=ComponentType.CONTAINER, purl=purl, bom_ref="parent")


def _binary(binary: _Binary) -> Component:
    hashes = [HashType(alg=HashAlgorithm.SHA_256, content=binary.sha256)]
    return Component(name=binary.path, type=ComponentType.FILE, bom_ref=f"file:{binary.path}", hashes=hashes)


def _model(model: Model) -> Component:
    component = _component(model_purl(model), None if model.commit else model.version, model.license)
    component.name, component.type = model.name, ComponentType.MACHINE_LEARNING_MODEL
    component.bom_ref.value = f"model:{model.name}"
    component.properties.update(
        Property(name="imgbuild:file", value=f"{it.path} sha256:{it.sha256}") for it in model.files
    )
    return component


def _conda_packages(stack: Stack) -> Iterator[Component]:
    for package in stack.conda:
        kind = "conda" if package.filename.endswith(".conda") else "tar.bz2"
        qualifiers = {
            "build": package.build,
            "channel": package.channel or "conda-forge",
            "subdir": package.subdir,
            "type": kind,
        }
        yield _component(
            PackageURL("conda", None, package.name, package.version, qualifiers),
            package.sha256,
            package.license,
        )


def _component(purl: PackageURL, sha256: str | None, licence: str | None) -> Component:
    named = (licence or "").strip().partition("\n")[0][:_LONGEST_LICENCE]
    return Component(
        name=purl.name,
        version=purl.version,
        purl=purl,
        bom_ref=str(purl),
        hashes=[HashType(alg=HashAlgorithm.SHA_256, content=sha256)] if sha256 else [],
        licenses=[LicenseFactory().make_from_string(named)] if named else [],
    )
