"""--gpus, and a hand-over that fails."""

import pytest

from imgbuild.engine import gpus
from imgbuild.engine.docker_run import gpu_request
from imgbuild.engine.failures import engine_error
from imgbuild.errors import BadInput


@pytest.mark.parametrize(
    ("flag", "variables", "devices"),
    [
        (None, {}, None),
        ("none", {"IMGBUILD_GPUS": "all"}, ()),
        ('"device=0, 2"', {}, ("0", "2")),
        (None, {"IMGBUILD_GPUS": "MIG-ab-12,0:1", "CUDA_VISIBLE_DEVICES": "3"}, ("MIG-ab-12", "0:1")),
        (None, {"CUDA_VISIBLE_DEVICES": "3,-1,4"}, ("3",)),
        (None, {"CUDA_VISIBLE_DEVICES": ""}, ()),
    ],
)
def test_the_choice(monkeypatch, flag, variables, devices):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert gpus.chosen_gpus(flag) == devices


@pytest.mark.parametrize("text", ["", "first", "0,all", "0 --privileged"])
def test_what_names_no_gpu(text):
    with pytest.raises(BadInput, match="nvidia-smi -L"):
        gpus.chosen_gpus(text)


def test_docker_is_asked_for_a_cdi_device_by_name_if_it_lists_one():
    listing = {"DiscoveredDevices": [{"ID": "nvidia.com/gpu=all"}]}
    assert gpus.docker_arguments(listing, gpus.ALL) == ["--device=nvidia.com/gpu=all"]
    assert gpus.docker_arguments({}, ("0", "2")) == ['--gpus="device=0,2"']
    request = gpu_request(("1",), cdi=True)
    assert (request["Driver"], request["DeviceIDs"]) == ("cdi", ["nvidia.com/gpu=1"])


@pytest.mark.parametrize(
    ("output", "remedy"),
    [
        ("nvidia-container-cli: requirement error: unsatisfied condition: cuda>=13.0", "Upgrade the driver"),
        ("setting up CDI devices: unresolvable CDI devices nvidia.com/gpu=all", "Podman 4 reads"),
    ],
)
def test_each_refusal_has_its_own_remedy(output, remedy):
    assert remedy in engine_error("running it", output).remedy
