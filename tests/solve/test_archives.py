"""Locking source archives from an index. Their metadata is static, so no engine is needed."""

import json
import tarfile

import pytest

from imgbuild.context import Context
from imgbuild.errors import Refused
from imgbuild.lock import read_lock
from imgbuild.solve.pins import Upgrade
from imgbuild.solve.update import ensure_lock, update_lock
from support.indexes import serve_index
from support.solving import LINUX, offers, stack_of
from support.sources import make_archive
from support.wheels import make_wheel

CUDA = "cuda: 12.1 | cudnn: none | libraries: [] | "


@pytest.fixture(autouse=True)
def tools(tiny, monkeypatch):
    for version, day in (("60.0", "2022-01-01"), ("70.0", "2024-06-01"), ("90.0", "2026-06-01")):
        tiny.release("setuptools", version, day)
    tiny.release("wheel", "0.40", "2022-01-01")
    monkeypatch.setattr(Context, "engine", property(lambda self: pytest.fail("an engine was asked for")))


def sources(stack):
    return {source.name: source for source in stack.sources}


def test_an_archive_is_locked_with_its_needs_and_its_builds_by_hash(tiny, write):
    tiny.release("app", "1.0", "2026-01-01", requires=["parser"])
    archive = tiny.archive(
        "parser", "2.0", "2026-07-01", requires=["tokens"], build_requires=["setuptools", "gen"]
    )
    tiny.archive("tokens", "1.0", "2026-07-01")
    tiny.archive("gen", "3.0", "2026-06-15")
    spec = write(CUDA + "packages: [app]")
    stack = stack_of(ensure_lock(spec))

    assert [stack.packages[name] for name in ("app", "parser", "tokens")] == ["1.0", "2.0", "1.0"]
    parser = sources(stack)["parser"]
    assert (parser.filename, parser.size, parser.compiler) == (archive.name, archive.stat().st_size, "none")
    assert [(it.name, it.version) for it in parser.requires] == [("setuptools", "90.0"), ("wheel", "0.40")]
    assert [it.name for it in parser.built_requires] == ["gen"]
    assert {"gen", "setuptools"}.isdisjoint(stack.packages)
    text = spec.lock_path.read_text()
    assert (json.loads(text)["format"], "127.0.0.1" in text) == (2, False)
    assert stack_of(read_lock(spec.lock_path)) == stack


def test_a_lock_of_wheels_stays_in_format_1(tiny, write):
    tiny.release("app", "1.0", "2026-01-01")
    tiny.archive("app", "1.0", "2026-01-01")
    ensure_lock(spec := write(CUDA + "packages: [app]"))
    document = json.loads(spec.lock_path.read_text())
    assert (document["format"], "sources" in document["platforms"]["linux/amd64"]) == (2, False)


@pytest.mark.parametrize(("day", "version"), [("2021-12-01", "1.0"), ("2022-02-01", "2.0")])
@pytest.mark.parametrize("line", ["lib", "app"])
def test_a_wheel_wins_unless_it_is_over_a_year_older(tiny, solve, line, day, version):
    tiny.release("app", "1.0", "2021-01-01", requires=["lib"])
    tiny.release("lib", "1.0", "2021-01-01")
    tiny.archive("lib", "2.0", day)
    assert solve(CUDA + f"packages: [{line}]").packages["lib"] == version


def test_a_dependency_without_a_wheel_holds_nothing_back(tiny, solve, capsys):
    tiny.release("hydra", "0.11", "2019-12-01")
    tiny.release("hydra", "1.3", "2023-02-01", requires=["antlr==4.9.*"])
    tiny.archive("antlr", "4.9.3", "2021-11-01")
    tiny.release("antlr", "4.13", "2024-01-01")
    stack = solve(CUDA + "packages: [hydra]")
    assert (stack.packages["hydra"], stack.packages["antlr"]) == ("1.3", "4.9.3")
    assert "warning" not in capsys.readouterr().err


