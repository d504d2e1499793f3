"""Loads a model as a program would, through the library that its files are for."""

from __future__ import annotations

import json
import os
import re
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Callable, Iterator

from imgbuild.check.workers import Fault

_TORCH_WEIGHTS = re.compile(r"(model|pytorch_model)[\w.-]*\.(safetensors|bin)")


class _Model:
    def __init__(self, facts: dict[str, Any]) -> None:
        self.files, self.folder, self.names = facts["files"], facts["folder"], facts["names"]
        self.place = facts["name"] if self.names else self.folder
        """What a program passes to the library."""
        self.library = facts.get("library", "")
        self.trust = {"trust_remote_code": facts["trust_remote_code"]}
        self.config: Any = {}
        if "config.json" in self.files:
            with open(f"{self.folder}/config.json", "rb") as stream:
                self.config = json.load(stream)
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        self.fits = 3 * sum(size for size, _ in self.files.values()) < memory
        """Whether it can be loaded whole. Some releases convert half precision to full."""

    def ending(self, suffix: str) -> list[str]:
        return [f"{self.folder}/{it}" for it in self.files if it.endswith(suffix)]


def load(name: str) -> str:
    """Load it, and say what did."""
    with open("/opt/imgbuild/models.json", "rb") as stream:
        model = _Model(next(it for it in json.load(stream) if it["name"] == name))
    for alias in model.names if find_spec("huggingface_hub") else ():
        found = import_module("huggingface_hub").snapshot_download(alias)
        if os.path.realpath(found) != model.folder:
            raise Fault(f"huggingface_hub takes {alias} from {found}")
    loaders = list(_loaders(model))
    for module, loader in loaders:
        if find_spec(module):
            return f"{module} loads {loader(import_module(module), model)}"
    return f"the image has no {loaders[0][0]} to load it" if loaders else "no library is known that loads it"


def _loaders(model: _Model) -> Iterator[tuple[str, Callable[[Any, _Model], str]]]:
    """Yield the libraries that could load it, its own first."""
    has_weights = any(map(_TORCH_WEIGHTS.fullmatch, model.files))
    if model.fits and "model_index.json" in model.files:
        yield "diffusers", _diffusers
    if model.library == "ctranslate2":
        yield "ctranslate2", _ctranslate2
    elif has_weights:
        if model.fits and model.library == "timm" and model.names:
            yield "timm", _timm
        if model.fits and "modules.json" in model.files:
            yield "sentence_transformers", _sentence_transformers
        if "model_type" in model.config and model.library in ("", "transformers", "sentence-transformers"):
            yield "transformers", _transformers
    if model.fits and model.ending(".onnx"):
        yield "onnxruntime", _onnxruntime
    if model.ending(".safetensors") and find_spec("numpy"):
        yield "safetensors", _safetensors


def _transformers(library: Any, model: _Model) -> str:
    config = library.AutoConfig.from_pretrained(model.place, **model.trust)
    if {"tokenizer.json", "tokenizer_config.json"} & model.files.keys():
        library.AutoTokenizer.from_pretrained(model.place, **model.trust)
    if "preprocessor_config.json" in model.files:
        library.AutoProcessor.from_pretrained(model.place, **model.trust)
    for index in model.ending(".index.json"):
        with open(index, "rb") as stream:
            if lacking := sorted(set(json.load(stream)["weight_map"].values()) - model.files.keys()):
                raise Fault(f"{os.path.basename(index)} names {lacking[0]}, which is not among its files")
    # Quantised weights need a GPU, and often a server's own kernels.
    if not (model.fits and find_spec("torch")) or "quantization_config" in model.config:
        headers = f", and {_safetensors(import_module('safetensors'), model)}" * bool(
            model.ending(".safetensors")
        )
        return f"its configuration and tokenizer{headers}"
    own = [it for it in model.config.get("auto_map", ()) if it.startswith("AutoModel")]
    names = [*(config.architectures or ()), *own, "AutoModel"]
    kind = getattr(library, next(it for it in names if hasattr(library, it)))
    loaded = kind.from_pretrained(model.place, torch_dtype="auto", **(model.trust if own else {}))
    return f"it as {type(loaded).__name__}"


def _sentence_transformers(library: Any, model: _Model) -> str:
    # Releases before 2.3 run no model's code, and take no such argument.
    trust = {} if re.match(r"[01]\.|2\.[0-2]\.", library.__version__) else model.trust
    library.SentenceTransformer(model.place, device="cpu", **trust)
    return "it"


def _diffusers(library: Any, model: _Model) -> str:
    plain = (it for it in model.files if re.search(r"model(-\d+-of-\d+)?\.(safetensors|bin)$", it))
    variant = {} if any(plain) else {"variant": "fp16"}
    pipeline = library.DiffusionPipeline.from_pretrained(model.place, **variant, **model.trust)
    return f"it as {type(pipeline).__name__}"


def _timm(library: Any, model: _Model) -> str:
    return f"it as {type(library.create_model(f'hf_hub:{model.place}', pretrained=True)).__name__}"


def _ctranslate2(library: Any, model: _Model) -> str:
    with open(f"{model.folder}/model.bin", "rb") as stream:
        kind = stream.read(64)
    classes = {b"WhisperSpec": library.models.Whisper, b"DecoderSpec": library.Generator}
    classes.update({b"EncoderSpec": library.Encoder, b"TransformerSpec": library.Translator})
    chosen = next((it for mark, it in classes.items() if mark in kind), None)
    if not (chosen and model.fits):
        return "none of it"
    return f"it as {type(chosen(model.folder, device='cpu')).__name__}"


def _onnxruntime(library: Any, model: _Model) -> str:
    options = library.SessionOptions()
    options.graph_optimization_level = library.GraphOptimizationLevel.ORT_DISABLE_ALL
    for path in model.ending(".onnx"):
        try:
            library.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        except Exception as error:
            # It has been read by then, and has an operator that only a GPU runs.
            if "NOT_IMPLEMENTED" not in str(error):
                raise
    return "it"


def _safetensors(library: Any, model: _Model) -> str:
    for path in model.ending(".safetensors"):
        with library.safe_open(path, "numpy"):
            pass
    return "the index of its tensors"
