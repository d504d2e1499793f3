extends: cu121-cudnn8-runtime
description: PyTorch 2.3 on CUDA 12.1 and cuDNN 8
packages: [torch==2.3.1]
