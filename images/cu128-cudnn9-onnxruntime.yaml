extends: cu128-cudnn9-runtime
description: ONNX Runtime on CUDA 12.8 and cuDNN 9
packages: [onnxruntime-gpu]
