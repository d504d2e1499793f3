extends: cu121-cudnn9-runtime
description: faster-whisper with CTranslate2 4.5 and PyTorch 2.4, on CUDA 12.1 and cuDNN 9
packages: [torch==2.4.1, ctranslate2==4.5.0, faster-whisper]
