"""Reading wheels' binaries. The small ones here are put together byte by byte, so no compiler is needed."""

import hashlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from imgbuild.errors import Refused
from imgbuild.fetch.binaries import BinaryScanner, check_binaries, is_scanned, stored_scan
from imgbuild.fetch.download import fetch_file
from imgbuild.fetch.user_config import index_settings
from imgbuild.image.wheels import splice_wheel
from imgbuild.lock import Wheel, write_lock
from imgbuild.oci.store import Store
from imgbuild.solve.update import ensure_lock
from imgbuild.spec.loading import load_spec
from support.layers import locked
from support.locks import BOOKWORM, make_lock
from support.solving import stack_of
from support.wheels import elf, make_wheel

CUDA_12 = {"nvidia/lib/libcudart.so.12": "", "nvidia/lib/libcublas.so.12": "", "nvidia/lib/libcudnn.so.8": ""}


def scanned(folder, name, files, role="other"):
    path = make_wheel(folder, name, files=files)
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    wheel = Wheel(name=name, version="1.0", filename=path.name, size=1, sha256=digest, role=role)
    BinaryScanner(wheel).finish(path)
    path.unlink()
    return wheel


@pytest.fixture
def check(tmp_path, write):
    def check(*contents, glibc="2.36"):
        spec = write("cuda: 12.1 | packages: [tool0, tool1]")
        wheels = [scanned(tmp_path, f"tool{number}", files) for number, files in enumerate(contents)]
        lock = make_lock(base=BOOKWORM.model_copy(update={"glibc": glibc}))
        write_lock(spec.lock_path, lock)
        wheels.append(scanned(tmp_path, "nvidia", CUDA_12, "cuda"))
        return check_binaries(spec, stack_of(lock).model_copy(update={"wheels": tuple(wheels)}))

    return check


@pytest.mark.parametrize(
    ("files", "fault"),
    [
        ({"a.so": elf(["libcudart.so.13"])}, "a.so links to libcudart.so.13; the lock has libcudart.so.12"),
        *(
            ({"a.so": elf([other, "libcudart.so.13"])}, "a.so links to lib")
            for other in ("libnppicc.so.12", "libcufftw.so.11", "libcusolverMg.so.11")
        ),
        ({"a.so": elf(["libcufft.so.11"])}, "the lock has no libcufft\n.*cufft in `libraries`"),
        ({"a.so": elf(opens=["libcudnn_ops.so.9"])}, "a.so opens libcudnn_ops.so.9.*\n.*`cudnn: 9`"),
        (
            {"a.so": elf(["libcudnn-1a.so.9.1.0"]), "libs/libcudnn-1a.so.9.1.0": elf()},
            "opens the parts of cuDNN 9",
        ),
        ({"lib/libcudnn_ops_infer.so.8": elf()}, "bundles a second cuDNN"),
    ],
)
def test_an_unmet_need_is_refused_with_the_specs_line(check, files, fault):
    with pytest.raises(Refused, match=f"app.yaml:2: .*\n  tool0 1.0: .*{fault}"):
        check(files)


@pytest.mark.parametrize(
    "files",
    [
        {"a.so": elf(["libcudart.so.12", "libcuda.so.1"], ["libcudnn.so.8", "libnccl.so.2"])},
        {"a.so": elf(opens=["libcublas.so.13", "libcublas.so.12"])},
        {"tensorrt.so": elf(["libnvinfer.so.10", "libcudnn.so.9"])},
        {"lib_cuda118.so": elf(["libcudart.so.11.0"]), "lib_cuda121.so": elf(["libcudart.so.12"])},
        {"a.so": elf(["libcudart.1a.so.13"]), "libs/libcudart.1a.so.13": elf()},
        {"a.so": elf(executable_stack=True), "script.so": "INPUT(libcudart.so.13)"},
        {"a.so": elf(["libnccl_ep.so.0"])},
    ],
    ids=["met", "either version", "plug-in", "a build for each CUDA", "bundled", "harmless", "not NCCL"],
)
def test_no_false_alarm(check, files):
    check(files)


