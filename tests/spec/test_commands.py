import json
import re
import ssl
import subprocess
import sys

import jsonschema
import pytest
import trustme
import yaml

from imgbuild.errors import BadInput
from imgbuild.host.files import shipped
from imgbuild.spec.document import json_schema
from imgbuild.spec.loading import load_spec, new_spec, project_specs
from support.cli import ROOT, imgbuild

FLAGSHIP = "cu121-cudnn8-runtime"


def test_a_name_is_found_in_any_case(write):
    path = write("Speech_Stack.yml", "cuda: 12.1")
    spec = load_spec("SPEECH-stack")
    assert (spec.name, spec.path, spec.lock_path.name) == ("speech_stack", path, "Speech_Stack.lock")


def test_a_project_spec_hides_the_shipped_one_and_may_extend_it(write):
    path = write(f"{FLAGSHIP}.yaml", f"extends: {FLAGSHIP}")
    spec = load_spec(FLAGSHIP)
    assert (spec.path, spec.parent.path) == (path, shipped("images") / path.name)


def test_two_files_for_one_name_are_refused(write):
    write("a.yaml", "cuda: 12.1")
    write("a.yml", "cuda: 12.4")
    with pytest.raises(BadInput, match="name the same image"):
        load_spec("a")


def test_a_file_name_that_cannot_be_a_tag_is_refused(write):
    with pytest.raises(BadInput, match="such as my-spec-1"):
        load_spec(write("my spec (1).yaml", "cuda: 12.1"))


def test_list_shows_the_project_and_the_catalog_despite_a_broken_spec(write):
    write("mine.yml", "description: |\n  Für\n  uns\ncuda: 12.1")
    write("broken.yaml", "[")
    listed = {entry["name"]: entry["description"] for entry in json.loads(imgbuild("list", "--json").stdout)}
    assert {"broken", FLAGSHIP} < listed.keys()
    assert listed["mine"] == "Für uns"


def test_list_loads_no_slow_library():
    result = imgbuild("list", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert FLAGSHIP in result.stdout
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert imported & {"yaml", "imgbuild.spec.document", "httpx", "rattler", "jinja2"} == {"yaml"}


def test_new_writes_an_overlay_whose_comments_work(project):
    (project / "images").rmdir()
    imgbuild("new", "Speech", "--from", FLAGSHIP.upper())
    spec = load_spec("speech")
    assert (spec.parent.name, spec.packages) == (FLAGSHIP, spec.parent.packages)
    assert f"extends: {FLAGSHIP}\n" in spec.path.read_text()

    spec.path.write_text(re.sub(r"(?m)^# (?=\w+:)", "", spec.path.read_text()))
    assert load_spec("speech").user == "app"


def test_new_reaches_a_parent_elsewhere_by_a_relative_path(project):
    (project / "team: a").mkdir()
    (project / "team: a/base.yaml").write_text("cuda: 12.1")
    path = new_spec("app", "team: a/base.yaml")
    assert 'extends: "../team: a/base.yaml"' in path.read_text()
    assert load_spec("app").cuda == "12.1"


@pytest.mark.parametrize("name", ["my_app", "My-App", "my_app.yaml", FLAGSHIP, "../escape", ""])
def test_new_neither_overwrites_nor_hides_nor_strays(write, project, name):
    path = write("my_app.yml", "precious")
    with pytest.raises(BadInput):
        new_spec(name, FLAGSHIP)
    assert list(project.rglob("*.y*ml")) == [path]
    assert path.read_text() == "precious"


def test_a_misspelt_image_exits_2_with_the_nearest_name():
    assert (
        f"Did you mean {FLAGSHIP}?" in imgbuild("new", "a", "--from", "cu121-cudn8-runtime", status=2).stderr
    )


@pytest.mark.parametrize("words", ["imgbuild new a --from spe", "imgbuild build spe"])
def test_the_shell_completes_image_names(write, words):
    write("speech.yaml", "cuda: 12.1")
    env = {"_IMGBUILD_COMPLETE": "complete_bash", "COMP_WORDS": words, "COMP_CWORD": str(words.count(" "))}
    assert imgbuild(env=env).stdout.split() == ["speech"]


def test_schema_prints_the_committed_schema():
    assert imgbuild("schema").stdout == (ROOT / "spec.schema.json").read_text()


def test_the_schema_accepts_the_catalog():
    validator = jsonschema.Draft7Validator(json_schema())
    validator.check_schema(validator.schema)
    specs = project_specs()
    assert specs
    for spec in specs:
        validator.validate(yaml.safe_load(spec.path.read_text()))


@pytest.mark.parametrize(
    "text", ["apt: [git]", "{cuda: 12.1, pakages: []}", "cuda: [12]", "{cuda: 12, flavor: x}"]
)
def test_the_schema_rejects_bad_specs(text):
    assert not jsonschema.Draft7Validator(json_schema()).is_valid(yaml.safe_load(text))


def test_every_keys_example_loads(write, load):
    for name in ("requirements.txt", "Dockerfile.j2", "../tests/call.py"):
        write(name, "")
    examples = {key: entry["examples"][0] for key, entry in json_schema()["properties"].items()}
    jsonschema.validate(examples, json_schema())
    write("certs/acme-root.crt", (ROOT / "examples/company-base/images/certs/acme-root.crt").read_text())
    del examples["extends_key"]  # It goes with a published parent.
    assert load(json.dumps(examples)).origins.keys() == examples.keys()


def test_the_manuals_specs_load(load):
    examples = re.findall(r"(?s)```yaml\n(.*?)```", (ROOT / "docs/spec.md").read_text())
    assert examples
    for text in examples:
        assert "torch" in [package.name for package in load(text).packages]


def test_the_generated_files_are_current():
    result = subprocess.run(
        [sys.executable, ROOT / "scripts/update-docs", "--check"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


def test_certificates_are_read_as_people_save_them_and_a_key_is_left_behind(write, load):
    first, second = trustme.CA(), trustme.CA()
    pems = [it.cert_pem.bytes().decode() for it in (first, second)]
    path = write("ca.pem", "")
    for data, expected in (
        (pems[0].replace("\n", "\r\n").encode("utf-8-sig"), pems[:1]),
        (pems[0].encode("utf-16"), pems[:1]),
        (ssl.PEM_cert_to_DER_cert(pems[0]), pems[:1]),
        (b"Bag Attributes\n" + first.private_key_pem.bytes() + "".join(pems * 2).encode(), pems),
    ):
        path.write_bytes(data)
        assert list(load("cuda: 12.1\ncertificates: ca.pem").certificates) == expected
    for data in (b"", first.private_key_pem.bytes(), (pems[0][:200] + pems[0][300:]).encode()):
        path.write_bytes(data)
        with pytest.raises(BadInput, match="holds no certificate"):
            load("cuda: 12.1\ncertificates: ca.pem")
