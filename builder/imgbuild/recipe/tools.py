"""The scripts that the Dockerfile's lines run, which every context shares."""

import json

from imgbuild.paths import shipped
from imgbuild.probe_program import program
from imgbuild.recipe.folders import Files


def tool_files(folder: str = "*") -> Files:
    root = shipped("templates")
    scripts = sorted(path for path in root.glob(f"tools/{folder}/*") if path.is_file())
    files: Files = {path.relative_to(root).as_posix(): path.read_bytes() for path in scripts}
    if folder in ("*", "image"):
        files["tools/image/imgbuild-check"] = program()
    return files


def json_file(value: object) -> bytes:
    return json.dumps(value, indent=1, ensure_ascii=False).encode() + b"\n"
