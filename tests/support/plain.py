"""Builds a rendered context with no imgbuild, and compares images."""

import os
import re
import subprocess

from imgbuild.context import Context
from imgbuild.engine.jobs import loaded
from imgbuild.image.base import base_image
from imgbuild.oci.store import Store
from support.images import file_tree
from support.locks import BOOKWORM

# Each installer writes these in its own way, or the os stage has its own time in them.
BOOKKEEPING = re.compile(
    r".*\.dist-info/(RECORD|INSTALLER)|/opt/venv/bin/tool|/etc/ssl/certs/ca-certificates\.crt"
)
# pip compiles NVIDIA's empty modules too, and engines leave their mount points behind.
ONLY_IN_ONE = re.compile(
    r".*\.dist-info/(REQUESTED|direct_url\.json)|.*/nvidia/(.*/)?__pycache__.*|/(dev|proc|sys|run)(/.*)?|/etc/(hosts|hostname|resolv\.conf)|/"
)


def comparable(image):
    return {
        path: entry[0] if path.endswith(".pyc") else entry[:-1] if BOOKKEEPING.fullmatch(path) else entry
        for path, entry in file_tree(image).items()
        if not ONLY_IN_ONE.fullmatch(path)
    }


# The build reads these from the built files or its own run, and a Dockerfile has only the lock.
MEASURED_LABELS = ("imgbuild.python", "imgbuild.gpus", "org.opencontainers.image.created")
# An engine's marks of its own.
ENGINE_KEYS, ENGINE_LABELS = ("Image", "Hostname", "ArgsEscaped"), ("io.buildah.version",)


def settings(image):
    """The whole config, but for the exceptions above. The order of variables means nothing."""
    config = {
        key: value for key, value in image.settings["config"].items() if value and key not in ENGINE_KEYS
    }
    labels = {
        name: text for name, text in image.labels.items() if name not in MEASURED_LABELS + ENGINE_LABELS
    }
    return config | {"Env": dict(entry.split("=", 1) for entry in config["Env"]), "Labels": labels}


def plain_build(project, name, tag, *arguments, secrets=None):
    engine, store = project.running.engine, Store()
    project("render", name, "-o", name)
    ca = ["--secret", f"id=ca,src={os.environ['SSL_CERT_FILE']}"] if "SSL_CERT_FILE" in os.environ else []
    with loaded(engine, store, base_image(BOOKWORM, "linux/amd64", Context(found_engine=engine))) as base:
        command = [*engine.cli(), "build", "--network=host", *ca, f"--build-arg=BASE_IMAGE={base}", "-t", tag]
        command += (f"--build-arg={it}" for it in arguments)
        for secret, value in (secrets or {}).items():
            (project.folder / secret).write_text(value)
            command.append(f"--secret=id={secret},type=file,src={project.folder / secret}")
        env = {**os.environ, **project.environment(), "DOCKER_BUILDKIT": "1"}
        result = subprocess.run([*command, project.folder / name], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return engine.export(tag, store)
