import pytest

from imgbuild.errors import BadInput
from imgbuild.image.render import BLOCKS, render_context
from imgbuild.spec.loading import load_spec
from support.images import Project
from support.locks import make_lock

EXTENDS = '{% extends "Dockerfile.j2" %}\n'


@pytest.fixture
def dockerfile(tmp_path):
    def rendered(template, more=""):
        spec = Project(tmp_path).spec("x", f"template: Dockerfile.j2\n{more}")
        spec.with_name("Dockerfile.j2").write_text(template)
        return render_context(load_spec(str(spec)), make_lock())["Dockerfile"].decode()

    return rendered


@pytest.mark.parametrize("block", BLOCKS)
def test_each_block_takes_whole_lines(dockerfile, block):
    text = dockerfile(EXTENDS + "{% block " + block + " %}RUN echo {{ stack.cuda }}{% endblock %}")
    assert "\nRUN echo 12.1.1\n" in text


def test_super_keeps_the_specs_steps(dockerfile):
    text = dockerfile(EXTENDS + "{% block steps %}{{ super() }}RUN second{% endblock %}", "run: [first]")
    assert text.index("first") < text.index("\nRUN second")


def test_a_fork_can_ask_for_the_builds_mirrors(dockerfile):
    text = dockerfile(EXTENDS + '{% block os_end %}{{ run("apt_update") }}{% endblock %}')
    assert '". /run/tools/os/build.sh; apt_update"]' in text


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("{% block steps %}{{ nonsense }}{% endblock %}", "'nonsense' is undefined"),
        ("{% block steps %}{% if %}{% endblock %}", "Expected an expression"),
        ("{% block steps %}{{ 1 / 0 }}{% endblock %}", "division by zero"),
        ("{% block os_ned %}{% endblock %}", "did you mean os_end"),
        ("{{ 'RUN lost' }}", "text outside a block"),
        ("{% block steps %}{{ spec.__class__.__mro__ }}{% endblock %}", "unsafe"),
        ("{% block steps %}{{ spec.path.read_text() }}{% endblock %}", "unsafe"),
        ("{% block steps %}{{ base.parse_file('x.yaml') }}{% endblock %}", "unsafe"),
        ("{% block steps %}{% include 'x.yaml' %}{% endblock %}", "cannot be included"),
        ("{% block steps %}{{ 'a\\nb' | quoted }}{% endblock %}", "line break"),
    ],
)
def test_an_error_names_the_template_and_its_line(dockerfile, body, reason):
    with pytest.raises(BadInput, match=rf"Dockerfile\.j2:3: .*{reason}"):
        dockerfile(f"{EXTENDS}\n{body}")


def test_a_template_must_extend_the_stock_one(dockerfile):
    with pytest.raises(BadInput, match=r"Dockerfile\.j2:1: a template must start with"):
        dockerfile("FROM scratch\n")
