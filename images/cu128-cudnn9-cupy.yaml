extends: cu128-cudnn9-runtime
description: CuPy on CUDA 12.8, with cuDNN 9
packages: [cupy-cuda12x]
