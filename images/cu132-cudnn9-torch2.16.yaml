extends: cu132-cudnn9-runtime
description: PyTorch 2.16 on CUDA 13.2 and cuDNN 9
packages: [torch==2.16.*]
optional_platforms: [linux/arm64]
