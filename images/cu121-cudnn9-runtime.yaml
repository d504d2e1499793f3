description: CUDA 12.1 and cuDNN 9 libraries, with Python and no framework
# The versions that torch 2.4.1 pins, so that an image with it has these same files.
cuda: 12.1.1
cudnn: 9.1.0.70
packages: [nvidia-nccl-cu12==2.20.5]
