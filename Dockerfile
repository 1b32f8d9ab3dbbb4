# docker build --tag brim .                       for a CPU
# docker build --tag brim:cuda --target cuda .    for NVIDIA GPUs
FROM python:3.11-slim AS base
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore
EXPOSE 8000
ENTRYPOINT ["brim", "serve", "--host", "0.0.0.0"]

FROM base AS cuda
# torch's wheel brings CUDA's libraries. Triton builds a small extension when it first runs.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
# NVIDIA's runtime reads the first. GKE only mounts the driver, in the second.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
RUN --mount=target=/source pip install '/source[cuda]'

FROM base AS cpu
RUN --mount=target=/source pip install /source
