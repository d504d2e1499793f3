"""A spec's `conda`, against channels and an index of tiny packages."""

import json

import pytest

from imgbuild.context import Context
from imgbuild.errors import BadInput
from imgbuild.fetch.digest import spec_digest
from imgbuild.lock import read_lock
from imgbuild.solve.pins import Upgrade, lock_status
from imgbuild.solve.update import ensure_lock, update_locks
from support.solving import LINUX, stack_of
from support.wheels import make_wheel

SMALL = "cuda: 12.1 | cudnn: none | libraries: [] | "
FOR_CUDA_12 = ["cuda-version >=12.0,<13", "libcublas >=12.0.1,<13.0a0"]


def builds(stack):
    return {it.name: f"{it.version} {it.build}" for it in stack.conda}


def add_real_cuda(channels, *minors):
    """What the image's own wheels must take the place of."""
    for minor in minors:
        channels.add("cuda-version", minor, files={}, subdir="noarch")
        channels.add("libcublas", f"{minor}.9", [f"cuda-version {minor}.*"], {"lib/libcublas.so.12": "x"})


@pytest.mark.parametrize(
    ("entry", "said"),
    [
        ("hmmer kalign", "is not one conda package"),
        ("'hmmer=='", "is not a conda package"),
        ("'https://me:hush@host.example/own::hmmer'", "goes by its name"),
        ("'./own::hmmer'", "goes by its name"),
    ],
)
def test_a_bad_entry_is_explained(write, entry, said):
    with pytest.raises(BadInput, match=said) as caught:
        write(f"conda: [{entry}]")
    assert "hush" not in str(caught.value)


def test_a_child_replaces_an_entry_and_spelling_does_not_count(write):
    write("conda: [hmmer=3.3, aria2]", "parent")
    child = write("extends: parent.yaml | conda: [HMMER>=3.4,<4]")
    assert child.conda == ("aria2", "HMMER>=3.4,<4")
    assert spec_digest(child) == spec_digest(write("conda: ['hmmer >=3.4, <4', aria2]"))
    assert spec_digest(child) != spec_digest(write("conda: [hmmer>=3.4, aria2]"))


def test_python_and_its_packages_are_there_once(tiny, channels, solve):
    for version in ("1.0", "2.0", "3.0"):
        make_wheel(tiny.folder, "arrays", version)
        channels.module("py-arrays", version, ["libmath"], project="arrays")
    channels.add("libmath")
    # The index's project of this name is a stranger's.
    make_wheel(tiny.folder, "helper", "0.0.1")
    channels.module("helper", "4.0", noarch="python")
    make_wheel(tiny.folder, "declared", "1.0")
    channels.module("sim", "8.0", ["py-arrays >=1,<3.0a0", "helper"], requires=["declared"])
    channels.add("sim", "9.0", ["python >=3.12"])
    make_wheel(tiny.folder, "plugin", requires=["sim>=8"])

    stack = solve(f"{SMALL}packages: [plugin] | conda: [sim]")
    assert builds(stack) == {"helper": "4.0 0", "sim": "8.0 0"}
    assert [(it.named, it.provides) for it in stack.conda] == [
        (False, (("helper", "4.0"),)),
        (True, (("sim", "8.0"),)),
    ]
    wheels = {name: it for name, it in stack.packages.items() if not name.startswith("nvidia")}
    assert wheels == {"arrays": "2.0", "declared": "1.0", "plugin": "1.0"}


@pytest.mark.extended
def test_an_older_build_is_taken_for_a_pinned_wheel(tiny, channels, solve, refuse):
    for version in ("0.5", "1.0", "2.0"):
        make_wheel(tiny.folder, "arrays", version)
        channels.module("arrays", version)
    channels.module("sim", "1.0", ["arrays >=1"])
    channels.module("sim", "2.0", ["arrays >=2"])
    assert "arrays" in refuse(f"{SMALL}packages: [arrays==0.5] | conda: [sim]")
    assert builds(solve(f"{SMALL}packages: [arrays==1.0] | conda: [sim]")) == {"sim": "1.0 0"}


def test_a_build_for_the_images_cuda_wins_and_uses_its_wheels(tiny, channels, solve):
    add_real_cuda(channels, "12.1", "13.0")
    channels.add("sim", "3.0", build="cpu")
    channels.add("sim", "2.0", ["cuda-version >=13", "libcublas >=13"], build="cuda130")
    channels.add("sim", "2.0", FOR_CUDA_12, build="cuda120")
    stack = solve(f"{SMALL}conda: [sim]")
    assert builds(stack) == {"sim": "2.0 cuda120"}
    assert stack.packages == {"nvidia-cuda-runtime-cu12": "12.1.105", "nvidia-cublas-cu12": "12.1.105"}
    assert builds(solve(f"{SMALL}conda: [sim * cpu]")) == {"sim": "3.0 cpu"}


