# Written by `imgbuild bake` from the specs and their locks. Change those, not this file.
#
#   docker buildx bake NAME --load
#
# Set a variable in the environment to override it.

variable "REGISTRY" {
  description = "Images are named REGISTRY/NAME:TAG. imgbuild probes and publishes the default name."
  default     = "localhost/imgbuild"
}

variable "TAG" {
  default = "latest"
}

variable "BASE_IMAGE" {
  description = "Replaces each image's own base, for instance with a mirror's name for it."
  default     = ""
}

variable "BUILD_NETWORK" {
  description = "host, for a builder with no network of its own. It needs --allow=network.host."
  default     = ""
}

variable "SECRET_CA" {
  description = "A file for the optional build secret ca."
  default     = ""
}

variable "SECRET_PIP" {
  description = "A file for the optional build secret pip."
  default     = ""
}

variable "SECRET_NETRC" {
  description = "A file for the optional build secret netrc."
  default     = ""
}

variable "SECRET_APT" {
  description = "A file for the optional build secret apt."
  default     = ""
}

variable "SECRET_APT_SOURCES" {
  description = "A file for the optional build secret apt-sources."
  default     = ""
}

group "all-ctranslate2" {
  targets = [
    "cu121-cudnn8-whisper",
    "cu121-cudnn9-whisper",
  ]
}

group "all-cuda11" {
  targets = [
    "cu118-cudnn8-onnxruntime",
    "cu118-cudnn8-runtime",
  ]
}

group "all-cuda12" {
  targets = [
    "cu121-cudnn8-devel",
    "cu121-cudnn8-runtime",
    "cu121-cudnn8-torch2_3",
    "cu121-cudnn8-whisper",
    "cu121-cudnn9-runtime",
    "cu121-cudnn9-whisper",
    "cu124-cudnn9-devel",
    "cu124-cudnn9-runtime",
    "cu128-cudnn9-cupy",
    "cu128-cudnn9-devel",
    "cu128-cudnn9-finetune",
    "cu128-cudnn9-jax",
    "cu128-cudnn9-onnxruntime",
    "cu128-cudnn9-runtime",
    "cu128-cudnn9-tensorflow",
    "cu128-cudnn9-torch2_10",
  ]
}

group "all-cuda13" {
  targets = [
    "cu130-cudnn9-devel",
    "cu130-cudnn9-runtime",
    "cu130-cudnn9-torch2_14",
    "cu130-cudnn9-vllm",
    "cu132-cudnn9-runtime",
    "cu132-cudnn9-torch2_16",
  ]
}

group "all-cupy-cuda12x" {
  targets = [
    "cu128-cudnn9-cupy",
  ]
}

group "all-devel" {
  targets = [
    "cu121-cudnn8-devel",
    "cu124-cudnn9-devel",
    "cu128-cudnn9-devel",
    "cu130-cudnn9-devel",
  ]
}

group "all-jax" {
  targets = [
    "cu128-cudnn9-jax",
  ]
}

group "all-jax-cuda12-pjrt" {
  targets = [
    "cu128-cudnn9-jax",
  ]
}

group "all-jax-cuda12-plugin" {
  targets = [
    "cu128-cudnn9-jax",
  ]
}

group "all-jaxlib" {
  targets = [
    "cu128-cudnn9-jax",
  ]
}

group "all-nvidia-cudnn-frontend" {
  targets = [
    "cu130-cudnn9-vllm",
  ]
}

group "all-onnxruntime-gpu" {
  targets = [
    "cu118-cudnn8-onnxruntime",
    "cu128-cudnn9-onnxruntime",
  ]
}

group "all-runtime" {
  targets = [
    "cu118-cudnn8-onnxruntime",
    "cu118-cudnn8-runtime",
    "cu121-cudnn8-runtime",
    "cu121-cudnn8-torch2_3",
    "cu121-cudnn8-whisper",
    "cu121-cudnn9-runtime",
    "cu121-cudnn9-whisper",
    "cu124-cudnn9-runtime",
    "cu128-cudnn9-cupy",
    "cu128-cudnn9-finetune",
    "cu128-cudnn9-jax",
    "cu128-cudnn9-onnxruntime",
    "cu128-cudnn9-runtime",
    "cu128-cudnn9-tensorflow",
    "cu128-cudnn9-torch2_10",
    "cu130-cudnn9-runtime",
    "cu130-cudnn9-torch2_14",
    "cu130-cudnn9-vllm",
    "cu132-cudnn9-runtime",
    "cu132-cudnn9-torch2_16",
  ]
}

