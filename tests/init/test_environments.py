"""environment.yml, against channels and an index of tiny packages."""

import itertools

import pytest
import rattler
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from imgbuild.errors import BadInput
from imgbuild.project.conda_packages import add_conda_specs
from imgbuild.project.environments import find_environment, read_conda
from imgbuild.project.findings import Findings
from imgbuild.project.reading import read_project
from imgbuild.solve.conda_names import as_specifier
from support.sources import write_tree
from support.wheels import make_wheel

pytestmark = pytest.mark.usefixtures("empty_cache")

FOR_39 = "cp39-cp39-manylinux_2_17_x86_64"


def read(folder, text, name="environment.yml", **files):
    found = Findings(write_tree(folder, {name: text, **files}))
    read_conda(found, name)
    return found


def left_out(found):
    return "\n".join(found.left)


def test_a_name_goes_to_the_index_only_if_it_is_the_same_project(folder, index, channels):
    for name in ("libcst", "tables", "graphs", "gpu-sim", "sim-fixer", "plots", "torch"):
        make_wheel(index.folder, name, "2.0")
    make_wheel(index.folder, "namesake", "0.1")
    channels.module("libcst", "2.0")
    channels.module("pytables", "2.0", project="tables")
    channels.add("graphs", "2.0")
    channels.module("namesake", "2.0")
    channels.module("gpu-sim", "2.0", ["libcufft"])
    channels.module("sim-fixer", "2.0", ["gpu-sim"], noarch="python")
    channels.add("plots", "2.0", ["plots-base >=2.0,<2.0.1.0a0"], {})
    channels.module("plots-base", "2.0", project="plots")
    channels.add("libsndfile", "1.2")
    channels.add("own", channel="acme")
    channels.configure("conda-forge", "acme")
    found = read(
        folder,
        "channels: [bioconda]\ndependencies: [libcst >=1, pytables=2, graphs, namesake, gpu-sim, sim-fixer, "
        "plots=2.0, libsndfile=1.1, own, hhsuite, gxx, mkl, 'pytorch::pytorch=2.0']",
    )
    assert found.keys == {
        "packages": ["libcst>=1", "tables==2.0", "plots==2.0", "torch==2.0"],
        "conda": ["graphs", "namesake", "gpu-sim", "sim-fixer", "libsndfile", "acme::own"],
        "apt": ["g++"],
    }
    assert [line.partition(", which ")[0] for line in found.left] == [
        "environment.yml: mkl",
        "environment.yml: the version of libsndfile=1.1",
        "environment.yml: hhsuite",
    ]
    assert "add `bioconda::NAME` to `conda`" in found.left[-1]
    assert not any("bioconda" in path for path, _ in channels.server.requests)


@pytest.mark.parametrize("build", ["", "=h5eee18b_0"])
def test_an_export_keeps_its_pins_and_loses_its_base_libraries(folder, index, channels, build):
    for name, version in (("arrays", "1.5"), ("arrays", "1.7"), ("six", "1.16.0"), ("tzdata", "2024.1")):
        make_wheel(index.folder, name, version)
    make_wheel(index.folder, "anaconda-only", "3.2.1")
    channels.module("six", "1.16.0", noarch="python")
    channels.module("arrays", "1.7", ["gmp"])
    channels.add("python", "3.11.9", ["tzdata", "readline"], {})
    for name, version in (("tzdata", "2026a"), ("readline", "8.3"), ("gmp", "6.3"), ("jq", "1.6")):
        channels.add(name, version)
    pins = "_libgcc_mutex=0.1 arrays=1.6 gmp=6.2 jq=1.6 python=3.11.5 readline=8.2 "
    pins += "six=1.16.0 tzdata=2024a vc=14.3"
    entries = [*(pin + build for pin in pins.split()), "anaconda-only=3.2.1" + build.replace("h", "py311h")]
    found = read(folder, f"dependencies: {entries}\nprefix: /home/me/env")
    assert found.keys == {
        "packages": ["arrays==1.7", "six==1.16.0", "anaconda-only==3.2.1"],
        "conda": ["jq==1.6" if build else "jq=1.6"],
    }
    assert "_libgcc_mutex, gmp, readline, tzdata, which the image or the wheels supply" in left_out(found)
    assert "1.6 (now 1.7), which the index lacks" in left_out(found)
    assert "vc, which no channel" in left_out(found)


