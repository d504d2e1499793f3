description: CUDA 12.4 and cuDNN 9 libraries, with Python and no framework
# The versions that torch 2.6.0 pins, so that an image with it has these same files.
cuda: 12.4.1
cudnn: 9.1.0.70
packages: [nvidia-nccl-cu12==2.21.5]
