"""--gpus, and a hand-over that fails."""

import os

import pytest

from imgbuild.engine import gpus
from imgbuild.engine.failures import engine_error
from imgbuild.errors import BadInput, SurroundingsError
from imgbuild.host.settings import read_settings
from support.environments import shared_object
from support.sources import write_tree

# nvidia-smi's card 0 (UUID 0000...), its faster card 1 (1111...), and a MIG instance (2222...).
DRIVER = r"""
#include <stdlib.h>
#include <string.h>
static int count, cards[9];
int cuInit(int flags) {
    int by_bus = getenv("CUDA_DEVICE_ORDER") && !strcmp(getenv("CUDA_DEVICE_ORDER"), "PCI_BUS_ID");
    for (char *it = strtok(strdup(getenv("CUDA_VISIBLE_DEVICES")), ","); it; it = strtok(0, ",")) {
        int card = it[0] > '9' ? it[4] - '0' : by_bus || atoi(it) > 1 ? atoi(it) : 1 - atoi(it);
        if (card > 2) break;
        cards[count++] = card;
    }
    return count ? 0 : 100;
}
int cuDeviceGetCount(int *it) { *it = count; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = cards[ordinal]; return 0; }
int cuDeviceGetName(char *name, int size, int device) { strcpy(name, "Double"); return 0; }
int cuDeviceGetUuid(char *uuid, int it) { memset(uuid, it == 2 ? 0x33 : 0x11 * it, 16); return 0; }
int cuDeviceGetUuid_v2(char *uuid, int device) { memset(uuid, 0x11 * device, 16); return 0; }
"""
SLOW, FAST, SLICE, SLICED = (
    f"{kind}-" + "-".join(digit * size for size in (8, 4, 4, 4, 12))
    for kind, digit in (("GPU", "0"), ("GPU", "1"), ("MIG", "2"), ("GPU", "3"))
)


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
    assert gpus.chosen_gpus(flag, read_settings()) == devices


@pytest.mark.parametrize("text", ["", "first", "0,all", "0 --privileged"])
def test_what_names_no_gpu(text):
    with pytest.raises(BadInput, match="nvidia-smi -L"):
        gpus.chosen_gpus(text, read_settings())


def test_docker_is_asked_for_a_cdi_device_by_name_if_it_lists_one():
    listing = {"DiscoveredDevices": [{"ID": "nvidia.com/gpu=all"}]}
    assert gpus.docker_arguments(listing, gpus.ALL) == ["--device=nvidia.com/gpu=all"]
    assert gpus.docker_arguments({}, ("0", "2")) == ['--gpus="device=0,2"']
    assert gpus.docker_arguments(listing, ("1",)) == ["--device=nvidia.com/gpu=1"]


@pytest.mark.parametrize(
    ("output", "remedy"),
    [
        ("nvidia-container-cli: requirement error: unsatisfied condition: cuda>=13.0", "Upgrade the driver"),
        ("setting up CDI devices: unresolvable CDI devices nvidia.com/gpu=all", "Podman 4 reads"),
    ],
)
def test_each_refusal_has_its_own_remedy(output, remedy):
    assert remedy in engine_error("running it", output).remedy


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return shared_object(tmp_path_factory.mktemp("driver") / "libcuda.so.1", DRIVER).parent


@pytest.fixture
def asked(driver, monkeypatch, tmp_path):
    """Gives Podman's arguments for a value of CUDA_VISIBLE_DEVICES."""
    monkeypatch.setenv("LD_LIBRARY_PATH", str(driver), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    monkeypatch.setattr(gpus, "_ROOT", tmp_path)

    def asked(visible, flag=None, local=True):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        arguments = gpus.podman_arguments(gpus.chosen_gpus(flag, read_settings()), local=local)[:-1]
        return [it.removeprefix("--device=nvidia.com/gpu=").removeprefix("--env=") for it in arguments]

    return asked


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        ("0", [FAST]),
        ("1,7,0", [SLOW]),
        ("GPU-11", [FAST]),
        ("2", [SLICE]),
        ("MIG-22", [SLICE]),
        ("2,1", [SLICE, SLOW, "CUDA_VISIBLE_DEVICES=1,0"]),
        ("GPU-00,GPU-11", [SLOW, FAST, f"CUDA_VISIBLE_DEVICES={SLOW},{FAST}"]),
    ],
)
def test_the_driver_says_which_cards_are_visible(asked, visible, expected):
    assert asked(visible) == expected


def test_the_order_is_the_users_and_the_flag_counts_as_nvidia_smi_does(asked, monkeypatch):
    assert asked("1", flag="0") == ["0"]
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert asked("0") == [SLOW]
    assert asked("1,0") == [FAST, SLOW, "CUDA_VISIBLE_DEVICES=1,0", "CUDA_DEVICE_ORDER=PCI_BUS_ID"]
    assert (
        gpus.docker_arguments({}, gpus.chosen_gpus(None, read_settings()), local=True)[0]
        == f'--gpus="device={FAST},{SLOW}"'
    )
    with pytest.raises(SurroundingsError, match="CUDA_VISIBLE_DEVICES=7 names no GPU that works"):
        asked("7")


def test_on_another_host_and_under_wsl_cuda_chooses_in_the_container(asked, tmp_path):
    assert asked("1", local=False) == ["all", "CUDA_VISIBLE_DEVICES=1"]
    write_tree(tmp_path, {"usr/lib/wsl/lib/libcuda.so.1": ""})
    assert asked("1") == ["all", "CUDA_VISIBLE_DEVICES=1"]
    assert asked("", flag="1") == ["all", "CUDA_VISIBLE_DEVICES=1", "CUDA_DEVICE_ORDER=PCI_BUS_ID"]
    assert asked("", flag="all") == ["all"]


def test_a_cdi_file_with_no_uuids_is_asked_by_index(asked, tmp_path, monkeypatch):
    listing = "".join(f"GPU {it}: Double (UUID: {uuid})\n" for it, uuid in enumerate((SLOW, FAST, SLICED)))
    listing += f"  MIG 1g.5gb      Device  0: (UUID: {SLICE})"
    files = {"etc/cdi/nvidia.yaml": "kind: nvidia.com/gpu", "nvidia-smi": f"#!/bin/sh\necho '{listing}'"}
    write_tree(tmp_path, files)
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert (asked("0"), asked("2")) == (["1"], ["2:0"])
