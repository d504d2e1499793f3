import pytest

from imgbuild.errors import BadInput
from imgbuild.spec.loading import load_spec
from imgbuild.spec.model import SourceSettings
from support.sources import write_tree


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "app.yaml").write_text(f"cuda: 12.1\n{text}\n")
        return load_spec(str(tmp_path / "app.yaml"))

    write_tree(tmp_path, {"libs/helper/setup.py": "", "libs/data/x": "", "dist/a-1.0.tar.gz": ""})
    return read


@pytest.mark.parametrize(
    ("line", "requirement", "place"),
    [
        ("Tool @ git+https://git.example/tool@v1.2", "tool", ("git", "https://git.example/tool", "v1.2", "")),
        ("tool[x]@git+ssh://git@h.example/t.git", "tool[x]", ("git", "ssh://git@h.example/t.git", "", "")),
        ("git+git@h.example:o/t.git@a/b#egg=t", "t", ("git", "ssh://git@h.example/o/t.git", "a/b", "")),
        ("git+file:///srv/dep@main#egg=x&subdirectory=py/", "x", ("git", "file:///srv/dep", "main", "py")),
        (
            "t @ https://h.example/a;b.zip ; os_name == 'posix'",
            't; os_name == "posix"',
            ("url", "https://h.example/a;b.zip", "", ""),
        ),
        (
            "https://h.example/t-1%2Bcu-py3-none-any.whl?download=true",
            "t==1+cu",
            ("url", "https://h.example/t-1%2Bcu-py3-none-any.whl?download=true", "", ""),
        ),
        ("./libs/helper/[gpu]", "UNNAMED[gpu]", ("folder", "libs/helper", "", "")),
        ("helper @ file:libs/helper", "helper", ("folder", "libs/helper", "", "")),
        ("dist/a-1.0.tar.gz", "UNNAMED", ("file", "dist/a-1.0.tar.gz", "", "")),
    ],
)
def test_places_are_read_as_pip_reads_them(read, line, requirement, place):
    [package] = read(f'packages: ["{line}"]').packages
    address = package.address
    assert package.requirement == requirement.replace("UNNAMED", f"unnamed-{address.digest}")
    assert (address.kind, address.location, address.ref, address.subdirectory) == place


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("t @ git+https://me:hunter2@git.example/t", "must hold no password"),
        ("t @ https://hunter2@h.example/t.zip", "must hold no password"),
        ("t @ https://me:hun/ter2@h.example/t.zip", "not an address"),
        ("t @ hg+https://h.example/t@v1", "'hg+https://h.example/t@v1' is not an address"),
        ("t @ git+https://git.example/t@--upload-pack=x", "not an address"),
        ("t @ git+ext://sh", "not an address"),
        ("https://git.example/t.git", "Put git+ before"),
        ("git+https://git.example/t#subdirectory=../x", "leads out"),
        ("https://h.example/t.zip#sha256=12", "not a sha256"),
        ("./libs/data", "has no pyproject.toml or setup.py"),
        ("./libs/absent", "there is no file or folder"),
    ],
)
def test_a_bad_place_is_refused(read, line, words):
    with pytest.raises(BadInput) as caught:
        read(f'packages: ["{line}"]')
    assert words in str(caught.value)
    assert "ter2" not in str(caught.value)


def test_source_is_read_as_people_type_it(read):
    text = "source: {Flash_Attn: {env: {MAX_JOBS: 4}, apt: git, "
    text += "requires: [cython>=3,<3.1], cuda: no, timeout: 2h}}"
    assert read(text).source == {
        "flash-attn": SourceSettings({"MAX_JOBS": "4"}, ("git",), ("cython<3.1,>=3",), False, 7200)
    }


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("{environment: {}}", "unknown key 'environment'"),
        ("[MAX_JOBS]", "expected a map"),
        ("{apt: [--purge]}", "not an apt package"),
        ("{requires: ['a @ https://h.example/a.zip']}", "not a requirement from an index"),
        ("{timeout: soon}", "not a length of time"),
    ],
)
def test_a_bad_entry_of_source_is_refused(read, entry, words):
    with pytest.raises(BadInput, match=words):
        read(f"source: {{tool: {entry}}}")
