description: CUDA 13.0 and cuDNN 9 libraries, with Python and no framework
# The versions that torch 2.14.1 pins, so that an image with it has these same files.
cuda: 13.0.3
cudnn: 9.24.0.43
packages: [nvidia-nccl-cu13==2.30.7]
optional_platforms: [linux/arm64]
