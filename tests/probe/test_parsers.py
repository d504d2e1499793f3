"""The readers of ELF files, fat binaries and the loader's cache."""

import io
import struct
import subprocess
from collections import Counter
from contextlib import suppress

import pytest
from elftools.elf.elffile import ELFFile
from hypothesis import given, settings
from hypothesis import strategies as st

from imgbuild.check import loader
from imgbuild.check.elf import Damaged, Elf, parse, read_containers, verdict
from imgbuild.check.gpus import Code
from support.wheels import fat_binary

codes = st.builds(Code, st.booleans(), st.integers(30, 130), st.sampled_from(["", "a", "f"]))
stacks = st.lists(st.frozensets(codes, min_size=1, max_size=4), min_size=1, max_size=4)
# Small values and huge ones, as lengths and offsets go wrong.
scribbles = st.one_of(st.binary(min_size=1, max_size=8), st.sampled_from([b"\0" * 8, b"\xff" * 8, b"\x08"]))
damage = st.lists(st.tuples(st.integers(0, 2**20), scribbles), min_size=1, max_size=8)


def scribble(data, changes, places):
    data = bytearray(data)
    for choice, new in changes:
        at = places[choice % len(places)]
        data[at : at + len(new)] = new
    return bytes(data)


@given(stacks)
def test_a_fat_binary_reads_back(containers):
    data = fat_binary(containers) + bytes(24)
    assert parse(io.BytesIO(data), 0, len(data)) == Counter(containers)


@settings(max_examples=300)
@given(stacks, damage, st.integers(0, 40))
def test_a_damaged_fat_binary_is_read_or_reported(containers, changes, cut):
    data = fat_binary(containers)
    data = scribble(data, changes, range(len(data)))[: len(data) - cut]
    with suppress(Damaged):
        found = parse(io.BytesIO(data), 0, len(data))
        # What is read must be in the file: each code has an entry of its own, of 48 bytes or more.
        assert sum(count * len(container) for container, count in found.items()) <= len(data) // 48
        assert all(struct.pack("<I", code.sm) in data for container in found for code in container)
        if found:
            assert verdict(found, 86) == expected_verdict(list(found.elements()), 86)


def offer(container, gpu):
    """NVIDIA's rules for a GPU that is no Jetson, written out again."""

    def runs(code):
        if code.suffix == "a":
            return code.sm == gpu
        is_kin = code.sm // 10 == gpu // 10 and code.sm not in (53, 62, 72, 87)
        return code.sm <= gpu and (is_kin or (code.is_ptx and not code.suffix))

    kinds = {code.is_ptx for code in container if runs(code)}
    return "native" if False in kinds else "ptx" if kinds else "unsupported"


