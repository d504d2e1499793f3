extends: cu128-cudnn9-runtime
description: CUDA 12.8 and cuDNN 9 with nvcc, headers and g++
flavor: devel
