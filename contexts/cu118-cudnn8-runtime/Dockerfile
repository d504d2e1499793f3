# cu118-cudnn8-runtime: CUDA 11.8.0, cuDNN 8.9.6.50, Python 3.11.
# Rendered by imgbuild from cu118-cudnn8-runtime.yaml and its lock. Change those, not this file.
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
ARG INPUTS=fb76c843b6bb8c9b
RUN --mount=type=secret,id=ca --mount=type=secret,id=pip --mount=type=secret,id=netrc \
    --mount=type=secret,id=apt --mount=type=secret,id=apt-sources \
    --mount=type=bind,source=tools/os,target=/run/tools/os \
    --mount=type=bind,source=cu118-cudnn8-runtime/stack,target=/run/stack \
    . /run/tools/os/build.sh \
 && pip_install /run/stack/requirements.txt

FROM stack AS image
RUN --mount=type=secret,id=ca --mount=type=secret,id=pip --mount=type=secret,id=netrc \
    --mount=type=secret,id=apt --mount=type=secret,id=apt-sources \
    --mount=type=bind,source=tools/os,target=/run/tools/os \
    . /run/tools/os/build.sh \
 && apt_update \
 && apt_install ibverbs-providers libibverbs1 librdmacm1 \
 && apt_clean

# Registers NVIDIA's folders with the loader, links /usr/local/cuda, and installs imgbuild-check.
RUN --mount=type=bind,source=tools/image,target=/run/tools/image \
    --mount=type=bind,source=cu118-cudnn8-runtime/image,target=/run/image \
    /opt/venv/bin/python -BE /run/tools/image/wire.py /run/image

# GKE mounts the driver under /usr/local/nvidia without refreshing the loader's cache.
ENV PATH="/opt/venv/bin:/usr/local/nvidia/bin:/usr/local/cuda/bin:${PATH}" \
    LD_LIBRARY_PATH="/usr/local/nvidia/lib:/usr/local/nvidia/lib64${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
ENV CUDA_HOME="/usr/local/cuda" \
    CUDA_VERSION="11.8.0" \
    NV_CUDA_CUDART_VERSION="11.8.89" \
    NV_CUDNN_VERSION="8.9.6.50" \
    NVIDIA_DRIVER_CAPABILITIES="compute,utility" \
    NVIDIA_REQUIRE_CUDA="cuda>=11.0" \
    NVIDIA_VISIBLE_DEVICES="all" \
    UV_CONSTRAINT="/opt/imgbuild/constraints.txt" \
    VIRTUAL_ENV="/opt/venv"

LABEL org.opencontainers.image.title="cu118-cudnn8-runtime" \
    org.opencontainers.image.description="CUDA 11.8 and cuDNN 8 libraries, with Python and no framework" \
    org.opencontainers.image.version="cuda11.8.0-cudnn8.9.6.50" \
    org.opencontainers.image.base.name="debian:bookworm-slim" \
    com.nvidia.cudnn.version="8.9.6.50" \
    imgbuild.cuda="11.8.0" \
    imgbuild.cudnn="8.9.6.50" \
    imgbuild.python="3.11" \
    imgbuild.driver="450.80.02" \
    imgbuild.gpus="sm_50,sm_52,sm_60,sm_61,sm_70,sm_75,sm_80,sm_86,sm_89,sm_90" \
    imgbuild.inputs="name=0d969507ab1b,description=6f7f2232f947,cuda=7330d045acec,cudnn=c576c2df6d1e,packages=2c24f42bc9b9,lock=b9e46fede6e3"
USER root