@pytest.mark.parametrize(
    ("entries", "hints"),
    [
        ("python=3.8.5, cudatoolkit=11.3, cudnn=8.2", {"python": "3.8", "cuda": "11.3", "cudnn": "8"}),
        ("python>=3.12", {"python": "3.12"}),
        ("pytorch-cuda=12.1, cuda-toolkit=12.4", {"cuda": "12.1", "flavor": "devel"}),
        ("cudatoolkit-dev=11.6", {"cuda": "11.6", "flavor": "devel"}),
        ("python >= 3.8, pytorch=1.9.1=py3.9_cuda11.1_cudnn8.0.5_0", {"python": "3.9", "cuda": "11.1"}),
    ],
)
def test_python_and_cuda_become_hints(folder, index, channels, entries, hints):
    make_wheel(index.folder, "torch", "1.9.1", tag=FOR_39)
    found = Findings(folder)
    add_conda_specs(found, entries.split(", "), "Dockerfile:3")
    assert found.hints == hints
    assert not found.left


def test_selectors_variables_and_paths_from_the_files_folder(folder, index, channels):
    text = """
        name: app
        dependencies:
          - git  # [linux and not aarch64]
          - curl  # [for downloads]
          - wget  # [osx or win]
          - sel(unix): make
          - sel(win): m2-make
          - pip:
              - -r more.txt
              - -e ..
              - kernels/knn
              - pywin32  # [win]
          - npm: [left-pad]
        variables: {MODE: 3.10}
        platforms: [linux-64]
    """.replace("\n        ", "\n")
    files = {"env/more.txt": "", "env/kernels/knn/setup.py": "", "setup.py": ""}
    found = read(folder, text, "env/gpu.yml", **files)
    assert found.keys == {
        "apt": ["git", "curl", "make"],
        "requirements": ["../env/more.txt"],
        "packages": ["..", "../env/kernels/knn"],
        "env": {"MODE": "3.10"},
    }
    for said in ("wget, m2-make, pywin32, which only other platforms get", "`npm`", "`platforms`"):
        assert said in left_out(found)


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        ("conda.yaml environment.yaml", "environment.yaml"),
        ("conda.yaml conda-extras.yaml", "conda.yaml"),
        ("environment_cpu.yml environment_gpu.yml", "environment_gpu.yml"),
        ("env/SE3.yml", "env/SE3.yml"),
        ("docs/environment.yml environment-dev.yml", None),
    ],
)
def test_the_file_is_found(folder, names, chosen):
    write_tree(folder, {"env.yml": "learning_rate: 1", **dict.fromkeys(names.split(), "dependencies: []")})
    assert find_environment(folder) == chosen


@pytest.mark.parametrize("text", ["dependencies: six", "dependencies: [[six]]", "dependencies: [{pip: six}]"])
def test_another_shape_is_refused(folder, text):
    with pytest.raises(BadInput, match=r"environment\.yml"):
        read_project(write_tree(folder, {"environment.yml": text}))


def test_a_range_means_to_pip_what_it_does_to_conda():
    releases = [Version(it) for it in ("0.9", "1", "1.2", "1.2.1", "1.3", "1.10", "2.0", "2.1")]
    limits = [f"{sign}{it}" for sign in ("=", "==", ">=", "<", "!=", "~=") for it in ("1.2", "2.0")]
    ranges = [*limits, "1.2.*", "1.*", ">=1.2,<2.0a0", *map(",".join, itertools.permutations(limits[4:], 2))]
    for text in (*ranges, "1.2|2.0", "<1|>=1.10"):
        theirs = rattler.MatchSpec(f"a {text}").version
        ours = SpecifierSet(as_specifier(theirs, releases))
        wanted = [it for it in releases if rattler.VersionSpec(theirs).matches(rattler.Version(str(it)))]
        assert list(ours.filter(releases)) == wanted, text
