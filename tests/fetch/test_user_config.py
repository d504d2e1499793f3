import pytest
from pip._internal.models.index import PyPI
from rattler import Channel

from imgbuild.errors import BadInput
from imgbuild.fetch.indexes import project_files
from imgbuild.fetch.user_config import channel_index, index_settings


@pytest.fixture
def write(tmp_path, configure):
    configure(PIP_CONFIG_FILE=None, UV_NO_CONFIG=None, XDG_CONFIG_DIRS=tmp_path / "system")

    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    return write


def test_with_no_settings_the_defaults_are_the_clients_own():
    assert index_settings().default.url == PyPI.simple_url
    assert channel_index().url == Channel("conda-forge").base_url


def test_each_level_overrides_the_one_before(write, configure):
    url = "https://{}.example/simple".format
    levels = {
        "pip-user": lambda text: write(".config/pip/pip.conf", f"[global]\nindex_url = {text}"),
        "pip-install": lambda text: write(".pip/pip.conf", f"[install]\nindex-url = {text}"),
        "uv-system": lambda text: write("system/uv/uv.toml", f"index-url = '{text}'"),
        "uv-user": lambda text: write(".config/uv/uv.toml", f"[pip]\nindex-url = '{text}'"),
        "uv-project": lambda text: write(
            "pyproject.toml", f"[[tool.uv.index]]\nurl = '{text}'\ndefault = true"
        ),
        "pip-variable": lambda text: configure(PIP_INDEX_URL=text),
        "uv-variable": lambda text: configure(UV_DEFAULT_INDEX=f"corp={text}"),
    }
    for name, choose in levels.items():
        choose(url(name))
        assert index_settings().default.url == url(name)


def test_extra_indexes_add_up_and_only_remote_ones_solve(write, configure):
    write(".pip/pip.conf", "[global]\nextra-index-url =\n  https://b.example\n  file:///wheels\n")
    configure(UV_INDEX="https://a.example", PIP_INDEX_URL="https://c.example")
    settings = index_settings()
    assert [index.url for index in settings.extras] == [
        "https://a.example",
        "https://b.example",
        "file:///wheels",
    ]
    assert [index.url for index in settings.solving_indexes()] == [
        f"https://{host}.example" for host in "abc"
    ]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (".pip/pip.conf", "index-url = https://me:hunter2@a.example"),
        (".pip/pip.conf", "[install]\ncert = /absent.pem"),
        (".pip/pip.conf", "[install]\ntimeout = soon"),
        ("uv.toml", "index-url = https://me:hunter2@a.example"),
        ("uv.toml", "[[index]]\nname = 'a'"),
    ],
)
def test_a_broken_configuration_is_a_clear_error(write, name, text):
    write(name, text)
    with pytest.raises(BadInput) as caught:
        index_settings()
    assert caught.value.remedy
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (".condarc", "channel_alias: https://me:word@m.example"),
        (".condarc", "custom_channels: {conda-forge: 'https://m.example/'}"),
        (".condarc", "channels: [defaults, 'https://m.example/conda-forge']"),
        (".mambarc", "mirrored_channels: {conda-forge: ['https://m.example/conda-forge']}"),
        (
            ".pixi/config.toml",
            f"[mirrors]\n'{Channel('conda-forge').base_url}' = ['https://m.example/conda-forge']",
        ),
    ],
    ids=range(5),
)
def test_a_conda_mirror_is_found(write, name, text):
    write(name, text)
    assert channel_index().url == "https://m.example/conda-forge/"


def test_no_index_leaves_only_the_find_links(index, publish, configure, tmp_path):
    file = publish(tmp_path / "wheels")
    publish(tmp_path / "wheels", "other")
    configure(PIP_NO_INDEX=1, PIP_FIND_LINKS=tmp_path / "wheels")
    assert index_settings().uv_arguments()[1:] == [
        "--no-index",
        f"--find-links={tmp_path.as_uri()}/wheels",
    ]
    assert [found.filename for found in project_files("tool", index_settings())] == [file.filename]
    assert not index.requests