def test_an_executable_stack_is_refused_on_glibc_2_41(check):
    with pytest.raises(Refused, match=r"a\.so asks for an executable stack"):
        check({"a.so": elf(executable_stack=True)}, glibc="2.41")


def test_two_owners_of_one_library_are_refused(check):
    with pytest.raises(Refused, match=r"would overwrite cv2/cv2\.so, which belongs to tool0"):
        check({"cv2/cv2.so": elf()}, {"cv2/cv2.so": elf(padding=1)})


def test_a_clash_with_a_mere_dependency_is_left_to_the_probe(check):
    assert check({"cv2/cv2.so": elf()}, {}, {"cv2/cv2.so": elf(padding=1)}) is None


def test_a_name_is_found_wherever_a_chunk_ends(tmp_path, monkeypatch):
    monkeypatch.setattr("imgbuild.fetch.binaries._CHUNK", 4096)
    files = {f"{at}.so": elf(["libcudart.so.11.0"], padding=at) for at in range(69632 - 260, 69632 - 220)}
    binaries = stored_scan(scanned(tmp_path, "long", files)).binaries
    assert [(each.links, each.opens) for each in binaries] == [(["libcudart.so.11.0"], [])] * len(files)


@given(st.integers(0, 70_000), st.integers(1, 300))
def test_a_watched_binary_may_come_in_pieces_of_any_size(tmp_path_factory, padding, size):
    content = elf(["libcudart.so.12"], ["libcublas.so.12"], padding=padding)
    path = make_wheel(tmp_path_factory.getbasetemp(), "watched", files={"a.so": b"not read"})
    scanner = BinaryScanner(locked(path))
    feed = scanner.watch("a.so")
    for start in range(0, len(content), size):
        feed(content[start : start + size])
    scanner.finish(path)
    (found,) = stored_scan(locked(path)).binaries
    assert (found.links, found.opens) == (["libcudart.so.12"], ["libcublas.so.12"])


def test_splicing_shows_the_scanner_every_binary(tmp_path, empty_cache, monkeypatch):
    files = {"a.so": elf(["libcudart.so.12"], padding=3_000_000), "b.so.1": elf(opens=["libcufft.so.11"])}
    apart = stored_scan(scanned(tmp_path, "both", files))
    assert len(apart.binaries) == 2
    monkeypatch.setattr("imgbuild.fetch.binaries.zip_content", None)
    path = make_wheel(tmp_path, "other", files=files)
    scanner = BinaryScanner(locked(path))
    splice_wheel(Store(), locked(path), path, watch=scanner.watch)
    scanner.finish(path)
    assert stored_scan(locked(path)) == apart


@given(st.integers(6, 300), st.binary(max_size=24), st.integers(0, 340))
def test_a_damaged_binary_is_no_crash(tmp_path_factory, at, noise, length):
    whole = elf(["libcudart.so.12"], ["libcublas.so.12"])
    damaged = (whole[:at] + noise + whole[at + len(noise) :])[:length]
    assert is_scanned(scanned(tmp_path_factory.getbasetemp(), "damaged", {"a.so": damaged}))


@pytest.mark.network
def test_the_real_ctranslate2_4_5_is_refused_on_cudnn_8(tmp_path):
    spec = load_spec("cu121-cudnn9-whisper")
    stack = stack_of(ensure_lock(spec, locked=True))
    (wheel,) = (each for each in stack.wheels if each.name == "ctranslate2")
    BinaryScanner(wheel).finish(fetch_file(wheel, spec, index_settings()))
    cudnn_9 = {**CUDA_12, "nvidia/lib/libcudnn.so.9": ""}
    check_binaries(
        spec, stack.model_copy(update={"wheels": (wheel, scanned(tmp_path, "n", cudnn_9, "cuda"))})
    )
    with pytest.raises(Refused, match=r"ctranslate2 4\.5\.0: .*the lock has libcudnn\.so\.8"):
        check_binaries(
            spec, stack.model_copy(update={"wheels": (wheel, scanned(tmp_path, "n", CUDA_12, "cuda"))})
        )
