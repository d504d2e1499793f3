# cu130-cudnn9-vllm: CUDA 13.0.3, cuDNN 9.24.0.43, Python 3.11.
# Rendered by imgbuild from cu130-cudnn9-vllm.yaml and its lock. Change those, not this file.
#
# Every secret is optional, and none stays in the image: ca (a CA bundle), pip (a pip.conf), netrc,
# apt (an apt.conf) and apt-sources (a sources.list to use in place of the distribution's).

ARG BASE_IMAGE=docker.io/library/debian:bookworm-slim
ARG PLATFORM=linux/amd64
ARG CONDA_IMAGE=${BASE_IMAGE}

# Unpacks the locked conda-forge packages. The installer stays behind in this stage.
FROM --platform=${PLATFORM} ${CONDA_IMAGE} AS conda
# A mirror of conda-forge, if you need one.
ARG CONDA_CHANNEL
USER root
RUN --mount=type=secret,id=ca --mount=type=secret,id=pip --mount=type=secret,id=netrc \
    --mount=type=secret,id=apt --mount=type=secret,id=apt-sources \
    --mount=type=bind,source=tools/os,target=/run/tools/os \
    --mount=type=bind,source=tools/conda,target=/run/tools/conda \
    --mount=type=bind,source=cu130-cudnn9-vllm/conda,target=/run/conda \
    . /run/tools/os/build.sh \
 && apt_update \
 && apt_install ca-certificates python3-venv \
 && python3 -m venv /opt/rattler \
 && /opt/rattler/bin/pip install --require-hashes -r /run/tools/conda/requirements.txt \
 && /opt/rattler/bin/python -B /run/tools/conda/install.py /run/conda/nvcc.json /opt/nvcc

# The operating system, Python, and a venv that holds only pip.
FROM --platform=${PLATFORM} ${BASE_IMAGE} AS os
USER root
RUN --mount=type=secret,id=ca --mount=type=secret,id=pip --mount=type=secret,id=netrc \
    --mount=type=secret,id=apt --mount=type=secret,id=apt-sources \
    --mount=type=bind,source=tools/os,target=/run/tools/os \
    . /run/tools/os/build.sh \
 && apt_update \
 && apt-get upgrade \
 && apt_install ca-certificates libgomp1 libstdc++6 zlib1g python3 \
 && venv_from_apt 3.11 \
 && apt_clean

# The locked files, checked by hash.
FROM os AS stack
ARG INPUTS=cb0dc9f908fa8190
RUN --mount=type=secret,id=ca --mount=type=secret,id=pip --mount=type=secret,id=netrc \
    --mount=type=secret,id=apt --mount=type=secret,id=apt-sources \
    --mount=type=bind,source=tools/os,target=/run/tools/os \
    --mount=type=bind,source=cu130-cudnn9-vllm/stack,target=/run/stack \
    . /run/tools/os/build.sh \
 && pip_install /run/stack/requirements.txt
COPY --from=conda /opt/nvcc /opt/nvcc

FROM stack AS image
RUN --mount=type=secret,id=ca --mount=type=secret,id=pip --mount=type=secret,id=netrc \
    --mount=type=secret,id=apt --mount=type=secret,id=apt-sources \
    --mount=type=bind,source=tools/os,target=/run/tools/os \
    . /run/tools/os/build.sh \
 && apt_update \
 && apt_install ffmpeg g++ g++-12 gcc ibverbs-providers libc6-dev libibverbs1 librdmacm1 python3-dev \
 && apt_clean

# Registers NVIDIA's folders with the loader, links /usr/local/cuda, and installs imgbuild-check.
RUN --mount=type=bind,source=tools/image,target=/run/tools/image \
    --mount=type=bind,source=cu130-cudnn9-vllm/image,target=/run/image \
    /opt/venv/bin/python -BE /run/tools/image/wire.py /run/image

# GKE mounts the driver under /usr/local/nvidia without refreshing the loader's cache.
ENV PATH="/opt/venv/bin:/usr/local/nvidia/bin:/usr/local/cuda/bin:${PATH}" \
    LD_LIBRARY_PATH="/usr/local/nvidia/lib:/usr/local/nvidia/lib64${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
ENV CUDA_HOME="/usr/local/cuda" \
    CUDA_VERSION="13.0.3" \
    NV_CUDA_CUDART_VERSION="13.0.96" \
    NV_CUDNN_VERSION="9.24.0.43" \
    NVIDIA_DRIVER_CAPABILITIES="compute,utility,video" \
    NVIDIA_REQUIRE_CUDA="cuda>=13.0" \
    NVIDIA_VISIBLE_DEVICES="all" \
    UV_CONSTRAINT="/opt/imgbuild/constraints.txt" \
    VIRTUAL_ENV="/opt/venv"

LABEL org.opencontainers.image.title="cu130-cudnn9-vllm" \
    org.opencontainers.image.description="vLLM, with the nvcc and g++ that FlashInfer compiles its kernels with" \
    org.opencontainers.image.version="cuda13.0.3-cudnn9.24.0.43" \
    org.opencontainers.image.base.name="debian:bookworm-slim" \
    com.nvidia.cudnn.version="9.24.0.43" \
    imgbuild.cuda="13.0.3" \
    imgbuild.cudnn="9.24.0.43" \
    imgbuild.python="3.11" \
    imgbuild.driver="580" \
    imgbuild.gpus="sm_75,sm_80,sm_86,sm_89,sm_90,sm_100,sm_103,sm_120,sm_121" \
    imgbuild.frameworks="torch==2.14.0,triton==3.8.0,nvidia-cudnn-frontend==1.35.1,torchvision==0.29.2,torchaudio==2.11.1" \
    imgbuild.inputs="name=a9e8380d1e6c,description=03ee5fb23352,cuda=f4855ef405b7,cudnn=48b1d82b6180,packages=1dbaa2294299,lock=b12ce00fd2a3"
USER root