def test_only_the_archives_that_matter_are_read(tiny, solve):
    for minor in range(6):
        tiny.archive("tool", f"1.{minor}", "2026-07-01", requires=["base<2" if minor < 5 else "base>=2"])
    tiny.release("base", "1.0", "2026-01-01")
    assert solve(CUDA + "packages: [tool]").packages["tool"] == "1.4"
    read = {path for path, _ in tiny.requests if path.endswith(".tar.gz")}
    assert read == {"/files/tool-1.5.tar.gz", "/files/tool-1.4.tar.gz"}


def test_a_conflict_is_not_escaped_through_an_ancient_archive(tiny, refuse):
    tiny.archive("app", "0.1", "2015-01-01")
    tiny.release("app", "2.0", "2026-01-01", requires=["base>=2"])
    for version in ("1.0", "2.0"):
        tiny.release("base", version, "2026-01-01")
    assert "base==2.0" in refuse(CUDA + "packages: [app, base==1.0]")


def test_an_old_archive_gets_the_setuptools_of_its_day_unless_the_spec_says_otherwise(tiny, solve):
    tiny.archive("old", "1.0", "2014-06-16")
    assert sources(solve(CUDA + "packages: [old]"))["old"].requires[0].version == "60.0"
    text = CUDA + "packages: [old] | source: {old: {requires: [setuptools>61,<80]}}"
    assert sources(solve(text))["old"].requires[0].version == "70.0"


def test_a_pin_stays_until_it_is_upgraded(tiny, write):
    tiny.archive("tool", "1.0", "2026-07-01")
    ensure_lock(write(CUDA + "packages: [tool]"))
    tiny.archive("tool", "1.1", "2026-08-01")
    spec = write(CUDA + "packages: [tool, wheel]")
    assert stack_of(ensure_lock(spec)).packages["tool"] == "1.0"
    assert [str(it) for it in update_lock(spec, Upgrade(packages=("tool",)), Context()).changes] == [
        "  tool 1.0 -> 1.1"
    ]


def test_as_of_holds_for_archives(tiny, solve):
    tiny.archive("tool", "1.0", "2026-07-01")
    tiny.archive("tool", "1.1", "2026-08-01")
    assert solve(CUDA + "packages: [tool] | as_of: 2026-07-15").packages["tool"] == "1.0"


def test_c_gets_a_compiler_that_the_image_does_not(tiny, solve, capsys):
    tiny.archive("fast", "1.0", "2026-07-01", more={"fast/core.c": ""})
    tiny.archive("plain", "1.0", "2026-07-01", more={"tests/data.c": ""})
    tiny.release("fast", "2.0", "2026-08-01")
    stack = solve(CUDA + "packages: [fast==1.0, plain]")
    assert [(it.compiler, "g++" in it.system) for it in stack.sources] == [("c", True), ("none", False)]
    assert stack.system == ()
    assert (
        "fast 1.0 has no wheel for Python 3.11, so it will be compiled. fast==2.0 has one."
        in capsys.readouterr().err
    )


def test_source_builds_a_release_that_has_a_wheel_and_reports_an_idle_entry(tiny, solve, capsys):
    tiny.release("both", "1.0", "2026-07-01")
    tiny.archive("both", "1.0", "2026-07-01")
    stack = solve(CUDA + "packages: [both] | source: {both: {env: {A: b}}, typo: }")
    assert (list(sources(stack)), "both" in [it.name for it in stack.wheels]) == (["both"], False)
    assert "`source` has no effect on typo: nothing installs it" in capsys.readouterr().err


def test_a_range_that_only_the_setuptools_of_its_day_took(tiny, solve):
    info = "Metadata-Version: 2.2\nName: gym\nVersion: 1.0\nRequires-Dist: cv (>=3.)\n"
    tiny.archive("gym", "1.0", "2021-10-01", files={"setup.py": "", "PKG-INFO": info})
    tiny.release("cv", "3.1", "2021-01-01")
    assert solve(CUDA + "packages: [gym]").packages["cv"] == "3.1"


RUST = {"build_requires": ["setuptools-rust"], "more": {"Cargo.toml": ""}}


