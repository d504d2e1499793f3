"""CTranslate2 declares no NVIDIA package, and opens cuBLAS and cuDNN's parts by name at the first model."""

from __future__ import annotations

import math
import tempfile
from importlib import import_module
from typing import Any

from imgbuild.check.elf import read_elf
from imgbuild.check.workers import Fault, numbers
from imgbuild.check.workers.libraries import exercise_cudnn, find_mapped, open_as, open_library

_MELS, _WIDTH, _FRAMES = 8, 16, 12


def load() -> str:
    import_module("ctranslate2")
    library = find_mapped("libctranslate2") or ""
    cublas = sorted(read_elf(library).strings(r"libcublas\.so\.\d+"))
    if not cublas:
        raise Fault(f"{library} is a CPU-only build", "Install a build of ctranslate2 that has CUDA.")
    # Up to 4.6.2 the wheel bundles a dispatcher, which looks for the rest of cuDNN on the loader's path.
    dispatcher = find_mapped("libcudnn-")
    cuda = int(cublas[0].rpartition(".")[2])
    cudnn = f"cuDNN {exercise_cudnn(open_library(dispatcher), cuda)}" if dispatcher else "no cuDNN needed"
    open_as(library, cublas[0])
    return f"CUDA {cuda}, {cudnn}"


def compute(device: int | None) -> numbers.Trial:
    """Run a tiny Whisper's encoder, whose first two layers are CTranslate2's only convolutions."""
    ctranslate2, numpy = import_module("ctranslate2"), import_module("numpy")

    def random(*shape: int) -> Any:
        return numpy.array(numbers.random_values(*shape), "float32").reshape(shape) / 4

    features, first, second = random(1, _MELS, _FRAMES), random(_WIDTH, _MELS, 3), random(_WIDTH, _WIDTH, 3)
    with tempfile.TemporaryDirectory() as folder:
        _save_whisper(folder, first, second)
        place = {"device": "cpu"} if device is None else {"device": "cuda", "device_index": device}
        model = ctranslate2.models.Whisper(folder, compute_type="float32", **place)
    view = ctranslate2.StorageView.from_array(features)
    on_device = model.encode(view)
    result = numpy.array(model.encode(view, to_cpu=True))

    def layer(x: Any, weights: Any, stride: int) -> Any:
        padded = numpy.pad(x, ((0, 0), (1, 1)))
        windows = [padded[:, start : start + 3] for start in range(0, x.shape[1], stride)]
        y = numpy.einsum("kcr,tcr->kt", weights, windows)
        return y * (1 + numpy.vectorize(math.erf)(y / math.sqrt(2))) / 2

    hidden = layer(layer(features[0], first, 1), second, 2).T
    expected = (hidden - hidden.mean(1, keepdims=True)) / numpy.sqrt(hidden.var(1, keepdims=True) + 1e-5)
    ran_on = on_device.device_index if on_device.device == "cuda" else None
    return numbers.Trial(result.ravel().tolist(), expected.ravel().tolist(), ran_on)


def _save_whisper(folder: str, first: Any, second: Any) -> None:
    """Write a tiny Whisper model.

    Every other weight is zero, so the encoder is the two convolutions and a layer norm.
    """
    numpy, specs = import_module("numpy"), import_module("ctranslate2.specs")
    spec = specs.WhisperSpec(1, 1, 1, 1)
    encoder, decoder = spec.encoder, spec.decoder
    words = ["<|endoftext|>", "<|startoftranscript|>", "<|notimestamps|>", "<|nospeech|>"]

    def zeros(*shape: int) -> Any:
        return numpy.zeros(shape, "float32")

    def blank(block: Any, linears: list[Any], heights: list[int]) -> None:
        block.layer_norm.gamma, block.layer_norm.beta = zeros(_WIDTH) + 1, zeros(_WIDTH)
        for linear, height in zip(linears, heights):
            linear.weight = zeros(height * _WIDTH, _WIDTH)

    for convolution, weights in ((encoder.conv1, first), (encoder.conv2, second)):
        convolution.weight, convolution.bias = weights, zeros(_WIDTH)
    for half in (encoder, decoder):
        (layer,) = half.layer
        half.position_encodings.encodings = zeros(_FRAMES // 2, _WIDTH)
        blank(half, [], [])
        blank(layer.self_attention, layer.self_attention.linear, [3, 1])
        blank(layer.ffn, [layer.ffn.linear_0, layer.ffn.linear_1], [1, 1])
    blank(decoder.layer[0].attention, decoder.layer[0].attention.linear, [1, 2, 1])
    decoder.embeddings.weight, decoder.projection.weight = (
        zeros(len(words), _WIDTH),
        zeros(len(words), _WIDTH),
    )
    spec.register_vocabulary(words)
    spec.validate()
    spec.optimize()
    spec.save(folder)
