description: CUDA 13.2 and cuDNN 9 libraries, with Python and no framework
# The versions that torch 2.16.0 pins, so that an image with it has these same files.
cuda: 13.2.2
cudnn: 9.28.1.4
packages: [nvidia-cublas==13.4.3.11, nvidia-nccl-cu13==2.32.3]
optional_platforms: [linux/arm64]
