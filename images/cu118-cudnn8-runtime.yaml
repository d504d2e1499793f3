description: CUDA 11.8 and cuDNN 8 libraries, with Python and no framework
# The last cuDNN 8 and the last NCCL that NVIDIA built for CUDA 11.
cuda: 11.8.0
cudnn: 8.9.6.50
packages: [nvidia-nccl-cu11==2.21.5]