group "all-tensorflow" {
  targets = [
    "cu128-cudnn9-tensorflow",
  ]
}

group "all-torch" {
  targets = [
    "cu121-cudnn8-torch2_3",
    "cu121-cudnn8-whisper",
    "cu121-cudnn9-whisper",
    "cu128-cudnn9-finetune",
    "cu128-cudnn9-torch2_10",
    "cu130-cudnn9-torch2_14",
    "cu130-cudnn9-vllm",
    "cu132-cudnn9-torch2_16",
  ]
}

group "all-torchaudio" {
  targets = [
    "cu128-cudnn9-finetune",
    "cu130-cudnn9-vllm",
  ]
}

group "all-torchvision" {
  targets = [
    "cu128-cudnn9-finetune",
    "cu130-cudnn9-vllm",
  ]
}

group "all-triton" {
  targets = [
    "cu121-cudnn8-torch2_3",
    "cu121-cudnn8-whisper",
    "cu121-cudnn9-whisper",
    "cu128-cudnn9-finetune",
    "cu128-cudnn9-torch2_10",
    "cu130-cudnn9-torch2_14",
    "cu130-cudnn9-vllm",
    "cu132-cudnn9-torch2_16",
  ]
}

group "default" {
  targets = [
    "cu118-cudnn8-onnxruntime",
    "cu118-cudnn8-runtime",
    "cu121-cudnn8-devel",
    "cu121-cudnn8-runtime",
    "cu121-cudnn8-torch2_3",
    "cu121-cudnn8-whisper",
    "cu121-cudnn9-runtime",
    "cu121-cudnn9-whisper",
    "cu124-cudnn9-devel",
    "cu124-cudnn9-runtime",
    "cu128-cudnn9-cupy",
    "cu128-cudnn9-devel",
    "cu128-cudnn9-finetune",
    "cu128-cudnn9-jax",
    "cu128-cudnn9-onnxruntime",
    "cu128-cudnn9-runtime",
    "cu128-cudnn9-tensorflow",
    "cu128-cudnn9-torch2_10",
    "cu130-cudnn9-devel",
    "cu130-cudnn9-runtime",
    "cu130-cudnn9-torch2_14",
    "cu130-cudnn9-vllm",
    "cu132-cudnn9-runtime",
    "cu132-cudnn9-torch2_16",
  ]
}

target "_common" {
  context = "contexts"
  network = BUILD_NETWORK == "" ? null : BUILD_NETWORK
  args = {
    BASE_IMAGE = BASE_IMAGE == "" ? null : BASE_IMAGE
  }
  secret = compact([
    SECRET_CA == "" ? "" : "id=ca,src=${SECRET_CA}",
    SECRET_PIP == "" ? "" : "id=pip,src=${SECRET_PIP}",
    SECRET_NETRC == "" ? "" : "id=netrc,src=${SECRET_NETRC}",
    SECRET_APT == "" ? "" : "id=apt,src=${SECRET_APT}",
    SECRET_APT_SOURCES == "" ? "" : "id=apt-sources,src=${SECRET_APT_SOURCES}",
  ])
}

target "cu118-cudnn8-onnxruntime" {
  inherits    = ["_common"]
  description = "ONNX Runtime on CUDA 11.8 and cuDNN 8"
  dockerfile  = "cu118-cudnn8-onnxruntime/Dockerfile"
  platforms   = ["linux/amd64"]
  tags        = ["${REGISTRY}/cu118-cudnn8-onnxruntime:${TAG}"]
}

target "cu118-cudnn8-runtime" {
  inherits    = ["_common"]
  description = "CUDA 11.8 and cuDNN 8 libraries, with Python and no framework"
  dockerfile  = "cu118-cudnn8-runtime/Dockerfile"
  platforms   = ["linux/amd64"]
  tags        = ["${REGISTRY}/cu118-cudnn8-runtime:${TAG}"]
}

