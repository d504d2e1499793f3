extends: cu130-cudnn9-runtime
description: CUDA 13.0 and cuDNN 9 with nvcc, headers and g++
flavor: devel
optional_platforms: [linux/arm64]
