"""Models are locked, fetched and packed with no engine, against a hub on loopback."""

import hashlib
import json
import os
import random
import subprocess
import sys
import tarfile
from dataclasses import replace

import pytest
import uv

from imgbuild.context import Context
from imgbuild.errors import BadInput, Refused, SurroundingsError
from imgbuild.fetch.digest import spec_digest
from imgbuild.fetch.weights import default_files
from imgbuild.host import cache
from imgbuild.image.models import describe_models, pack_models, plan_model_layers, warn_of_limits
from imgbuild.lock import ModelFile, lock_changes, read_lock, write_lock
from imgbuild.oci.store import Store
from imgbuild.solve.pins import Upgrade, lock_status
from imgbuild.solve.update import ensure_lock, update_lock
from imgbuild.spec.loading import load_spec
from support.cli import ROOT, imgbuild
from support.hub import TOKEN
from support.locks import make_lock

WEIGHTS = random.Random(0).randbytes(9_000_000)
FILES = {
    "config.json": b"{}",
    "model.safetensors": WEIGHTS,
    "pytorch_model.bin": b"old",
    "tf_model.h5": b"tf",
}


@pytest.fixture
def specs(hub, tmp_path, empty_cache, monkeypatch):
    """Write a spec whose packages are locked already."""
    for name, value in hub.env.items():
        monkeypatch.setenv(name, value)
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub.cache / "hub"))
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(hub.cache / "token"))
    hub.first = hub.commit("acme/speech", FILES)

    def write(models, name="app", start="cuda: 12.1"):
        (tmp_path / f"{name}.yaml").write_text(f"{start}\nmodels: {models}\n")
        spec = load_spec(tmp_path / f"{name}.yaml")
        if not spec.lock_path.exists():
            write_lock(spec.lock_path, make_lock().model_copy(update={"spec_digest": spec_digest(spec)}))
        return spec

    return write


def packed(spec, **settings):
    lock, indexes = ensure_lock(spec), replace(Context().indexes, retries=1, **settings)
    return [pack_models(Store(), it, spec, indexes) for it in plan_model_layers(spec, lock.models, 10)]


def test_the_lock_has_the_commit_one_format_and_no_address(specs, hub, capsys):
    hub.files["/v/vad.onnx"], hub.renamed["speech"] = b"vad", "acme/speech"
    spec = specs(f"[acme/speech, '{hub.url}/v/vad.onnx?download=1']")
    speech, vad = ensure_lock(spec).models
    assert (speech.commit, speech.aliases, speech.license) == (hub.first, ("speech",), "mit")
    assert [(it.path, it.size, it.sha256) for it in (*speech.files, *vad.files)] == [
        (path, len(content), hashlib.sha256(content).hexdigest())
        for path, content in {"config.json": b"{}", "model.safetensors": WEIGHTS, "vad.onnx": b"vad"}.items()
    ]
    assert (
        "left out; `include` chooses otherwise: pytorch_model.bin (3 B), tf_model.h5"
        in capsys.readouterr().err
    )
    assert "127.0.0.1" not in spec.lock_path.read_text() and "safetensors" not in str(hub.sent)
    shown = json.loads(imgbuild("show", spec.path, "--json", "--offline").stdout)["models"]
    assert shown == {"acme/speech": hub.first, f"{hub.url}/v/vad.onnx?download=1": vad.files[0].sha256}