target "cu121-cudnn8-devel" {
  inherits    = ["_common"]
  description = "CUDA 12.1 and cuDNN 8 with nvcc, headers and g++"
  dockerfile  = "cu121-cudnn8-devel/Dockerfile"
  platforms   = ["linux/amd64"]
  tags        = ["${REGISTRY}/cu121-cudnn8-devel:${TAG}"]
}

target "cu121-cudnn8-runtime" {
  inherits    = ["_common"]
  description = "CUDA 12.1 and cuDNN 8 libraries, with Python and no framework"
  dockerfile  = "cu121-cudnn8-runtime/Dockerfile"
  platforms   = ["linux/amd64"]
  tags        = ["${REGISTRY}/cu121-cudnn8-runtime:${TAG}"]
}

target "cu121-cudnn8-torch2_3" {
  inherits    = ["_common"]
  description = "PyTorch 2.3 on CUDA 12.1 and cuDNN 8"
  dockerfile  = "cu121-cudnn8-torch2_3/Dockerfile"
  platforms   = ["linux/amd64"]
  tags        = ["${REGISTRY}/cu121-cudnn8-torch2.3:${TAG}"]
}

target "cu121-cudnn8-whisper" {
  inherits    = ["_common"]
  description = "faster-whisper with CTranslate2 4.4 and PyTorch 2.3, on CUDA 12.1 and cuDNN 8"
  dockerfile  = "cu121-cudnn8-whisper/Dockerfile"
  platforms   = ["linux/amd64"]
  tags        = ["${REGISTRY}/cu121-cudnn8-whisper:${TAG}"]
}

target "cu121-cudnn9-runtime" {
  inherits    = ["_common"]
  description = "CUDA 12.1 and cuDNN 9 libraries, with Python and no framework"
  dockerfile  = "cu121-cudnn9-runtime/Dockerfile"
  platforms   = ["linux/amd64"]
  tags        = ["${REGISTRY}/cu121-cudnn9-runtime:${TAG}"]
}

target "cu121-cudnn9-whisper" {
  inherits    = ["_common"]
  description = "faster-whisper with CTranslate2 4.5 and PyTorch 2.4, on CUDA 12.1 and cuDNN 9"
  dockerfile  = "cu121-cudnn9-whisper/Dockerfile"
  platforms   = ["linux/amd64"]
  tags        = ["${REGISTRY}/cu121-cudnn9-whisper:${TAG}"]
}

target "cu124-cudnn9-devel" {
  inherits    = ["_common"]
  description = "CUDA 12.4 and cuDNN 9 with nvcc, headers and g++"
  dockerfile  = "cu124-cudnn9-devel/Dockerfile"
  platforms   = ["linux/amd64"]
  tags        = ["${REGISTRY}/cu124-cudnn9-devel:${TAG}"]
}

target "cu124-cudnn9-runtime" {
  inherits    = ["_common"]
  description = "CUDA 12.4 and cuDNN 9 libraries, with Python and no framework"
  dockerfile  = "cu124-cudnn9-runtime/Dockerfile"
  platforms   = ["linux/amd64"]
  tags        = ["${REGISTRY}/cu124-cudnn9-runtime:${TAG}"]
}

target "cu128-cudnn9-cupy" {
  inherits    = ["_common"]
  description = "CuPy on CUDA 12.8, with cuDNN 9"
  dockerfile  = "cu128-cudnn9-cupy/Dockerfile"
  platforms   = ["linux/amd64"]
  tags        = ["${REGISTRY}/cu128-cudnn9-cupy:${TAG}"]
}

target "cu128-cudnn9-devel" {
  inherits    = ["_common"]
  description = "CUDA 12.8 and cuDNN 9 with nvcc, headers and g++"
  dockerfile  = "cu128-cudnn9-devel/Dockerfile"
  platforms   = ["linux/amd64"]
  tags        = ["${REGISTRY}/cu128-cudnn9-devel:${TAG}"]
}

target "cu128-cudnn9-finetune" {
  inherits    = ["_common"]
  description = "PyTorch 2.10 with its vision, audio and video libraries, transformers, peft and bitsandbytes"
  dockerfile  = "cu128-cudnn9-finetune/Dockerfile"
  platforms   = ["linux/amd64"]
  tags        = ["${REGISTRY}/cu128-cudnn9-finetune:${TAG}"]
}

