extends: cu118-cudnn8-runtime
description: ONNX Runtime on CUDA 11.8 and cuDNN 8
packages: [onnxruntime-gpu]