def test_a_pin_moves_only_when_it_is_asked_to(specs, hub):
    hub.files["/vad.onnx"] = b"one"
    first = ensure_lock(specs(f"[acme/speech, {hub.url}/vad.onnx]"))
    newer, hub.files["/vad.onnx"] = hub.commit("acme/speech", FILES | {"config.json": b"{ }"}), b"two"
    spec = specs(f"{{acme/speech: {{include: ['*.bin']}}, {hub.url}/vad.onnx: {{to: /srv/}}}}")
    assert lock_status(spec).state == "stale"
    with pytest.raises(Refused, match="`models` has changed"):
        ensure_lock(spec, locked=True)
    kept = update_lock(spec, Upgrade(), Context()).lock
    assert [it.version for it in kept.models] == [it.version for it in first.models]
    assert [it.path for it in kept.models[0].files] == ["pytorch_model.bin"]
    moved = update_lock(spec, Upgrade(packages=("acme/speech",)), Context()).lock
    assert [it.version for it in moved.models] == [newer, first.models[1].version]
    assert [it.name for it in lock_changes(kept, moved)] == ["model acme/speech"]
    imgbuild("lock", spec.path, "--upgrade-package", "vad.onnx", env=hub.env)
    assert read_lock(spec.lock_path).models[1].version == hashlib.sha256(b"two").hexdigest()


def test_a_child_takes_its_parents_commit(specs, hub):
    ensure_lock(specs("[acme/speech]"))
    hub.commit("acme/speech", FILES | {"config.json": b"{ }"})
    assert ensure_lock(specs("[]", "child", "extends: app.yaml")).models[0].commit == hub.first


@pytest.mark.parametrize(
    ("models", "error", "said"),
    [
        ("[acme/absent]", Refused, "app.yaml:2: the hub has no model acme/absent"),
        ("[acme/gated]", Refused, "acme/gated is gated.*\n.*HF_TOKEN"),
        ("{acme/speech: {revision: v9}}", Refused, "has no revision v9"),
        ("{acme/speech: {include: '*.onnx'}}", BadInput, "no file of acme/speech is left.*\nIt has: model"),
        ("[acme/quantised]", BadInput, "several quantisations"),
        ("[acme/escaping]", Refused, "no image can hold: '../x.json'"),
        ("[HUB/a/b/resolve/main/gone.onnx]", SurroundingsError, "401"),
        (f"['HUB/vad.onnx#sha256={'0' * 64}']", Refused, "and not the spec's"),
        ("['https://me:pw@files.example/a.onnx']", BadInput, "no password"),
        ("[openai/whisper/tiny]", BadInput, "not a repository"),
        ("{acme/speech: {to: /tmp/speech}}", BadInput, "is the system's own"),
        ("{acme/speech: {revison: main}}", BadInput, "unknown key 'revison'"),
        ("{a/b: {to: /m}, c/d: {to: /m/}}", BadInput, "two entries would be at"),
        ("{'HUB/vad.onnx': {include: x}}", BadInput, "is for a repository"),
    ],
)
def test_what_cannot_be_locked(specs, hub, models, error, said):
    hub.commit("acme/gated", FILES)
    hub.gated.add("acme/gated")
    hub.commit("acme/quantised", {"m.Q4_K_M.gguf": b"4", "m.Q8_0.gguf": b"8"})
    hub.commit("acme/escaping", {"../x.json": b"{}"})
    hub.files["/vad.onnx"] = b"vad"
    with pytest.raises(error, match=said):
        ensure_lock(specs(models.replace("HUB", hub.url)))


def test_the_token_goes_to_the_hub_alone(specs, hub, monkeypatch, capsys):
    hub.gated.add("acme/speech")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    spec = specs("[acme/speech]")
    packed(spec)
    assert {path.split("/")[1]: login for path, _, login in hub.sent} == {
        "acme": f"Bearer {TOKEN}",
        "cdn": None,
    }
    assert TOKEN not in spec.lock_path.read_text() + capsys.readouterr().err