target "cu128-cudnn9-jax" {
  inherits    = ["_common"]
  description = "JAX on CUDA 12.8 and cuDNN 9"
  dockerfile  = "cu128-cudnn9-jax/Dockerfile"
  platforms   = ["linux/amd64"]
  tags        = ["${REGISTRY}/cu128-cudnn9-jax:${TAG}"]
}

target "cu128-cudnn9-onnxruntime" {
  inherits    = ["_common"]
  description = "ONNX Runtime on CUDA 12.8 and cuDNN 9"
  dockerfile  = "cu128-cudnn9-onnxruntime/Dockerfile"
  platforms   = ["linux/amd64"]
  tags        = ["${REGISTRY}/cu128-cudnn9-onnxruntime:${TAG}"]
}

target "cu128-cudnn9-runtime" {
  inherits    = ["_common"]
  description = "CUDA 12.8 and cuDNN 9 libraries, with Python and no framework"
  dockerfile  = "cu128-cudnn9-runtime/Dockerfile"
  platforms   = ["linux/amd64"]
  tags        = ["${REGISTRY}/cu128-cudnn9-runtime:${TAG}"]
}

target "cu128-cudnn9-tensorflow" {
  inherits    = ["_common"]
  description = "TensorFlow on CUDA 12.8 and cuDNN 9"
  dockerfile  = "cu128-cudnn9-tensorflow/Dockerfile"
  platforms   = ["linux/amd64"]
  tags        = ["${REGISTRY}/cu128-cudnn9-tensorflow:${TAG}"]
}

target "cu128-cudnn9-torch2_10" {
  inherits    = ["_common"]
  description = "PyTorch 2.10 on CUDA 12.8 and cuDNN 9"
  dockerfile  = "cu128-cudnn9-torch2_10/Dockerfile"
  platforms   = ["linux/amd64"]
  tags        = ["${REGISTRY}/cu128-cudnn9-torch2.10:${TAG}"]
}

target "cu130-cudnn9-devel" {
  inherits    = ["_common"]
  description = "CUDA 13.0 and cuDNN 9 with nvcc, headers and g++"
  dockerfile  = "cu130-cudnn9-devel/Dockerfile"
  platforms   = ["linux/amd64"]
  tags        = ["${REGISTRY}/cu130-cudnn9-devel:${TAG}"]
}

target "cu130-cudnn9-runtime" {
  inherits    = ["_common"]
  description = "CUDA 13.0 and cuDNN 9 libraries, with Python and no framework"
  dockerfile  = "cu130-cudnn9-runtime/Dockerfile"
  platforms   = ["linux/amd64"]
  tags        = ["${REGISTRY}/cu130-cudnn9-runtime:${TAG}"]
}

target "cu130-cudnn9-torch2_14" {
  inherits    = ["_common"]
  description = "PyTorch 2.14 on CUDA 13.0 and cuDNN 9"
  dockerfile  = "cu130-cudnn9-torch2_14/Dockerfile"
  platforms   = ["linux/amd64"]
  tags        = ["${REGISTRY}/cu130-cudnn9-torch2.14:${TAG}"]
}

target "cu130-cudnn9-vllm" {
  inherits    = ["_common"]
  description = "vLLM, with the nvcc and g++ that FlashInfer compiles its kernels with"
  dockerfile  = "cu130-cudnn9-vllm/Dockerfile"
  platforms   = ["linux/amd64"]
  tags        = ["${REGISTRY}/cu130-cudnn9-vllm:${TAG}"]
}

target "cu132-cudnn9-runtime" {
  inherits    = ["_common"]
  description = "CUDA 13.2 and cuDNN 9 libraries, with Python and no framework"
  dockerfile  = "cu132-cudnn9-runtime/Dockerfile"
  platforms   = ["linux/amd64"]
  tags        = ["${REGISTRY}/cu132-cudnn9-runtime:${TAG}"]
}

target "cu132-cudnn9-torch2_16" {
  inherits    = ["_common"]
  description = "PyTorch 2.16 on CUDA 13.2 and cuDNN 9"
  dockerfile  = "cu132-cudnn9-torch2_16/Dockerfile"
  platforms   = ["linux/amd64"]
  tags        = ["${REGISTRY}/cu132-cudnn9-torch2.16:${TAG}"]
}
