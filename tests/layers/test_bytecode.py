import pytest

from imgbuild.engine.jobs import loaded
from imgbuild.engine.model import Run
from imgbuild.errors import SurroundingsError
from imgbuild.image.bytecode import cached_bytecode, compile_bytecode
from imgbuild.oci.store import Store
from support.layers import SITE, contents, locked, splice
from support.wheels import make_wheel

pytestmark = pytest.mark.engine

FILES = {
    "demo/__init__.py": "def main():\n    print('old')\n",
    "demo/sub/sets.py": "def known(x):\n    return x in {'a', 'b', 'c', None, 1.5}\n",
    "demo/python2.py": "print 'hello'\n",
    "demo/data.txt": "",
    "demo-1.0.data/scripts/tool.py": "#!python\nprint(1)\n",
}


@pytest.fixture
def store(tmp_path):
    """Apart from the cache, which holds the small image."""
    return Store(tmp_path / "store")


@pytest.fixture
def compiled(podman, small_image):
    def compiled(store, *paths):
        layers = {locked(path).name: splice(store, path) for path in paths}
        compile_bytecode(store, podman.engine, small_image.tag, "3", list(layers.values()))
        found = {name: cached_bytecode(store, "3", layer) for name, layer in layers.items()}
        return {name: layer for name, layer in found.items() if contents(store, layer)}

    return compiled


@pytest.fixture
def shell(podman, small_image, store, compiled, tmp_path):
    """Runs a script in the small image, with the demo wheel and its bytecode on top."""
    path, cache = make_wheel(tmp_path, "demo", files=FILES, scripts={"demo": "demo:main"}), Store()
    added = [splice(store, path), compiled(store, path)["demo"]]
    for layer in added:
        cache.put(layer.blob.media_type, [store.read(layer.blob)])
    small = cache.get(small_image.tag)
    settings = {key: value for key, value in small.settings.items() if key != "history"}

    def shell(script):
        outcome = podman.engine.run(reference, Run(["sh", "-ec", script]))
        assert outcome.status == 0, outcome.stderr
        return outcome.stdout

    with loaded(podman.engine, cache, cache.put_image(settings, [*small.layers, *added])) as reference:
        yield shell


def test_only_real_code_in_site_packages_is_compiled(store, compiled, tmp_path):
    found = compiled(
        store,
        make_wheel(tmp_path, "demo", files=FILES),
        make_wheel(
            tmp_path, "library", files={"nvidia/__init__.py": "", "nvidia/a/__init__.py": "# Notice\n"}
        ),
        make_wheel(tmp_path, "broken", files={"broken.py": "{{ template }"}),
    )

    assert found.keys() == {"demo"}
    assert {name.rsplit(".", 2)[0] for name in contents(store, found["demo"])} == {
        f"{SITE}/demo/__pycache__/__init__",
        f"{SITE}/demo/sub/__pycache__/sets",
    }


def test_bytecode_is_the_same_whatever_it_is_compiled_with(store, compiled, tmp_path):
    demo = make_wheel(tmp_path, "demo", files=FILES)
    other = make_wheel(
        tmp_path, "other", files={f"m{n}.py": "a = b = c = x = 1\n" + "#" * 600_000 for n in range(5)}
    )

    together = compiled(store, other, demo)

    assert together["demo"] == compiled(Store(tmp_path / "second"), demo)["demo"]
    assert len(contents(store, together["other"])) == 5


def test_cached_bytecode_needs_no_engine_until_python_changes(store, compiled, tmp_path):
    path = make_wheel(tmp_path, "demo")
    layer, source = compiled(store, path)["demo"], splice(store, path)

    assert cached_bytecode(store, "3", source) == layer
    assert cached_bytecode(store, "4", source) is None


def test_python_uses_the_bytecode_until_the_source_is_edited(shell):
    output = shell(f"python -vc 'import demo' 2>&1; sed -i s/old/new/ /{SITE}/demo/__init__.py; demo")

    assert [line for line in output.splitlines() if "code object from" in line and "demo/__pycache__" in line]
    assert output.endswith("new\n")


def test_pip_lists_the_package_and_uninstalls_all_of_it(shell):
    output = shell(
        "pip list --format=freeze; pip uninstall -qy demo; find /opt/venv -name 'demo*' -o -name tool.py"
    )

    assert "demo==1.0" in output.split()
    assert "/opt/venv" not in output


def test_a_python_that_fails_is_reported(podman, store, tmp_path):
    source = splice(store, make_wheel(tmp_path, "demo"))
    image = store.put_image({"os": "linux", "architecture": "amd64", "config": {}}, [source])

    with (
        loaded(podman.engine, store, image) as reference,
        pytest.raises(SurroundingsError, match="could not compile"),
    ):
        compile_bytecode(store, podman.engine, reference, "3", [source])
    assert cached_bytecode(store, "3", source) is None
