"""ONNX Runtime."""

from imgbuild.frameworks import Framework

FRAMEWORK = Framework("onnxruntime", "onnxruntime(-gpu)?", gpu_package="onnxruntime-gpu", rank=2)