def test_an_archive_in_rust_gives_way_to_a_wheel(tiny, solve):
    tiny.release("lexer", "1.0", "2021-01-01", tag=LINUX)
    for version in ("2.0", "2.1"):
        tiny.archive("lexer", version, "2026-07-01", **RUST)
    stack = solve(CUDA + "packages: [lexer]")
    assert (stack.packages["lexer"], stack.sources) == ("1.0", ())
    assert "/files/lexer-2.0.tar.gz" not in dict(tiny.requests)


def test_rust_is_refused_with_the_release_and_the_python_that_have_a_wheel(tiny, refuse):
    tiny.release("app", "1.0", "2026-01-01", requires=["lexer<2"])
    tiny.release("app", "1.1", "2026-02-01", requires=["lexer>=2"])
    tiny.release("lexer", "1.0", "2026-01-01", tag="cp310-cp310-manylinux_2_17_x86_64")
    tiny.archive("lexer", "1.0", "2026-01-01", **RUST)
    tiny.release("lexer", "2.0", "2026-02-01", tag=LINUX)
    message = refuse(CUDA + "packages: [app==1.0]")
    assert "lexer has no wheel for Python 3.11, and its source needs Rust" in message
    assert set(offers(message)) == {"app==1.1", "python: 3.10"}


def test_a_requirement_that_was_chosen_for_the_publishers_cuda_is_chosen_again(tiny, solve):
    script = "import torch\nsetup(install_requires=[f'core_cu{torch.version.cuda[:2]}==1.0'])"
    info = "Metadata-Version: 2.1\nName: engine\nVersion: 1.0\nRequires-Dist: core_cu13==1.0\n"
    tiny.archive("engine", "1.0", "2026-07-01", files={"setup.py": script, "PKG-INFO": info})
    for name in ("core-cu12", "core-cu13", "ninja", "packaging", "numpy"):
        tiny.release(name, "1.0", "2022-01-01")
    tiny.release("torch", "2.3.1", "2024-06-01", tag=LINUX)
    packages = solve("cuda: 12.1 | libraries: [] | packages: [engine]").packages
    assert ("core-cu12" in packages, "core-cu13" in packages) == (True, False)


def kernels(flags):
    script = f"setup(ext_modules=[CUDAExtension('k', {flags!r})])"
    return {"more": {"setup.py": script, "k.cu": ""}}


@pytest.fixture
def no_conda(monkeypatch):
    monkeypatch.setattr("imgbuild.solve.planning.compiler_packages", lambda *_: ())


def test_kernels_on_cuda_11_are_refused_with_a_cuda_that_has_nvcc(tiny, solve, refuse, no_conda):
    tiny.release(
        "cuda-toolkit",
        "11.8.0",
        "2022-10-01",
        requires=["nvidia-cuda-runtime-cu11==11.8.89; extra == 'cudart'"],
    )
    tiny.release("nvidia-cuda-runtime-cu11", "11.8.89", "2022-10-01", tag=LINUX)
    tiny.archive("splat", "1.0", "2026-07-01", **kernels([]))
    message = refuse("cuda: 11.8 | cudnn: none | libraries: [] | packages: [splat]")
    assert "splat has kernels to compile, and there is no nvcc for CUDA 11" in message
    assert offers(message) == ["cuda: 12.1"]
    tiny.archive(
        "text", "1.0", "2026-07-01", more={"setup.py": "setup(ext_modules=of('CUDA_HOME'))", "a.c": ""}
    )
    assert solve("cuda: 11.8 | cudnn: none | libraries: [] | packages: [text]").sources[0].compiler == "c"


def test_a_lock_claims_only_the_gpus_in_a_packages_own_list(tiny, solve, refuse, no_conda):
    tiny.archive(
        "conv", "1.0", "2026-07-01", **kernels(["arch=compute_75,code=sm_75", "arch=compute_80,code=sm_80"])
    )
    assert "conv has no kernels for sm_70" in refuse(CUDA + "packages: [conv] | gpus: [V100]")
    assert solve(CUDA + "packages: [conv]").gpus == ("sm_75", "sm_80", "sm_86", "sm_89")
    assert solve(CUDA + "packages: [conv] | gpus: [H100]").gpus == ("sm_90",)