def expected_verdict(containers, gpu):
    """Of so few containers none is a stray, so the widest vote, or else the best counts."""
    spans = [len({code.sm // 10 for code in container}) for container in containers]
    offers = [offer(it, gpu) for it, span in zip(containers, spans, strict=True) if span == max(spans)]
    best_first = [kind for kind in ("native", "ptx", "unsupported") if kind in offers]
    return best_first[0] if max(spans) == 1 else max(best_first, key=offers.count)


@given(stacks, st.sampled_from([75, 86, 90, 103, 120]))
def test_the_verdict_is_that_of_most_of_the_widest_kernels(containers, gpu):
    assert verdict(Counter(containers), gpu) == expected_verdict(containers, gpu)


@pytest.fixture(scope="module")
def cudart(small):
    """A real library, and the places in it that the reader looks at."""
    path = small.folder("cuda_runtime") / "libcudart.so.12"
    data = path.read_bytes()
    tables = [s for s in Elf(str(path)).sections if s.name.startswith((".dyn", ".gnu.version", ".shstrtab"))]
    (start,) = struct.unpack_from("<Q", data, 40)
    places = [*range(64), *range(start, len(data))]
    return data, places + [at for s in tables for at in range(s.offset, s.offset + min(s.size, 400))]


@settings(max_examples=400)
@given(changes=damage, cut=st.sampled_from([0, 0, 0, 1, 5000]))
def test_a_damaged_elf_file_is_read_or_reported(cudart, tmp_path_factory, changes, cut):
    data, places = cudart
    path = tmp_path_factory.getbasetemp() / "damaged.so"
    path.write_bytes(scribble(data, changes, places)[: len(data) - cut])
    readers = (
        Elf.imports,
        Elf.exports,
        Elf.versions_defined,
        read_containers,
        lambda elf: elf.strings("lib"),
    )
    for read in readers:
        with suppress(Damaged):
            assert read(Elf(str(path))) is not None


def test_the_elf_reader_agrees_with_pyelftools(cudnn9):
    path = cudnn9.folder("cudnn") / "libcudnn_cnn.so.9"
    ours = Elf(str(path))
    with path.open("rb") as stream:
        theirs = ELFFile(stream)
        tags = list(theirs.get_section_by_name(".dynamic").iter_tags("DT_NEEDED"))
        symbols = list(theirs.get_section_by_name(".dynsym").iter_symbols())
    assert ours.needed == [tag.needed for tag in tags]
    assert ours.exports() == {symbol.name for symbol in symbols if symbol["st_shndx"] != "SHN_UNDEF"}
    undefined = [s for s in symbols if s.name and s["st_shndx"] == "SHN_UNDEF"]
    assert set(ours.imports()) == {s.name for s in undefined if s["st_info"]["bind"] != "STB_WEAK"}
    assert ours.runpath[0] == str(path.parent)


def test_the_cache_reader_agrees_with_ldconfig():
    listing = subprocess.run(["/sbin/ldconfig", "-p"], capture_output=True, text=True, check=True).stdout
    expected = [
        (line.split()[0], line.partition(" => ")[2]) for line in listing.splitlines() if " => " in line
    ]
    assert sorted(
        (name, path) for name, paths in loader.cached_libraries().items() for path in paths
    ) == sorted(expected)


@pytest.mark.parametrize(
    ("code", "runs", "does_not"),
    [
        (Code(False, 86), [86, 89], [80, 87, 90]),
        (Code(False, 100), [100, 103], [90, 120]),
        (Code(False, 53), [53], [52, 60]),
        (Code(True, 86), [86, 87, 90, 120], [80]),
        (Code(False, 90, "a"), [90], [89, 100]),
        (Code(True, 120, "a"), [120], [121]),
        (Code(False, 100, "f"), [100, 103], [110, 120]),
        (Code(True, 103, "f"), [103], [100, 120]),
    ],
)
def test_compatibility_rules(code, runs, does_not):
    assert [gpu for gpu in runs + does_not if code.runs_on(gpu)] == runs


def test_a_few_special_kernels_neither_add_nor_remove_a_gpu():
    general = frozenset({Code(False, 70), Code(False, 80)})
    containers = Counter(
        {general: 400, general | {Code(False, 120)}: 1, frozenset({Code(False, 90, "a")}): 900}
    )
    assert [verdict(containers, gpu) for gpu in (75, 86, 90, 120)] == ["native"] * 2 + ["unsupported"] * 2


def test_torchs_fat_binary_gives_the_list_that_torch_itself_reports(torch):
    containers = read_containers(Elf(str(torch.site / "torch/lib/libtorch_cuda.so")))
    own = torch.execute("-c", "import torch; print(torch._C._cuda_getArchFlags())").stdout.split()
    assert {f"sm_{code.sm}" for container in containers for code in container} == set(own)


def test_each_gpu_gets_a_verdict(torch, cudnn9):
    gpus = torch.check("files.architectures")["facts"]["gpus"]
    assert (gpus["sm_89"], gpus["sm_90"], gpus["sm_120"]) == ("native", "native", "unsupported")
    gpus = cudnn9.check("files.architectures")["facts"]["gpus"]
    assert (gpus["sm_52"], gpus["sm_86"], gpus["sm_90"]) == ("unsupported", "native", "ptx")


def test_a_gpu_that_the_spec_names_must_have_code(torch, copy):
    env = copy(torch)
    env.check("files.architectures", options=env.lock(gpus=["sm_86"], tested_on=["sm_90"])).assert_healthy()
    result = env.check("files.architectures", options=env.lock(gpus=["sm_86", "sm_120"]))
    result.assert_fault("files.architectures", "torch 2.3.1", "sm_120", remedy="sm_120")


def test_a_damaged_fat_binary_in_a_real_library_is_reported(cudnn9, copy):
    env = copy(cudnn9)
    path = env.folder("cudnn") / "libcudnn_cnn.so.9"
    (section,) = [section for section in Elf(str(path)).sections if section.name == ".nv_fatbin"]
    env.write(path, scribble(path.read_bytes(), [(0, b"junk")], [section.offset]))
    env.check("files.architectures").assert_fault(
        "files.architectures", path, "fat binary", remedy="nvidia-cudnn-cu12"
    )
