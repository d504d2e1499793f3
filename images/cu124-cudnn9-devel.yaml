extends: cu124-cudnn9-runtime
description: CUDA 12.4 and cuDNN 9 with nvcc, headers and g++
flavor: devel
