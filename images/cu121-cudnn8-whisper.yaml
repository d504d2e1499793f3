extends: cu121-cudnn8-runtime
description: faster-whisper with CTranslate2 4.4 and PyTorch 2.3, on CUDA 12.1 and cuDNN 8
packages: [torch==2.3.1, ctranslate2==4.4.0, faster-whisper]