def link(name, target, kind=tarfile.SYMTYPE):
    member = tarfile.TarInfo(name)
    member.type, member.linkname = kind, target
    return member


@pytest.mark.parametrize(
    "members",
    [
        [tarfile.TarInfo("bad-1.0/../../outside")],
        [tarfile.TarInfo("/tmp/outside")],
        [link("bad-1.0/secret", "/etc/passwd")],
        [link("bad-1.0/up", "..")],
        [link("bad-1.0/here", "."), link("bad-1.0/up", "here/here/../..")],
        [link("bad-1.0/hard", "../outside", tarfile.LNKTYPE)],
    ],
)
def test_an_archive_that_escapes_is_refused_and_not_kept(tiny, refuse, empty_cache, members):
    tiny.archive("bad", "1.0", "2026-07-01", members=members)
    assert "app.yaml:4: bad-1.0.tar.gz escapes its folder" in refuse(CUDA + "packages: [bad]")
    assert list(empty_cache.rglob("bad*")) == []


def test_all_that_cannot_be_had_is_listed_in_one_run(tiny, refuse):
    tiny.release("app", "1.0", "2026-01-01", requires=["windows-only"])
    tiny.release("windows-only", "1.0", "2026-01-01", tag="py3-none-win_amd64")
    tiny.archive("broken", "1.0", "2026-07-01", files={"README": ""})
    tiny.archive("fine", "1.0", "2026-07-01")
    changed = f"changed @ {tiny.root}/files/broken-1.0.tar.gz#sha256={'0' * 64}"
    message = refuse(CUDA + f"packages: [app, misspelt, broken, fine, wheel==9, '{changed}']")
    for part in (
        "5 packages cannot be had",
        "windows-only has no wheel for Python 3.11",
        "no index has a package named misspelt",
        "broken-1.0.tar.gz has no pyproject.toml or setup.py",
        "no index has wheel==9",
        "does not match the sha256 hash in the spec",
    ):
        assert part in message
    assert "fine" not in message


def test_builds_that_need_each_other(tiny, refuse):
    tiny.archive("hen", "1.0", "2026-07-01", build_requires=["egg"])
    tiny.archive("egg", "1.0", "2026-07-01", build_requires=["hen"])
    assert "hen needs egg needs hen" in refuse(CUDA + "packages: [hen]")


def test_a_placeholder_gives_the_line_for_nvidias_index_and_that_line_works(tiny, refuse, solve, tmp_path):
    with serve_index(tmp_path / "nvidia") as nvidia:
        stub = '[build-system]\nrequires = ["wheel-stub"]\nbuild-backend = "wheel_stub.buildapi"\n'
        stub += f'[tool.wheel_stub]\nindex_url = "{nvidia.url}/"\n'
        parts = ["tensorrt-cu12-bindings", "tensorrt-cu12-libs"]
        tiny.archive("tensorrt", "10.1", "2026-07-01", requires=["tensorrt-cu12==10.1"])
        tiny.archive("tensorrt-cu12", "10.1", "2026-07-01", requires=[f"{it}==10.1" for it in parts])
        for name in parts:
            tiny.archive(name, "10.1", "2026-07-01", files={"pyproject.toml": stub})
            make_wheel(nvidia.folder, name, "10.1")
        message = refuse(CUDA + "packages: [tensorrt]")
        assert (
            "only a placeholder for tensorrt-cu12-bindings and tensorrt-cu12-libs (for tensorrt)" in message
        )
        stack = solve(CUDA + "packages: [tensorrt] | " + message.splitlines()[-1].strip())
    assert list(sources(stack)) == ["tensorrt", "tensorrt-cu12"]
    assert stack.packages["tensorrt-cu12-libs"] == "10.1"


def test_a_source_that_requires_an_address_says_which_line_to_add(tiny, write):
    make_archive(tiny.folder, "tool", requires=["dep @ git+https://git.example/dep"])
    with pytest.raises(Refused, match=r"Add to `packages`: dep @ git\+https://git.example/dep"):
        ensure_lock(write(CUDA + "packages: [tool]"))
