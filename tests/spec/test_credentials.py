"""What counts as a credential, in files and in a spec."""

import base64
import compileall
import json
import os
import string
import sys
import textwrap
from pathlib import Path

import certifi
import pytest
import trustme
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, pkcs12

from imgbuild.host.credentials import redact
from imgbuild.spec.credentials import holds_credentials
from support.credentials import GITHUB, HEX, HF, LETTERS, WORD, noise, pem
from support.sources import write_tree

KEY = pem()
AWS_ID = "AKIA" + noise(16, string.ascii_uppercase + "234567")
BASIC = base64.b64encode(f"me:{WORD}".encode()).decode()


def notebook(source):
    picture = {"data": {"image/png": noise(4000) * 400}}
    return json.dumps({"cells": [{"outputs": [picture]}, {"source": [source]}, {"outputs": [picture]}]})


SECRET = {
    ".netrc": "machine a login me password word",
    ".ssh/id_ecdsa": "anything",
    "deploy_key": pem("OPENSSH PRIVATE KEY"),
    ".aws/credentials": "[default]",
    ".pypirc": "[pypi]",
    ".envrc": "export A=1",
    "prod.env": "DB_PASSWORD=postgres",
    ".streamlit/secrets.toml": "a = 1",
    "service-account.json": json.dumps({"private_key": "short"}),
    ".cache/huggingface/token": "word",
    ".env": "PORT=1\r\n# OLD_TOKEN=word\r\n",
    "a/.env.production": f"OPENAI_KEY={noise(24)}",
    "b.env": f"OURS={noise(32, HEX)}",
    "c.env": "word",
    ".netrc.bak": "word",
    "Dockerfile": "ENV PGPASSWORD word",
    "pod.yaml": f"- name: DB_PASSWORD\n  value: {WORD}",
    ".env.local": "DATABASE_URL=postgres://app:app@db/app",
    ".env.example": f"HF_TOKEN={HF}",
    "windows.env": "API_KEY=word\r\n".encode("utf-16"),
    "marked.env": "API_KEY=word\r\n".encode("utf-8-sig"),
    ".npmrc": "//registry.example/:_authToken=word",
    "pip.conf": "[global]\nindex-url = https://me:word@index.example/simple",
    "requirements.txt": f"-i https://me:{WORD}@index.example/simple\nsix",
    "pyproject.toml": f'url = "https://{noise(32)}@index.example/simple"',
    ".git-credentials": "word",
    ".pgpass": "db:5432:*:me:word",
    "logins": f"machine a\n  login me\n  password {WORD}",
    "cluster.yaml": "kind: Config\nusers:\n- user:\n    token: word",
    "k8s/db.yaml": "kind: Secret\ndata:\n  password: d29yZA==",
    "k8s/tls.txt": "tls.key: " + base64.b64encode(KEY.encode()).decode(),
    ".docker/config.json": json.dumps({"auths": {"a": {"auth": BASIC}}}),
    "adc.json": json.dumps({"type": "authorized_user", "refresh_token": "1//word"}),
    "project-4f2a.json": json.dumps({"private_key": KEY}),
    "jwk.json": json.dumps({"kty": "EC", "d": noise(43)}),
    ".azure/msal_token_cache.json": "{}",
    "kaggle.json": json.dumps({"username": "me", "key": noise(32, HEX)}),
    "rclone.conf": "[a]\npass = word",
    ".s3cfg": "[default]",
    "terraform.tfstate.backup": "{}",
    "conf/db-secrets.yaml": "db:\n  password: word",
    "conf/db.yaml": f"db:\n  password: {WORD}",
    "conf/llm.json": json.dumps({"apiKey": noise(32, HEX)}),
    "secrets/db": "word\n",
    "db_password.txt": "word\n",
    "config/master.key": noise(32, HEX),
    "notes.md": f"Ours is {GITHUB}.",
    "notes.txt": f"WANDB_API_KEY={noise(40, HEX)}",
    "keys.csv": f"Access key ID,Secret access key\n{AWS_ID},{noise(40)}",
    "job.sbatch": f"export PGPASSWORD={WORD}",
    "get.sh": f'curl -H "Authorization: Bearer {noise(40)}" a',
    "put.sh": f"curl -u me:{WORD} a",
    "run.sh": f"T=${{T:-{HF}}}",
    "train.py": f"login({HF!r})",
    "track.py": f"wandb.login(key={noise(40, HEX)!r})",
    "s3.py": f"os.environ['AWS_SECRET_ACCESS_KEY'] = {noise(40)!r}",
    "signing.py": "KEY = (\n" + "".join(f"    {line!r}\n" for line in KEY.splitlines(keepends=True)) + ")",
    "try.ipynb": notebook(f'client(api_key="{noise(32)}")'),
    "output.log": "step\n" * 300_000 + HF,
    "model.bin": KEY,
    "both.pem": pem("CERTIFICATE") + pem("RSA PRIVATE KEY", "Proc-Type: 4,ENCRYPTED\nDEK-Info: AES,0A\n\n"),
    "crlf.txt": "Ours:\r\n" + KEY.replace("\n", "\r\n"),
    "wide.txt": f"Ours:\n{KEY}".encode("utf-16"),
    "values.yaml": "tls: |\n" + textwrap.indent(KEY, "    "),
    "me.asc": "Ours:\n" + pem("PGP PRIVATE KEY BLOCK", "Comment: me\n\n"),
    "putty": "PuTTY-User-Key-File-3: ssh-rsa",
    "server.jks": b"\xfe\xed\xfe\xed\0\0\0\2",
}
ORDINARY = {
    "ca.pem": Path(certifi.where()).read_text(),
    "public.key": pem("PUBLIC KEY"),
    ".ssh/id_rsa.pub": f"ssh-rsa {noise(372)} me@host",
    ".ssh/known_hosts": f"host ssh-ed25519 {noise(68)}",
    "truststore.jks": b"\xfe\xed\xfe\xed\0\0\0\2",
    ".env.example": "HF_TOKEN=hf_" + "x" * 34 + "\nDB_PASSWORD=postgres",
    "example.env": f"DB_PASSWORD={WORD}",
    ".streamlit/secrets.toml.template": 'password = "word"',
    ".env": "LOG_LEVEL=info\nMAX_TOKENS=512\nHF_TOKEN=\nAPI_KEY=${API_KEY}\nTOKEN_FILE=/run/token",
    ".npmrc": "registry=https://registry.example\n//registry.example/:_authToken=${NPM_TOKEN}",
    "pip.conf": "[global]\nindex-url = https://index.example/simple",
    ".aws/config": "[default]\nregion = eu-west-1",
    ".docker/config.json": '{"auths": {"a": {}}, "credsStore": "desktop"}',
    "requirements.txt": "-i https://me:${TOKEN}@index.example/simple\na @ git+ssh://git@git.example/a@v1",
    "compose.yaml": "POSTGRES_PASSWORD: postgres\nURL: postgres://postgres:postgres@db/app",
    "conf/logger.yaml": "api_key: ${oc.env:COMET_API_TOKEN}\npassword: ???\ntoken: null",
    "chart/secret.yaml": "kind: Secret\ndata:\n  password: {{ .Values.password | b64enc }}",
    "de.json": '{"password": "Passwort", "secret": "Geheimnis"}',
    "weights.safetensors": b"\x10" + bytes(7) + HF.encode(),
    "talk.key": b"PK\3\4\0\0",
    "trials.key": "a b target\nc d nontarget\n",
    "tokens.txt": "<blk> 0\npassword 1\n",
    "token.txt": "a\nb\n",
    "vocab.json": '{"password": 20786, "secret": 3595, "token": 19204}',
    "tokenizer_config.json": '{"eos_token": "<|endoftext|>", "pad_token": "[PAD]"}',
    "sample.json": json.dumps({"token": noise(32, HEX), "scene_token": noise(32, HEX)}),
    "scene.json": json.dumps({"token": noise(32, HEX), "log_token": noise(32, HEX)}),
    "calls.json": json.dumps([{"password": noise(12)}]),
    "token.py": "x=1",
    "secrets.py": "password = os.environ['PASSWORD']\napi_key = settings.openai_v2_api_key_4o",
    "parse.py": 'if line == "-----BEGIN PRIVATE'
    + ' KEY-----":\n    hf_hub_download_with_a_much_longer_name()',
    "settings.py": f"SECRET_KEY = 'django-insecure-{noise(50)}'",
    "README.md": "hf_"
    + "x" * 34
    + " AKIA"
    + "IOSFODNN7EXAMPLE https://user:password@host\n"
    + KEY[:60]
    + "...",
    "peptides.txt": "AKIA" + "LSTGEDKPVRNQHMFY\n",
    "types.py": "def sign(private_key: MLDSA44Ed25519PrivateKey): ...",
    "names.py": "github_pat_of_the_bot_that_makes_our_releases = None",
    "Dockerfile": f"# --secret id=a\nARG TOKEN\nRUN gpg --recv-keys {noise(16, HEX.upper())}",
    "uv.lock": f'hash = "sha256:{noise(64, HEX)}"',
    "try.ipynb": notebook("login(token=token)"),
    "secrets/.gitkeep": "",
    "secrets/README.md": "Here.",
}


