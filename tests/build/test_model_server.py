"""A server with a real model from the hub, a step that reads a secret, and probes with files of their own."""

import json
import re
import shutil
import subprocess

import pytest

from imgbuild.engine.jobs import temporary_tag
from imgbuild.host.cache import cache_root
from imgbuild.oci.store import Store
from support.cli import ROOT
from support.engines import on_podman_first
from support.hub import TOKEN
from support.images import SMALL, Project, file_tree
from support.plain import comparable, plain_build, settings
from support.sources import write_tree

pytestmark = pytest.mark.engine

MODEL = "Xenova/all-MiniLM-L6-v2"
SPEC = f"""
{SMALL}
packages: [onnxruntime, tokenizers<1]
models:
  {MODEL}: {{include: ['*.json', onnx/model_quantized.onnx], aliases: [old/minilm]}}
secrets: [LICENCE]
setup: ['./prepare.sh > /opt/prepared']
user: app
workdir: /srv/app
copy: {{..: .}}
cmd: [python, serve.py]
healthcheck: {{command: [python, ask.py, a, b], interval: 5s, start_period: 1m}}
service_probes: {{ranks: sh tests/rank.sh}}
probe_files: [tests/]
"""
FILES = {
    "prepare.sh": '#!/bin/sh\necho "${#LICENCE} $(cat /proc/sys/kernel/random/uuid)"\n',
    "ask.py": """
import sys, urllib.request
print(urllib.request.urlopen("http://localhost:8000/" + "/".join(sys.argv[1:])).read().decode())
""",
    "tests/rank.sh": 'test "$(python ask.py $(cat tests/words))" = kitten',
    "tests/words": "cat invoice kitten volcano",
    "serve.py": f"""
import http.server, signal, sys, huggingface_hub, numpy, onnxruntime, tokenizers
tokenizer = tokenizers.Tokenizer.from_pretrained("old/minilm")
path = huggingface_hub.hf_hub_download("{MODEL}", "onnx/model_quantized.onnx")
session = onnxruntime.InferenceSession(path)
def embed(text):
    ids = numpy.array([[*filter(None, tokenizer.encode(text).ids)]])
    inputs = dict(input_ids=ids, attention_mask=ids * 0 + 1, token_type_ids=ids * 0)
    vector = session.run(None, inputs)[0][0].mean(0)
    return vector / numpy.linalg.norm(vector)
def nearest(word, *others):
    return max(others, key=lambda other: embed(other) @ embed(word))
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(nearest(*self.path[1:].split("/")).encode())
if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    http.server.HTTPServer(("", 8000), Handler).serve_forever()
""",
}
SECRET = "first-half-9f2c\nsecond-half-77ab\n"


@pytest.fixture(scope="module")
def served(podman, small_image, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("served"), podman, {"LICENCE": SECRET})
    write_tree(project.folder, FILES)
    (project.folder / "prepare.sh").chmod(0o755)
    project.spec("served", SPEC)
    project.result = json.loads(project("build", "served", "--json").stdout)
    return project


def test_the_model_loads_and_the_service_answers_and_stops(served):
    checks = {it["id"]: it for it in served.result["checks"] if it["id"].startswith(("model.", "service."))}
    assert {name: it["status"] for name, it in checks.items()} == dict.fromkeys(
        [f"model.{MODEL}", "service.starts", "service.ranks", "service.stops"], "passed"
    )
    assert "onnxruntime loads it" in checks[f"model.{MODEL}"]["summary"]
    paths = file_tree(Store().get(served.result["image"]))
    assert "/srv/app/serve.py" in paths and not any(it.startswith("/srv/app/tests") for it in paths)
    inspect = [*served.running.engine.cli(), "image", "inspect", served.result["image"]]
    assert json.loads(subprocess.check_output(inspect))[0]["Healthcheck"]["Interval"] == 5 * 10**9


def test_any_user_gets_the_locked_files_and_can_still_download_others(served, hub):
    hub.commit(MODEL, {"config.json": b"a newer commit"})
    hub.commit("acme/other", {"config.json": b"downloaded"})
    code = f"""
import serve, huggingface_hub as hub
print(serve.nearest("river", "tax", "stream"), open(hub.hf_hub_download("acme/other", "config.json")).read())
print(hub.file_exists("{MODEL}", "README.md"), len(hub.list_repo_files("{MODEL}")))
print(open(hub.snapshot_download("{MODEL}", local_dir="/tmp/copy") + "/config.json").read()[0])
"""
    options = ["--user=4242", "--read-only", "--network=host", f"--env=HF_ENDPOINT={hub.url}"]
    said = served("run", "served", *options, "--", "python", "-c", code).stdout
    assert said == "stream downloaded\nFalse 5\n{\n" and len(hub.sent) == 1


def test_an_edit_repeats_no_step_and_the_published_image_is_probed_without_the_project(
    served, registry, tmp_path
):
    first = Store().get(served.result["image"])
    served("publish", "served", "--to", f"{registry.host}/gpu", "--allow-no-gpu")
    with (served.folder / "serve.py").open("a") as stream:
        stream.write("# edited\n")
    served.env = {}
    assert served.build("served", "--offline").layers[:-1] == first.layers[:-1]
    assert served.shell("served", "cut -d' ' -f1 /opt/prepared") == f"{len(SECRET)}\n"

    reference, elsewhere = f"{registry.host}/gpu:served", Project(tmp_path, served.running)
    elsewhere.env = {"IMGBUILD_CACHE": str(tmp_path / "cache")}
    assert re.search(r"passed +service.ranks", elsewhere("probe", reference, "--only=service").stdout)
    (model,) = (
        it for it in json.loads(elsewhere("sbom", reference).stdout)["components"] if it["name"] == MODEL
    )
    commit = json.loads(served("show", "served", "--json").stdout)["models"][MODEL]
    assert (model["version"], model["licenses"][0]["license"]["id"]) == (commit, "Apache-2.0")
    statements = (
        it.read_bytes() for it in registry.folder.glob("data/**/blobs/**/data") if it.stat().st_size < 10**5
    )
    assert any(b"slsa.dev" in it and f'"gitCommit":"{commit}"'.encode() in it for it in statements)


