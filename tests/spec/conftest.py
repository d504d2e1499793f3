import pytest

from imgbuild.errors import BadInput
from imgbuild.spec.loading import load_spec
from support.sources import write_tree


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "images").mkdir()
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def write(project):
    def write(name, content):
        path = project / "images" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def load(write):
    return lambda content: load_spec(write("app.yaml", content))


@pytest.fixture
def refusal(load):
    def refusal(content):
        with pytest.raises(BadInput) as caught:
            load(content)
        return str(caught.value)

    return refusal


@pytest.fixture
def read(project):
    """Write a project's files, and load a spec that names one of them."""

    def read(entry, files):
        write_tree(project, files | {"images/app.yaml": f"requirements: ['../{entry}']"})
        return load_spec(project / "images/app.yaml")

    return read