@pytest.fixture
def judge(tmp_path):
    def judge(name, content):
        (tmp_path / "file").write_bytes(content.encode() if isinstance(content, str) else content)
        [entry] = [it for it in os.scandir(tmp_path) if it.name == "file"]
        return holds_credentials(name, entry)

    return judge


def test_files_that_hold_credentials(judge):
    assert [name for name, content in SECRET.items() if not judge(name, content)] == []


def test_files_that_only_look_so(judge):
    assert [name for name, content in ORDINARY.items() if judge(name, content)] == []


def test_a_real_key_in_any_form_but_not_its_public_half(judge):
    plain = serialization.NoEncryption()
    keys = rsa.generate_private_key(65537, 1024), ec.generate_private_key(ec.SECP256R1())
    for key in (*keys, ed25519.Ed25519PrivateKey.generate()):
        assert judge("a", b"# ours\n" + key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, plain))
        assert judge("a", pkcs12.serialize_key_and_certificates(b"a", key, None, None, plain))
        locked = serialization.BestAvailableEncryption(b"word")
        assert judge("a", key.private_bytes(Encoding.DER, PrivateFormat.PKCS8, locked))
        for encoding in (Encoding.PEM, Encoding.DER):
            for form in [PrivateFormat.PKCS8, *([PrivateFormat.TraditionalOpenSSL] if key in keys else [])]:
                assert judge("a", key.private_bytes(encoding, form, plain))
            public = key.public_key().public_bytes(encoding, serialization.PublicFormat.SubjectPublicKeyInfo)
            assert not judge("a.key", public)
    certificate = trustme.CA().cert_pem.bytes()
    assert not judge("a.der", base64.b64decode(b"".join(certificate.splitlines()[1:-1])))


