"""The command line of imgbuild-check."""

from __future__ import annotations

import argparse
import json
import os
import pwd
import re
import resource
import signal
import sys
from typing import Any, Sequence

from imgbuild.frameworks import all_frameworks
from imgbuild.nvidia.record import STACK_FILE

from .acceptance import apply_accept
from .checks.packaging import wasted_bytes
from .facts import read_facts
from .inventory import Inventory, read_stack, walk_image
from .process import ProcessRunner, scratch_folder
from .report import junit, table
from .results import FAILED, GPU_REQUIRED, PASSED, Check
from .tiers import run_tiers, summarise


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="imgbuild-check", description="Check this Python's CUDA stack.")
    add = parser.add_argument
    add("--json", action="store_true", help="print the result as JSON")
    add("--junit", metavar="FILE", help="also write the result as JUnit XML")
    add("--facts", action="store_true", help="print the versions and GPUs served as JSON, and check nothing")
    add("--require-gpu", action="store_true", help="fail if no GPU is visible")
    add("--only", action="append", default=[], metavar="ID", help="run only this check or tier; repeatable")
    add("--timeout", type=float, default=300, metavar="SECONDS", help="the limit for each process (300)")
    add("--stack", metavar="FILE", help=f"what should be installed ({STACK_FILE} in imgbuild's images)")
    add("--audit", action="store_true", help="search the whole file system, as `imgbuild audit` does")
    add("--guest", action="store_true", help=argparse.SUPPRESS)
    add("--image-user", help=argparse.SUPPRESS)
    return parser


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    if options.audit and not _has_glibc():
        parser.exit(126, "this Python does not run on glibc\n")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # The checks provoke aborts, and a core file would end up in the child image's layer.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        result = _run(options)
    except KeyboardInterrupt:
        return 130
    if options.facts:
        print(json.dumps(result, indent=2))
        return 0
    if not result["checks"]:
        parser.error(f"no check here is called {' or '.join(options.only)}")
    text = json.dumps(result, indent=2) if options.json else table(result)
    sys.stdout.flush()
    sys.stdout.buffer.write(f"\n{text}\n".encode() if options.json else f"{text}\n".encode())
    if options.junit:
        try:
            with open(options.junit, "w", encoding="utf-8") as stream:
                stream.write(junit(result, parser.prog))
        except OSError as error:
            parser.exit(3, f"error: cannot write {options.junit}: {error.strerror}\n")
    return 0 if result["status"] == PASSED else 1


def _has_glibc() -> bool:
    try:
        return bool(os.confstr("CS_GNU_LIBC_VERSION"))
    except (ValueError, OSError):
        return False


def _is_stranger(user: str) -> bool:
    name = user.partition(":")[0] or "0"
    uids = [int(name)] if name.isdigit() else [it.pw_uid for it in pwd.getpwall() if it.pw_name == name]
    return os.getuid() not in uids or bool(os.statvfs("/").f_flag & os.ST_RDONLY)


def _run(options: argparse.Namespace) -> dict[str, Any]:
    walked = walk_image() if options.audit else []
    ours = os.path.realpath(sys.prefix) == "/opt/venv" and os.path.isdir(os.path.dirname(STACK_FILE))
    stack_file = options.stack or (STACK_FILE if ours else None)
    stack, unreadable = None, []
    try:
        stack = read_stack(stack_file) if stack_file else None
    except ValueError as error:
        remedy = "Build the image again, or use `imgbuild audit` if imgbuild did not make it."
        unreadable = [Check("files.stack", FAILED, f"cannot read {stack_file}: {error}", remedy)]
    inventory = Inventory(stack, in_image=options.audit or stack_file == STACK_FILE, walked=walked)
    inventory.as_stranger = options.image_user is not None and _is_stranger(options.image_user)
    if options.facts:
        return read_facts(inventory)
    if options.audit and not stack and not inventory.frameworks:
        _move_to_framework_environment(walked)

    with scratch_folder() as scratch:
        runner = ProcessRunner(options.timeout, scratch, ("-E", "-s") if options.guest else ())
        checks, gpu = run_tiers(inventory, runner, options.only)
    checks = [
        *unreadable,
        *(check for check in checks if not unreadable or check.id != "files.stack"),
        *gpu.checks,
    ]
    checks = apply_accept(checks, stack.accept if stack else {}, all_ran=not options.only)
    if options.require_gpu and summarise(checks, gpu)["gpu"] == "not-run":
        checks.append(GPU_REQUIRED)
    facts = read_facts(inventory, guest=options.guest)
    return {**summarise(checks, gpu), "facts": facts, "wasted_bytes": wasted_bytes(inventory)}


def _move_to_framework_environment(files: Sequence[str]) -> None:
    """Start again in the environment that has a framework. Many images activate it only in the entrypoint."""
    names = "|".join(framework.name for framework in all_frameworks())
    pattern = re.compile(rf"(.*)/lib/python3\.(?:[89]|\d\d)/site-packages/(?:{names}|jaxlib)/")
    for prefix in dict.fromkeys(match[1] for match in map(pattern.match, files) if match):
        python = f"{prefix}/bin/python"
        if os.access(python, os.X_OK) and "IMGBUILD_CHECK_MOVED" not in os.environ:
            path = f"{prefix}/bin:{os.environ.get('PATH', '')}"
            arguments = [argument for argument in sys.argv if argument != "--guest"]
            os.execve(python, [python, *arguments], {**os.environ, "PATH": path, "IMGBUILD_CHECK_MOVED": "1"})
