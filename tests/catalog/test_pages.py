import re
from dataclasses import replace

import pytest

from imgbuild.errors import BadInput, Refused
from imgbuild.project.catalog import Entry, html_page, markdown_table, update_table
from support.browser import running_browser
from support.cli import ROOT, imgbuild

HOSTILE = """</table><script>document.title = "ran"</script> "a" & 'b' {{ c }} 日本語"""
OLD = Entry(
    name="old",
    description=HOSTILE,
    flavor="runtime",
    platforms=("linux/amd64",),
    cuda="12.1.1",
    cudnn=None,
    python="3.11",
    frameworks={},
    gpus=("sm_70", "sm_86"),
    driver="525.60.13",
    size=1_500_000_000,
    size_is_exact=True,
    state="gpu",
    validation="passed on sm_86",
    commands=("docker pull lab.example/gpu:old",),
)
ENTRIES = [
    OLD,
    replace(
        OLD,
        name="mid",
        cuda="12.10.0",
        frameworks={"torch": "2.3.1", "ctranslate2": "4.4.0"},
        gpu_drivers={"sm_86": "535.54.03"},
    ),
    replace(
        OLD, name="new", cuda="13.0.0", frameworks={"torch": "2.9.0"}, gpus=("sm_86",), driver="580.65.06"
    ),
]


def test_the_table_in_the_docs_is_current():
    imgbuild("catalog", "--into", "docs/images.md", "--check", cwd=ROOT)


def test_the_command_writes_both_pages_with_every_image(tmp_path):
    imgbuild("catalog", "-o", tmp_path, cwd=ROOT)
    names = {path.stem for path in ROOT.glob("images/*.yaml")}
    assert set(re.findall(r"^\| `(.+?)`", (tmp_path / "catalog.md").read_text(), re.MULTILINE)) == names
    assert set(re.findall(r'id="image-(.+?)"', (tmp_path / "index.html").read_text())) == names


def test_a_row_shows_the_stack_the_size_and_the_validation():
    row = "| `old` | 12.1.1 | none | 3.11 | none | 70 86 | ≥ 525.60.13 | 1.50 GB | passed on sm_86 |"
    assert markdown_table([OLD]).splitlines()[2] == row


def test_only_the_table_of_a_document_is_replaced(tmp_path):
    document = tmp_path / "page.md"
    document.write_text("before\n<!-- catalog:start -->\nstale\n<!-- catalog:end -->\nafter\n")
    with pytest.raises(Refused, match="out of date"):
        update_table(ENTRIES, document, check=True)
    update_table(ENTRIES, document)
    assert (
        document.read_text()
        == f"before\n<!-- catalog:start -->\n{markdown_table(ENTRIES)}<!-- catalog:end -->\nafter\n"
    )


def test_a_document_without_markers_is_left_alone(tmp_path):
    with pytest.raises(BadInput, match="catalog:start"):
        update_table(ENTRIES, tmp_path / "absent.md")


def test_a_description_cannot_add_markup():
    assert html_page(ENTRIES).count("<script>") == 1


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with running_browser(tmp_path_factory.mktemp("browser")) as browser:
        yield browser


@pytest.fixture
def page(browser, tmp_path):
    (tmp_path / "index.html").write_text(html_page(ENTRIES))
    browser.call("url", url=(tmp_path / "index.html").as_uri())
    return browser


def shown(page):
    rows = "[...document.querySelectorAll('tbody tr')]"
    return page.script(f"return {rows}.filter(row => row.offsetHeight).map(row => row.id.slice(6)).join(' ')")


@pytest.mark.extended
@pytest.mark.parametrize(
    ("choices", "names"),
    [
        ({"framework": "torch"}, "mid new"),
        ({"framework": "-"}, "old"),
        ({"cuda": "12"}, "old mid"),
        ({"cuda": "12.1"}, "old"),
        ({"gpu": "sm_70"}, "old mid"),
        ({"driver": "580"}, "old mid new"),
        ({"driver": "580.9"}, "old mid"),
        ({"driver": "470"}, ""),
        ({"gpu": "sm_86", "driver": "525"}, "old"),
        ({"gpu": "sm_70", "driver": "525"}, "old mid"),
        ({"framework": "torch", "gpu": "sm_86", "driver": "535.104.05"}, "mid"),
    ],
)
def test_a_reader_filters_the_page(page, choices, names):
    for field, value in choices.items():
        if field == "driver":
            page.type("[name=driver]", value)
        else:
            page.click(f"[name={field}] [value='{value}']")
    assert shown(page) == names


@pytest.mark.extended
def test_a_reader_copies_a_pull_command(page):
    page.click("#image-old button")
    page.type("[name=driver]", "\ue009v")  # Ctrl-V
    assert page.script("return document.forms[0].driver.value") == OLD.commands[0]


@pytest.mark.extended
def test_a_description_shows_as_typed(page):
    assert page.script("return [document.title, document.querySelector('#image-old p').textContent]") == [
        "GPU images",
        HOSTILE,
    ]
