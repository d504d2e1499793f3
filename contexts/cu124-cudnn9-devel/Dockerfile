# cu124-cudnn9-devel: CUDA 12.4.1, cuDNN 9.1.0.70, Python 3.11.
# Rendered by imgbuild from cu124-cudnn9-devel.yaml and its lock. Change those, not this file.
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
    --mount=type=bind,source=cu124-cudnn9-devel/conda,target=/run/conda \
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
ARG INPUTS=07da54337aadc481
RUN --mount=type=secret,id=ca --mount=type=secret,id=pip --mount=type=secret,id=netrc \
    --mount=type=secret,id=apt --mount=type=secret,id=apt-sources \
    --mount=type=bind,source=tools/os,target=/run/tools/os \
    --mount=type=bind,source=cu124-cudnn9-devel/stack,target=/run/stack \
    . /run/tools/os/build.sh \
 && pip_install /run/stack/requirements.txt
COPY --from=conda /opt/nvcc /opt/nvcc

FROM stack AS image
RUN --mount=type=secret,id=ca --mount=type=secret,id=pip --mount=type=secret,id=netrc \
    --mount=type=secret,id=apt --mount=type=secret,id=apt-sources \
    --mount=type=bind,source=tools/os,target=/run/tools/os \
    . /run/tools/os/build.sh \
 && apt_update \
 && apt_install g++ g++-12 ibverbs-providers libc6-dev libibverbs1 librdmacm1 make python3-dev \
 && apt_clean

# Registers NVIDIA's folders with the loader, links /usr/local/cuda, and installs imgbuild-check.
RUN --mount=type=bind,source=tools/image,target=/run/tools/image \
    --mount=type=bind,source=cu124-cudnn9-devel/image,target=/run/image \
    /opt/venv/bin/python -BE /run/tools/image/wire.py /run/image

# GKE mounts the driver under /usr/local/nvidia without refreshing the loader's cache.
ENV PATH="/opt/venv/bin:/usr/local/nvidia/bin:/usr/local/cuda/bin:${PATH}" \
    LD_LIBRARY_PATH="/usr/local/nvidia/lib:/usr/local/nvidia/lib64${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
ENV CUDA_HOME="/usr/local/cuda" \
    CUDA_VERSION="12.4.1" \
    NV_CUDA_CUDART_VERSION="12.4.127" \
    NV_CUDNN_VERSION="9.1.0.70" \
    NVIDIA_DRIVER_CAPABILITIES="compute,utility" \
    NVIDIA_REQUIRE_CUDA="cuda>=12.0" \
    NVIDIA_VISIBLE_DEVICES="all" \
    UV_CONSTRAINT="/opt/imgbuild/constraints.txt" \
    VIRTUAL_ENV="/opt/venv"

LABEL org.opencontainers.image.title="cu124-cudnn9-devel" \
    org.opencontainers.image.description="CUDA 12.4 and cuDNN 9 with nvcc, headers and g++" \
    org.opencontainers.image.version="cuda12.4.1-cudnn9.1.0.70" \
    org.opencontainers.image.base.name="debian:bookworm-slim" \
    com.nvidia.cudnn.version="9.1.0.70" \
    imgbuild.cuda="12.4.1" \
    imgbuild.cudnn="9.1.0.70" \
    imgbuild.python="3.11" \
    imgbuild.driver="525.60.13" \
    imgbuild.gpus="sm_50,sm_52,sm_60,sm_61,sm_70,sm_75,sm_80,sm_86,sm_89,sm_90" \
    imgbuild.inputs="name=f4f80d35d4bd,description=af448d12a846,cuda=645158c240e3,cudnn=ec09fe287cc5,flavor=9203992078c7,packages=968ee7b88b4e,lock=693df038eec5"
USER root
