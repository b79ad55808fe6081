# Build from the repository's root; README.md in this folder has the commands.
# `make kuberay` writes these three from the source that the manifests use.
ARG PYTHON_VERSION=3.11
ARG RAY_VERSION=2.61.0
ARG USER_ID=1000

FROM python:${PYTHON_VERSION}-slim
# KubeRay's health checks use wget, and torch compiles some kernels when it first needs them.
# Without libibverbs and its providers, NCCL can't use InfiniBand or RoCE, and falls back to TCP.
RUN apt-get update \
    && apt-get install -y --no-install-recommends wget g++ libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*
# torch's wheels bring CUDA and NCCL with them. The driver comes from the node.
ENV PIP_NO_CACHE_DIR=1 \
    PYTHONUNBUFFERED=1 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    PATH=${PATH}:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib
COPY constraints.txt /opt/raytrain/

# cuda, cpu or tpu
ARG DEVICE=cuda
# The index of another build of torch: for the CPU, or for an older CUDA. Only torch itself is taken from there.
ARG TORCH_INDEX
RUN if [ "${DEVICE}" != cuda ] && [ -z "${TORCH_INDEX}" ]; then \
        echo 'Pass --build-arg TORCH_INDEX= with the index of the CPU wheels of torch.' >&2; exit 1; \
    fi \
    && if [ "${DEVICE}" = tpu ]; then sed -i 's/^torch==.*/torch==2.9.*/' /opt/raytrain/constraints.txt; fi \
    && pip install --constraint /opt/raytrain/constraints.txt --no-deps torch ${TORCH_INDEX:+--index-url "${TORCH_INDEX}"} \
    && pip install --constraint /opt/raytrain/constraints.txt torch

ARG RAY_VERSION
ARG USER_ID
COPY pyproject.toml README.md /tmp/raytrain/
COPY raytrain_app /tmp/raytrain/raytrain_app
RUN pip install --constraint /opt/raytrain/constraints.txt "ray==${RAY_VERSION}" \
        '/tmp/raytrain[images,metrics,mlflow,pipelines,tensorboard,wandb]' \
    && if [ "${DEVICE}" = tpu ]; then \
        pip install --constraint /opt/raytrain/constraints.txt '/tmp/raytrain[xla]' 'torch_xla[tpu]'; \
    fi \
    && rm -rf /tmp/raytrain \
    && useradd --create-home --uid ${USER_ID} --user-group raytrain
COPY jobs/data /opt/raytrain/data
USER ${USER_ID}
WORKDIR /home/raytrain
