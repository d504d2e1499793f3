# cu130-cudnn9-torch2.14: CUDA 13.0.3, cuDNN 9.24.0.43, Python 3.11.
# Rendered by imgbuild from cu130-cudnn9-torch2.14.yaml and its lock. Change those, not this file.
#
# Every secret is optional, and none stays in the image: ca (a CA bundle), pip (a pip.conf), netrc,
# apt (an apt.conf) and apt-sources (a sources.list to use in place of the distribution's).

ARG BASE_IMAGE=docker.io/library/debian:bookworm-slim
ARG PLATFORM=linux/amd64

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
ARG INPUTS=a33978af2bbaba63
RUN --mount=type=secret,id=ca --mount=type=secret,id=pip --mount=type=secret,id=netrc \
    --mount=type=secret,id=apt --mount=type=secret,id=apt-sources \
    --mount=type=bind,source=tools/os,target=/run/tools/os \
    --mount=type=bind,source=cu130-cudnn9-torch2_14/stack,target=/run/stack \
    . /run/tools/os/build.sh \
 && pip_install /run/stack/requirements.txt

FROM stack AS image
RUN --mount=type=secret,id=ca --mount=type=secret,id=pip --mount=type=secret,id=netrc \
    --mount=type=secret,id=apt --mount=type=secret,id=apt-sources \
    --mount=type=bind,source=tools/os,target=/run/tools/os \
    . /run/tools/os/build.sh \
 && apt_update \
 && apt_install g++ gcc ibverbs-providers libc6-dev libibverbs1 librdmacm1 python3-dev \
 && apt_clean

# Registers NVIDIA's folders with the loader, links /usr/local/cuda, and installs imgbuild-check.
RUN --mount=type=bind,source=tools/image,target=/run/tools/image \
    --mount=type=bind,source=cu130-cudnn9-torch2_14/image,target=/run/image \
    /opt/venv/bin/python -BE /run/tools/image/wire.py /run/image

# GKE mounts the driver under /usr/local/nvidia without refreshing the loader's cache.
ENV PATH="/opt/venv/bin:/usr/local/nvidia/bin:/usr/local/cuda/bin:${PATH}" \
    LD_LIBRARY_PATH="/usr/local/nvidia/lib:/usr/local/nvidia/lib64${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
ENV CUDA_HOME="/usr/local/cuda" \
    CUDA_VERSION="13.0.3" \
    NV_CUDA_CUDART_VERSION="13.0.96" \
    NV_CUDNN_VERSION="9.24.0.43" \
    NVIDIA_DRIVER_CAPABILITIES="compute,utility" \
    NVIDIA_REQUIRE_CUDA="cuda>=13.0" \
    NVIDIA_VISIBLE_DEVICES="all" \
    UV_CONSTRAINT="/opt/imgbuild/constraints.txt" \
    VIRTUAL_ENV="/opt/venv"

LABEL org.opencontainers.image.title="cu130-cudnn9-torch2.14" \
    org.opencontainers.image.description="PyTorch 2.14 on CUDA 13.0 and cuDNN 9" \
    org.opencontainers.image.version="cuda13.0.3-cudnn9.24.0.43" \
    org.opencontainers.image.base.name="debian:bookworm-slim" \
    com.nvidia.cudnn.version="9.24.0.43" \
    imgbuild.cuda="13.0.3" \
    imgbuild.cudnn="9.24.0.43" \
    imgbuild.python="3.11" \
    imgbuild.driver="580" \
    imgbuild.gpus="sm_75,sm_80,sm_86,sm_89,sm_90,sm_100,sm_103,sm_120,sm_121" \
    imgbuild.frameworks="torch==2.14.1,triton==3.8.0" \
    imgbuild.inputs="name=3e4c403bec47,description=937eeff30cb7,cuda=f4855ef405b7,cudnn=48b1d82b6180,packages=3e75b2de335e,lock=f1627bcb9bde"
USER root
