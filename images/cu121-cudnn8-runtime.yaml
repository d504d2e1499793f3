description: CUDA 12.1 and cuDNN 8 libraries, with Python and no framework
# The versions that torch 2.3.1 pins, so that an image with it has these same files.
cuda: 12.1.1
cudnn: 8.9.2.26
packages: [nvidia-nccl-cu12==2.20.5]