def test_layers_have_fixed_digests_and_a_new_commit_keeps_that_of_the_weights(specs, hub):
    hub.renamed["speech"] = "acme/speech"
    weights, rest = packed(spec := specs("[acme/speech]"))
    assert (
        weights.blob.digest
        == weights.diff_id
        == "sha256:fe16591c002eb030317e58a410129c1dfc96c1645843edf912dbe04e66ce5124"
    )
    with tarfile.open(Store().path(rest.blob.digest)) as archive:
        assert (
            archive.extractfile("opt/models/hub/models--acme--speech/refs/main").read() == hub.first.encode()
        )
        assert archive.getmember("opt/models/hub/models--speech").linkname == "models--acme--speech"
    assert not list(cache.Folder.DOWNLOADS.path().glob("*/model.safetensors"))
    hub.commit("acme/speech", FILES | {"config.json": b"{ }"})
    update_lock(spec, Upgrade(packages=("acme/speech",)), Context())
    again = packed(spec)
    assert again[0] == weights and again[1] != rest


_BY_NAME = """
import sys, baked_models as baked
baked.HUB, baked.MODELS_FILE = sys.argv[1] + baked.HUB, sys.argv[1] + "/models.json"
baked.start()
import huggingface_hub as hub
for name in ("acme/speech", "speech"):
    assert open(hub.hf_hub_download(name, "config.json", cache_dir="elsewhere")).read() == "{}"
    assert hub.snapshot_download(name, allow_patterns="*.json").startswith(sys.argv[1])
    assert hub.try_to_load_from_cache(name, "model.safetensors", None, "main")
    assert (hub.file_exists(name, "config.json"), hub.file_exists(name, "tf_model.h5")) == (True, False)
    assert (hub.model_info(name).sha, len(hub.list_repo_files(name))) == (sys.argv[2], 2)
assert open(hub.snapshot_download("acme/speech", local_dir="copy") + "/config.json").read() == "{}"
try:
    sys.exit(hub.hf_hub_download("acme/speech", "tf_model.h5"))
except hub.utils.EntryNotFoundError:
    pass
assert open(hub.hf_hub_download("acme/speech", "config.json", revision=sys.argv[3])).read() == "newer"
"""


@pytest.mark.parametrize(
    "release", [None, *(pytest.param(it, marks=pytest.mark.extended) for it in ("0.20.3", "0.36.0", "1.1.0"))]
)
def test_the_library_gets_the_locked_commit_by_name_and_asks_the_hub_only_for_others(
    specs, hub, tmp_path, release
):
    hub.renamed["speech"] = "acme/speech"
    for layer in packed(spec := specs("[acme/speech]")):
        with tarfile.open(Store().path(layer.blob.digest)) as archive:
            archive.extractall(tmp_path, filter="tar")
    (tmp_path / "models.json").write_text(json.dumps(describe_models(spec, ensure_lock(spec))))
    newer, hub.sent = hub.commit("acme/speech", {"config.json": b"newer"}), []
    python = [sys.executable]
    if release:
        python = [
            uv.find_uv_bin(),
            "run",
            "-q",
            "--no-project",
            f"--with=huggingface_hub=={release}",
            "python",
        ]
    env = {**os.environ, "PYTHONPATH": str(ROOT / "templates/tools/image")}
    subprocess.run([*python, "-Bc", _BY_NAME, tmp_path, hub.first, newer], env=env, cwd=tmp_path, check=True)
    assert [path for path, *_ in hub.sent] == [f"/acme/speech/resolve/{newer}/config.json"]


def test_a_broken_download_resumes_and_a_changed_file_is_refused(specs, hub):
    ensure_lock(spec := specs("[acme/speech]"))
    hub.cut_after = 5_000_000
    with pytest.raises(SurroundingsError, match="carries on where it stopped"):
        packed(spec)
    hub.cut_after, hub.sent = None, []
    packed(spec)
    assert [start for _, start, _ in hub.sent] == [5_000_000]
    hub.files = dict.fromkeys(hub.files, WEIGHTS[::-1])
    with pytest.raises(SurroundingsError, match="does not match the sha256 hash in the lock"):
        packed(spec)


