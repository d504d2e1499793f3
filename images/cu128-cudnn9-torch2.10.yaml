extends: cu128-cudnn9-runtime
description: PyTorch 2.10 on CUDA 12.8 and cuDNN 9
packages: [torch==2.10.*]
