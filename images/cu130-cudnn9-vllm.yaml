extends: cu130-cudnn9-runtime
description: vLLM, with the nvcc and g++ that FlashInfer compiles its kernels with
packages: [vllm]