def test_the_users_own_cache_serves_unless_it_is_damaged(specs, hub, capsys):
    ensure_lock(spec := specs("[acme/speech]"))
    with pytest.raises(SurroundingsError, match="--offline forbids"):
        packed(spec, offline=True)
    held = hub.cache / f"hub/models--acme--speech/snapshots/{hub.first}/model.safetensors"
    held.parent.mkdir(parents=True)
    held.write_bytes(WEIGHTS)
    good = packed(spec, offline=True)
    held.write_bytes(WEIGHTS[::-1])
    assert packed(spec) == good and held.read_bytes() == WEIGHTS[::-1]
    assert "is not the locked file" in capsys.readouterr().err


def test_a_full_disk_is_found_before_the_download(specs, hub, monkeypatch):
    ensure_lock(spec := specs("[acme/speech]"))
    monkeypatch.setattr(cache, "_free", lambda path: 12_000_000)
    with pytest.raises(SurroundingsError, match="needs about 18 MB of free disk"):
        packed(spec)
    assert "cdn" not in str(hub.sent)


def test_many_shards_share_layers_and_a_layer_that_registries_refuse_is_named(specs, capsys):
    lock = ensure_lock(spec := specs("[acme/speech]"))
    shards = tuple(ModelFile(path=f"{n}.safetensors", size=6 * 10**9, sha256=f"{n:064x}") for n in range(9))
    lock = lock.model_copy(update={"models": (lock.models[0].model_copy(update={"files": shards}),)})
    warn_of_limits(plan_model_layers(spec, lock.models, 10))
    assert "warning" not in capsys.readouterr().err
    warn_of_limits(layers := plan_model_layers(spec, lock.models, 6))
    assert [len(it.files) for it in layers] == [2, 2, 2, 2, 1, 0]
    assert "12.00 GB, which is over the limit of GHCR (10.00 GB) and ECR Public" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("taken", "left"),
    [
        (
            "config.json model.safetensors README.md 1_Pooling/config.json 2_Dense/pytorch_model.bin",
            ".gitattributes pytorch_model.bin tf_model.h5 flax_model.msgpack rust_model.ot 64.tflite "
            "onnx/model.onnx onnx/config.json openvino/openvino_model.bin "
            "coreml/a.mlpackage/Data/weights/weight.bin",
        ),
        (
            "model-00001-of-00002.safetensors model-00002-of-00002.safetensors model.safetensors.index.json",
            "consolidated.safetensors pytorch_model-00001-of-00002.bin pytorch_model.bin.index.json "
            "model.fp32-00001-of-00002.safetensors model.safetensors.index.fp32.json "
            "original/consolidated.00.pth",
        ),
        (
            "model_index.json unet/config.json unet/diffusion_pytorch_model.safetensors "
            "vae/m.fp16.safetensors",
            "v1-5.safetensors v1-5.ckpt unet/diffusion_pytorch_model.bin "
            "unet/diffusion_pytorch_model.fp16.safetensors "
            "unet/diffusion_pytorch_model.non_ema.safetensors unet/model.onnx unet/openvino_model.xml",
        ),
        (
            "config.json onnx/encoder.onnx onnx/encoder.onnx_data onnx/decoder.onnx",
            "onnx/encoder_quantized.onnx onnx/encoder_fp16.onnx onnx/encoder_fp16.onnx_data "
            "onnx/decoder_q4f16.onnx",
        ),
        ("pytorch_model.bin spiece.model", "tf_model.h5 training_args.bin checkpoint-500/model.safetensors"),
        ("model.bin vocabulary.txt", ""),
    ],
)
def test_one_format_and_one_precision_by_default(taken, left):
    assert default_files(dict.fromkeys([*taken.split(), *left.split()], 100)) == taken.split()


def test_a_small_pickle_of_its_own_stays():
    sizes = {"model.safetensors": 1000, "speakers.pt": 10, "last.ckpt": 900}
    assert default_files(sizes) == ["model.safetensors", "speakers.pt"]


def test_no_command_pays_for_the_hubs_library():
    said = imgbuild("show", "cu121-cudnn8-runtime", "--offline", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "imgbuild.fetch.models" in said and "huggingface_hub" not in said