@pytest.mark.parametrize(
    ("start", "length"),
    [("hf_", 34), ("ghs_", 36), ("github_pat_", 82), ("glpat-", 20), ("sk-proj-", 156), ("nvapi-", 64)],
)
def test_every_token_of_a_kind_is_found_and_masked(judge, start, length):
    alphabet = LETTERS + (string.digits + "_-" if start.endswith("-") else "")
    for token in (start + noise(length, alphabet, seed) for seed in range(100)):
        assert judge("a.txt", json.dumps(f"ours:\n{token}"))
        assert redact(f"a {token} b") == "a **** b"


def test_bytecode_and_swap_files_follow_their_source(tmp_path):
    sources = {"a.py": f"T = {HF!r}", "b.py": "T = None", ".env": "PASSWORD=word", ".env.swp": "\0"}
    compileall.compile_dir(write_tree(tmp_path, sources), quiet=1)
    entries = [*os.scandir(tmp_path), *os.scandir(tmp_path / "__pycache__")]
    found = {it.name for it in entries if holds_credentials(it.name, it)}
    assert found == {"a.py", f"a.{sys.implementation.cache_tag}.pyc", ".env", ".env.swp"}


def test_weights_are_not_read(tmp_path, monkeypatch):
    with open(tmp_path / "model.pt", "wb") as stream:
        stream.truncate(8 << 30)
    asked, read = [], os.read
    monkeypatch.setattr(os, "read", lambda file, size: asked.append(size) or read(file, size))
    assert not any(holds_credentials(it.name, it) for it in os.scandir(tmp_path))
    assert asked == [8192]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("HF_TOKEN", HF),
        ("HF_TOKEN", "hf_abc"),
        ("PGPASSWORD", "postgres"),
        ("MYSQL_PWD", "123456"),
        ("db_pass", f"${WORD}!"),
        ("AWS_SECRET_ACCESS_KEY", "/" + noise(39)),
        ("WANDB_API_KEY", noise(40, HEX)),
        ("OPENAI_KEY", noise(32)),
        ("ANYTHING", GITHUB),
        ("HF_TOKEN_FILE", HF),
        ("TLS", KEY.replace("\n", "\\n")),
        ("PIP_INDEX_URL", f"https://me:{WORD}@index.example/simple"),
        ("CACHE", "redis://:word@cache:6379"),
        ("HOOK", f"https://host.example/a?x=1&token={WORD}"),
        ("ODBC", f"Server=db;Uid=me;Pwd={WORD}"),
        ("OPTIONS", f"--port 80 --api-key {WORD}"),
    ],
)
def test_a_credential_in_a_variable_or_a_label_is_refused_unseen(refusal, name, value):
    entry = json.dumps({name: value})
    message = refusal(f"cuda: 12.1\nenv: {entry}\nlabels: {entry}\nsource: {{a: {{env: {entry}}}}}")
    assert all(f"app.yaml:{place}: {name} " in message for place in ("2: env", "3: labels", "4: source"))
    assert f"imgbuild run -e {name}" in message and value not in message and WORD not in message


