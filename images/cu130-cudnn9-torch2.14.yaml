extends: cu130-cudnn9-runtime
description: PyTorch 2.14 on CUDA 13.0 and cuDNN 9
packages: [torch==2.14.*]
optional_platforms: [linux/arm64]
