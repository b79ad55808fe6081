# Build from the repository's root; README.md in this folder has the commands.
# `make kuberay` writes these three from the source that the manifests use.
ARG PYTHON_VERSION=3.11
ARG RAY_VERSION=2.61.0
ARG USER_ID=1000
# cuda or cpu
ARG DEVICE=cuda

FROM python:${PYTHON_VERSION}-slim AS base
# KubeRay's health checks use wget, and torch compiles some CUDA kernels when it first needs them.
RUN apt-get update && apt-get install -y --no-install-recommends wget gcc libc6-dev && rm -rf /var/lib/apt/lists/*
ENV PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1
COPY constraints.txt /opt/raytrain/

# torch's usual wheels bring CUDA and NCCL with them. The driver comes from the node.
FROM base AS torch-cuda
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    PATH=${PATH}:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib
RUN pip install --constraint /opt/raytrain/constraints.txt torch

FROM base AS torch-cpu
ARG TORCH_INDEX
RUN pip install --constraint /opt/raytrain/constraints.txt --no-deps torch \
    --index-url "${TORCH_INDEX:?pass --build-arg TORCH_INDEX= with the index of the CPU wheels of torch}"

FROM torch-${DEVICE}
ARG RAY_VERSION
ARG USER_ID
COPY pyproject.toml README.md /tmp/raytrain/
COPY raytrain_app /tmp/raytrain/raytrain_app
RUN pip install --constraint /opt/raytrain/constraints.txt "ray==${RAY_VERSION}" \
        '/tmp/raytrain[metrics,mlflow,pipelines,tensorboard,wandb]' \
    && rm -rf /tmp/raytrain \
    && useradd --create-home --uid ${USER_ID} --user-group raytrain
COPY jobs/data /opt/raytrain/data
USER ${USER_ID}
WORKDIR /home/raytrain
