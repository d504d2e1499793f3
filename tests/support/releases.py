"""The gate's inputs, with no build and no GPU: images composed in the cache, and receipts as fixtures."""

import io
import itertools
import json
import os
import tarfile
from datetime import UTC, datetime, timedelta

from imgbuild.build.built import note_built
from imgbuild.image.recipe import Recipe
from imgbuild.lock import Base, CondaPackage, Lock, Stack, Wheel, write_lock
from imgbuild.oci.reference import image_tag
from imgbuild.oci.store import Store
from imgbuild.probe.gate import store_receipt
from imgbuild.probe.model import Receipt
from imgbuild.spec.loading import load_spec

CARDS = {"sm_80": "A100", "sm_86": "A10G", "sm_90": "H100"}
CODE = {"sm_60": "unsupported", "sm_80": "native", "sm_86": "native", "sm_90": "native", "sm_120": "ptx"}
_seconds = itertools.count()


def _wheel(name, version, role):
    filename = f"{name.replace('-', '_')}-{version}-py3-none-any.whl"
    return Wheel(name=name, version=version, filename=filename, size=9, sha256="a" * 64, role=role)


STACK = Stack(
    cuda="12.1.1",
    cudnn="8.9.2.26",
    python="3.11",
    wheels=(_wheel("nvidia-cudnn-cu12", "8.9.2.26", "cudnn"), _wheel("torch", "2.3.1+cu121", "framework")),
    conda=(
        CondaPackage(
            name="cuda-nvcc-tools",
            version="12.1.105",
            filename="cuda-nvcc-tools-12.1.105-h0_0.conda",
            size=9,
            sha256="b" * 64,
            role="nvcc",
            build="h0_0",
            subdir="linux-64",
            license="LicenseRef-NVIDIA-End-User-License-Agreement",
        ),
    ),
    driver="525.60.13",
    ptx_driver="530.30.02",
    gpus=("sm_80", "sm_86", "sm_90"),
)
INVENTORY = {
    "wheels": [
        {"name": "nvidia_cudnn_cu12", "version": "8.9.2.26", "license": "NVIDIA Proprietary Software"},
        {"name": "torch", "version": "2.3.1+cu121", "license": "BSD-3-Clause"},
        {"name": "pip", "version": "24.0", "license": "MIT OR Apache-2.0"},
    ],
    "os": [
        {
            "name": "libc6",
            "version": "2.36-9",
            "architecture": "amd64",
            "source": "glibc",
            "license": "LGPL-2.1+",
        },
        {"name": "libstdc++6", "version": "1:12.2", "architecture": "amd64", "source": "", "license": ""},
    ],
    "distro": {"id": "debian", "version": "12"},
}


def compose_image(
    name="demo", platform="linux/amd64", *, tested_on=(), flavor="runtime", size=1000, tag=None, spec=None
):
    """A new image each time, tagged in the cache as a build would leave it.

    It has a record of the inputs of `spec`, a path, which gets a lock. The default is images/NAME.yaml,
    and False leaves the record out.
    """
    if spec is None and os.path.exists(f"images/{name}.yaml"):
        spec = f"images/{name}.yaml"
    base = Base(reference="debian:bookworm-slim", distro="debian", glibc="2.36", apt=True)
    spec = spec and load_spec(str(spec))
    platforms = spec.all_platforms if spec else [platform]
    lock = Lock(spec_digest="0", base=base, platforms=dict.fromkeys(platforms, STACK))
    summary = STACK.model_dump(include={"cuda", "cudnn", "python", "driver"})
    summary |= {"name": name, "flavor": flavor, "tested_on": list(tested_on)}
    summary["packages"] = {wheel.name: wheel.version for wheel in STACK.wheels}
    wiring = {
        "opt/imgbuild/stack.json": json.dumps(summary).encode(),
        "opt/imgbuild/lock.json": lock.model_dump_json().encode(),
        "opt/imgbuild/inventory.json": json.dumps(INVENTORY).encode(),
    }
    store = Store()
    layers = [store.put_tar([_tar(files)]) for files in ({"library": os.urandom(size)}, wiring)]
    settings = {"os": "linux", "architecture": platform.split("/")[1], "created": "2026-01-01T00:00:00Z"}
    config = {}
    if spec:
        write_lock(spec.lock_path, lock)
        config["Labels"] = Recipe(spec, lock, platform).own_labels
    image = store.put_image({**settings, "config": config}, layers)
    if spec:
        note_built(store, spec, image)
    store.tag(tag or image_tag(name, platform), image)
    return image


def make_receipt(image_id, gpu=None, *, failed=None):
    """Newer than every one before it. `failed` is the ID of a check that fails."""
    ids = ["load.cudnn", *(["gpu.driver", "gpu.kernel"] if gpu else [])]
    return Receipt(
        image_id=image_id,
        probe_version="tests",
        created=datetime(2026, 1, 1, tzinfo=UTC) + timedelta(seconds=next(_seconds)),
        status="failed" if failed else "passed",
        gpu="not-run" if not gpu else "failed" if failed == "gpu.kernel" else "passed",
        gpus=[{"name": CARDS[gpu], "architecture": gpu}] if gpu else [],
        facts={"gpus": CODE},
        checks=[{"id": id, "status": "failed" if id == failed else "passed", "summary": id} for id in ids],
    )


def prove(image, gpu=None, *, failed=None):
    store_receipt(make_receipt(image.id, gpu, failed=failed))
    return image


def _tar(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for path, data in files.items():
            member = tarfile.TarInfo(path)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()