def test_a_secret_must_be_set_and_reaches_no_layer_or_log(project):
    project.spec("telling", "secrets: [LICENCE]\nsetup: ['echo \"$LICENCE\" | base64 > /opt/kept']")
    assert "LICENCE is not set" in project("build", "telling", status=2).stderr
    project.env = {"LICENCE": SECRET}
    assert "the value of LICENCE is in /opt/kept" in project("build", "telling", status=1).stderr
    project.spec("telling", "secrets: [LICENCE]\nrun: ['echo \"$LICENCE\"; false']")
    said = project("build", "telling", status=1).stderr
    assert "****" in said and "-half-" not in said


@pytest.mark.extended
def test_a_changed_or_unloadable_model_fails_and_its_own_code_runs_only_if_allowed(project, hub):
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    own = b"open('/tmp/ran', 'w').close(); raise SystemError('its code ran')"
    hub.commit(
        "acme/own", {"config.json": json.dumps(config).encode(), "own.py": own, "model.safetensors": b""}
    )
    hub.files |= {"/broken.onnx": b"no graph", "/a.txt": b"a"}
    project.env = hub.env

    def statuses(entry):
        models = f"{{acme/own: {entry}, {hub.url}/broken.onnx: , {hub.url}/a.txt: {{to: /srv/app/m/}}}}"
        steps = "user: app\nworkdir: /srv/app\nrun: [echo b > m/a.txt]\nprobes: {writes: touch new}"
        project.spec("faulty", f"packages: [transformers, onnxruntime]\nmodels: {models}\n{steps}")
        checks = json.loads(project("build", "faulty", "--json", status=1).stdout)["checks"]
        return {it["id"]: f"{it['status']}: {it['summary']}" for it in checks}

    found = statuses("{}")
    assert re.match("warning: .*runs its own code", found["model.acme/own"])
    assert re.match("failed: it does not load", found["model.broken.onnx"])
    assert found["model.a.txt"] == "failed: /srv/app/m/a.txt is not the locked file"
    assert found["spec.writes"].startswith("passed")
    assert re.match("failed: .*its code ran", statuses("{trust_remote_code: true}")["model.acme/own"])


@pytest.mark.extended
@on_podman_first
def test_the_dockerfile_a_remote_cache_and_an_offline_build_give_the_same(project, any_engine, hub, registry):
    project.running, project.env = any_engine, hub.env | {"HF_TOKEN": TOKEN}
    hub.commit("acme/gated", {"config.json": b"{}", "model.safetensors": bytes(range(256)) * 40_000})
    hub.gated.add("acme/gated")
    hub.files["/vad.onnx"] = b"vad"
    write_tree(project.folder, {"tools/make.sh": "echo made > /opt/made", "app.py": "", "ca": ""})
    project.spec("below", "copy: {../ca: /opt/}\nrun: [cp /opt/ca /opt/ca2]")
    keys = (
        "secrets: [HF_TOKEN]\nsetup: [sh ./tools/make.sh]\nuser: app\nworkdir: /srv/app\ncopy: {../app.py: .}"
    )
    keys += "\nhealthcheck: {command: test -e app.py, retries: 2}\ncmd: [sleep, '60']"
    project.spec("same", f"extends: below\nmodels: [acme/gated, {hub.url}/vad.onnx]\n{keys}")
    project("fetch", "same")
    hub.sent.clear()
    image = project.build("same", "--offline")
    assert not hub.sent and TOKEN not in str(image.settings)

    with temporary_tag(any_engine.engine) as tag:
        plain = plain_build(project, "same", tag, f"HF_ENDPOINT={hub.url}", secrets={"HF_TOKEN": TOKEN})
    assert (comparable(plain), settings(plain)) == (comparable(image), settings(image))

    project("probe", "same")
    project("publish", "same", "--to", f"{registry.host}/gpu", "--allow-no-gpu")
    (weights,) = (it for it in image.layers if it.diff_id == it.blob.digest and it.blob.size > 10**7)
    project("prune", "--image", "same")
    assert not list(cache_root().glob(f"oci/blobs/sha256/{weights.diff_id[7:]}"))
    hub.sent.clear()
    assert weights in project.build("same", "--load", "--cache-from", f"{registry.host}/gpu").layers
    assert not hub.sent


@pytest.mark.extended
@pytest.mark.timeout(1800)
def test_the_speech_servers_page_runs(project, registry):
    shutil.copytree(ROOT / "examples/speech-server", project.folder, ignore=shutil.ignore_patterns("images"))
    page = (ROOT / "docs/models.md").read_text()
    added = re.search(r"(?s)```yaml\n(.*?)```", page)[1]
    project("init", "speech-server")
    with (project.folder / "images/speech-server.yaml").open("a") as spec:
        spec.write(added)
    assert added in (ROOT / "examples/speech-server/images/speech-server.yaml").read_text()
    try:
        said = project("build", "speech-server", "--verbose").stdout
        assert re.search(r"passed +service.transcribes", said) and "WhisperForConditionalGeneration" in said
        project("publish", "speech-server", "--to", f"{registry.host}/gpu", "--allow-no-gpu")
    finally:
        project("prune", "--image", "speech-server")