@pytest.mark.extended
def test_a_build_for_the_cpu_is_not_silent(tiny, channels, solve, capsys):
    channels.add("sim", "2.0", build="cpu")
    channels.add("sim", "2.0", ["cuda-version >=13"], build="cuda130")
    assert builds(solve(f"{SMALL}conda: [sim]")) == {"sim": "2.0 cpu"}
    assert "sim is built for the CPU alone" in capsys.readouterr().err


@pytest.mark.extended
def test_cuda_follows_a_package_unless_the_spec_names_one(tiny, channels, solve, refuse):
    requires = ["nvidia-cuda-runtime-cu12==12.6.77.*; extra == 'cudart'"]
    make_wheel(tiny.folder, "cuda-toolkit", "12.6.3", requires=requires)
    make_wheel(tiny.folder, "nvidia-cuda-runtime-cu12", "12.6.77", tag=LINUX)
    add_real_cuda(channels, "12.1", "12.6")
    channels.add("new", depends=["cuda-version >=12.6,<13"])
    channels.add("old", depends=["cuda-version 12.1.*"])
    message = refuse(f"{SMALL}conda: [new]")
    assert "CUDA 12.1" in message
    assert message.endswith("This resolves:\n  cuda: 12.6")
    assert solve("cudnn: none | libraries: [] | conda: [old]").cuda == "12.1.1"


@pytest.mark.parametrize(
    ("entry", "said"),
    [
        ("cudnn", "second copy of what the image has"),
        ("python=3.12", "second copy of what the image has"),
        ("absent", "conda-forge has no absent for linux/amd64"),
        ("pytorch", "Move it to `packages`, as torch"),
        ("scatter", "compiled against conda's torch"),
        ("jit", "needs libcublas-dev, which would be a second copy of CUDA"),
    ],
)
def test_a_second_stack_is_refused(tiny, channels, refuse, entry, said):
    channels.module("pytorch", "2.0", project="torch")
    channels.module("scatter", depends=["pytorch"])
    channels.add("libcublas-dev")
    channels.add("jit", depends=["libcublas-dev"])
    assert said in refuse(f"{SMALL}conda: [{entry}]")


@pytest.mark.extended
def test_pins_are_kept_until_they_are_upgraded(tiny, channels, write):
    def versions(spec, **upgrade):
        [(_, outcome)] = update_locks([spec], Upgrade(**upgrade), Context())
        return {it.name: it.version for it in stack_of(outcome.lock).conda}

    for name in ("one_tool", "two", "three"):
        channels.add(name, "1")
    parent = write(f"{SMALL}conda: [one_tool, two]", "parent")
    ensure_lock(parent)
    for name in ("one_tool", "two", "three"):
        channels.add(name, "2")
    child = write("extends: parent.yaml | conda: [three]")
    assert versions(child) == {"one_tool": "1", "two": "1", "three": "2"}
    assert versions(parent, packages=("one_tool",)) == {"one_tool": "2", "two": "1"}
    assert lock_status(child).state == "parent-moved"
    assert versions(child) == {"one_tool": "2", "two": "1", "three": "2"}
    assert versions(parent, everything=True) == {"one_tool": "2", "two": "2"}
    assert lock_status(write(f"{SMALL}conda: [two]", "parent")).state == "stale"


@pytest.mark.extended
def test_each_platform_gets_its_own_files_and_channels_go_by_name(tiny, channels, write):
    make_wheel(tiny.folder, "nvidia-cuda-runtime-cu12", "12.1.105", tag="py3-none-manylinux_2_17_aarch64")
    for subdir in ("linux-64", "linux-aarch64"):
        channels.add("tool", "9", subdir=subdir)
        channels.add("tool", "1", subdir=subdir, channel="acme")
        channels.add("align", depends=["tool"], subdir=subdir, channel="bio")
    channels.configure("defaults", f"{channels.alias}/acme")
    spec = write(f"{SMALL}platforms: [linux/amd64, linux/arm64] | conda: ['bio::align']")
    ensure_lock(spec)
    stacks = read_lock(spec.lock_path).platforms.values()
    assert [(it.channel, it.name, it.subdir) for stack in stacks for it in stack.conda] == [
        (channel, name, subdir)
        for subdir in ("linux-64", "linux-aarch64")
        for channel, name in (("bio", "align"), ("acme", "tool"))
    ]
    assert "127.0.0.1" not in json.dumps(json.loads(spec.lock_path.read_text()))
