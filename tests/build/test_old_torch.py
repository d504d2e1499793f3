"""Real releases of torch 1, on the Pythons of their time. Each takes gigabytes, so CI leaves these out."""

import json

import pytest

pytestmark = [pytest.mark.engine, pytest.mark.extended, pytest.mark.timeout(3600)]

TRAIN = """
import torch, torchvision
from torch.utils import cpp_extension
from torch.utils.tensorboard import SummaryWriter

torch.manual_seed(0)
model, images = torchvision.models.resnet18(num_classes=2), torch.rand(4, 3, 32, 32)
optimiser, losses = torch.optim.SGD(model.parameters(), 0.01), []
for _ in range(4):
    optimiser.zero_grad()
    loss = torch.nn.functional.cross_entropy(model(images), torch.tensor([0, 1, 0, 1]))
    loss.backward()
    optimiser.step()
    losses.append(loss.item())
assert losses[-1] < losses[0], losses
assert torchvision.ops.nms(torch.tensor([[0.0, 0, 2, 2]] * 2), torch.tensor([1.0, 0.5]), 0.5).tolist() == [0]
with SummaryWriter("/tmp/log") as writer:
    writer.add_image("first", images[0].numpy())
"""


def built(project, text):
    project.spec("old", text)
    result = json.loads(project("build", "old", "--json").stdout)
    assert not [check for check in result["checks"] if check["status"] in ("failed", "warning")]
    project("run", "old", "--", "python", "-c", TRAIN)
    served = [gpu for gpu, code in result["facts"]["gpus"].items() if code != "unsupported"]
    return result, " ".join(served)


def test_torch_1_11_is_its_images_one_cuda(project):
    packages = "[torch==1.11.0, torchvision, torchaudio, torchtext, tensorboard]"
    result, served = built(project, f"cuda: 10.2\npython: 3.8\npackages: {packages}")
    facts = result["facts"]
    assert (facts["cuda"], facts["cudnn"], facts["driver"]) == ("10.2", "7.6.5", "440.33")
    assert served == "sm_50 sm_52 sm_60 sm_61 sm_70 sm_75"
    assert not [name for name in facts["packages"] if name.startswith("nvidia")]
    assert project.shell("old", "echo $NVIDIA_REQUIRE_CUDA").strip() == "cuda>=10.2"
    # An extension that links to the CUDA runtime gets torch's copy.
    script = "import torch, ctypes, os; ctypes.CDLL('libcudart.so.10.2', os.RTLD_NOLOAD)"
    project("run", "old", "--", "python", "-c", script)


def test_torch_1_13_takes_nvidias_wheels(project):
    text = "cuda: 11.7\nlibraries: []\npython: 3.9\npackages: [torch==1.13.1, torchvision, tensorboard]"
    result, served = built(project, text)
    assert (result["facts"]["cuda"], result["facts"]["cudnn"]) == ("11.7.1", "8.5.0.96")
    assert served == "sm_50 sm_52 sm_60 sm_61 sm_70 sm_75 sm_80 sm_86"