def test_ordinary_settings_pass(load):
    env = {
        "TOKENIZERS_PARALLELISM": "false",
        "MAX_TOKENS": "512",
        "MAX_NEW_TOKEN": "512",
        "EOS_TOKEN": "</s>",
        "HF_TOKEN_PATH": "/run/secrets/hf",
        "DB_PASSWORD_FILE": "db.txt",
        "GOOGLE_APPLICATION_CREDENTIALS": "key.json",
        "SSL_PRIVATE_KEY": "/run/tls/server.key",
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
        "HF_TOKEN": "",
        "GH_TOKEN": "${GH_TOKEN}",
        "API_KEY": "$API_KEY",
        "OPENAI_API_KEY": "EMPTY",
        "PASSWORD_MIN_LENGTH": "12",
        "SECRET_NAME": "prod-db",
        "TEXT_KEY": "sentence1",
        "GPG_KEY": noise(40, HEX.upper()),
        "GIT_COMMIT": noise(40, HEX),
        "BASE": f"docker://os:1@sha256:{noise(64, HEX)}",
        "REPOSITORY": "git+ssh://git@git.example:22/a@v1",
        "MIRROR": "https://me:${TOKEN}@index.example/simple",
        "MODEL": "hf_models/Qwen2.5-7B-Instruct-Q4_K_M",
        "AUTHOR": "me@example.com",
    }
    run = ['curl -H "Authorization: Bearer $TOKEN" a', "sed -i s/PasswordAuthentication/x/ /etc/passwd"]
    spec = load(json.dumps({"cuda": "12.1", "env": env, "labels": env, "run": run, "cmd": ["--token=''"]}))
    assert spec.env == env


@pytest.mark.parametrize(
    "line",
    [
        f"cmd: [serve, --api-key, {noise(32)}]",
        f"entrypoint: [env, PGPASSWORD={WORD}, psql]",
        f"run: [huggingface-cli login --token {HF}]",
        f"run: ['git clone https://me:{WORD}@git.example/a']",
        f"description: Ours is {HF}",
        f"probes: {{a: 'T={GITHUB} check'}}",
        f"accept: {{import.a: it needs {HF}}}",
    ],
    ids=lambda line: line.partition(":")[0],
)
def test_a_credential_in_other_published_text_is_refused_unseen(refusal, line):
    message = refusal(f"cuda: 12.1\n{line}")
    assert "app.yaml:2: " in message and "holds a credential" in message
    assert not any(it in message for it in (HF, GITHUB, WORD, noise(32)))


@pytest.mark.parametrize("line", [f"{HF}: a", f"user: {HF}!", f"env: {{A: *{HF}}}", f"env: {{A={HF}: ''}}"])
def test_no_other_refusal_shows_a_token(refusal, line):
    assert HF not in refusal(f"cuda: 12.1\n{line}")
