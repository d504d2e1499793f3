"""Real packages built from source. Each takes minutes and gigabytes, so CI leaves these out."""

import json
import tomllib

import pytest

from imgbuild.oci.store import Store
from support.cli import ROOT
from support.images import architectures_in

pytestmark = [pytest.mark.engine, pytest.mark.extended, pytest.mark.timeout(3600)]

STACKS = tomllib.loads((ROOT / "scripts/stacks.toml").read_text())


@pytest.mark.parametrize(
    ("name", "binaries"),
    [
        ("torchsort-and-scatter", ["torchsort/isotonic_cuda", "torch_scatter/_scatter_cuda"]),
        ("deepspeed-prebuilt", ["deepspeed/ops/adam/fused_adam_op"]),
        ("openai-whisper", []),
    ],
)
def test_it_builds_works_and_has_code_for_the_h100(project, tmp_path, name, binaries):
    project.spec(name, STACKS[name]["spec"].replace(" | ", "\n"))
    image = Store().get(json.loads(project("build", name, "--json").stdout)["image"])
    project("run", name, "--", "python", "-c", STACKS[name]["use"])
    for stem in binaries:
        path = project.shell(name, f"ls /opt/venv/lib/python/site-packages/{stem}*.so").strip()
        assert architectures_in(image, path, tmp_path) == {90}
