extends: cu121-cudnn8-runtime
description: CUDA 12.1 and cuDNN 8 with nvcc, headers and g++
flavor: devel
