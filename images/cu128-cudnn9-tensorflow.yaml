extends: cu128-cudnn9-runtime
description: TensorFlow on CUDA 12.8 and cuDNN 9
packages: ["tensorflow[and-cuda]"]
