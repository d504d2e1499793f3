"""Chooses the files of a repository that has its weights in several formats, by their names and sizes."""

import posixpath
import re
from collections.abc import Mapping

_FORMATS = {
    "safetensors": r"\.safetensors",
    "pytorch": r"(?<!openvino_model)\.(bin|pt|pth|ckpt)",
    "onnx": r"\.(onnx|onnx[._]data(_\d+)?|ort)",
    "gguf": r"\.(gguf|ggml)",
    "tensorflow": r"\.(h5|keras|pb)",
    "flax": r"\.msgpack",
    "openvino": r"openvino_model\w*\.(bin|xml)",
    "others": r"\.(ot|tflite|mlmodel|nemo|llamafile)|\.ml(package|modelc)/.*",
}
"""The best first."""
_FOR_ANOTHER_FORMAT = re.compile(r"(onnx|openvino|coreml|tflite|gguf|original|metal|checkpoint-\d+)/")
_NO_PART_OF_A_MODEL = re.compile(r"\.git\w+|runs/.*|(.*/)?(optimizer|scheduler|training_args)\.(pt|bin)")
_SHARD = re.compile(r"-\d+-of-\d+")
_VARIANT = re.compile(r"[._-](b?fp?(16|32)|non_ema|ema|quant\w*|q\w*\d\w*|u?int[48]|bnb4|O\d)(?=\.)")


def default_files(sizes: Mapping[str, int]) -> list[str]:
    """Take all that is no weights, and of those one format and one precision in each folder."""
    paths = [it for it in sizes if not _NO_PART_OF_A_MODEL.fullmatch(it)]
    weights = {path: kind for path in paths if (kind := _format(path))}
    if others := [it for it in weights if not _FOR_ANOTHER_FORMAT.match(it)]:
        paths = [it for it in paths if not _FOR_ANOTHER_FORMAT.match(it)]
        weights = {it: weights[it] for it in others}
    chosen: set[str] = set()
    for folder in set(map(_folder, weights)):
        here = {path: kind for path, kind in weights.items() if _folder(path) == folder}
        # Beside a pipeline's folders lie the same weights as single files.
        if folder or "model_index.json" not in sizes or len(here) == len(weights):
            chosen |= _best(here, sizes)
    return [it for it in paths if it in chosen or it not in weights]


def rival_files(paths: list[str]) -> list[str]:
    """List the GGUF files if there are several models among them, each quantised in its own way."""
    models = [it for it in paths if it.endswith(".gguf") and "mmproj" not in it]
    return models if len({_SHARD.sub("", it) for it in models}) > 1 else []


def _format(path: str) -> str | None:
    name = re.sub(r"\.index(\.\w+)?\.json$", "", path)
    return next((kind for kind, ending in _FORMATS.items() if re.search(f"({ending})$", name)), None)


def _folder(path: str) -> str:
    return posixpath.dirname(re.sub(r"(\.ml(package|modelc))/.*", r"\1", path))


def _best(weights: Mapping[str, str], sizes: Mapping[str, int]) -> set[str]:
    kind = min(weights.values(), key=list(_FORMATS).index)
    whole = {path: _SHARD.sub("", path) for path in weights if weights[path] == kind}
    names = set(whole.values())
    best = {path for path, name in whole.items() if _VARIANT.sub("", name) not in names - {name}}
    if any(posixpath.basename(it) == "model.safetensors" for it in names):
        best = {it for it in best if not posixpath.basename(it).startswith("consolidated")}
    # A small pickle under a name of its own, such as a list of voices, is no other form of the weights.
    stems, small = {it.partition(".")[0] for it in names}, sum(sizes[it] for it in best) / 10
    extras = (it for it, other in weights.items() if other == "pytorch" != kind and sizes[it] < small)
    return best | {it for it in extras if "model" not in it and it.partition(".")[0] not in stems}
