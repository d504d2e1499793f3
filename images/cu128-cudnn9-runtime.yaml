description: CUDA 12.8 and cuDNN 9 libraries, with Python and no framework
# The versions that torch 2.10.0 pins, so that an image with it has these same files.
cuda: 12.8.1
cudnn: 9.10.2.21
packages: [nvidia-nccl-cu12==2.27.5]
