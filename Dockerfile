# For Kubernetes, and for Apptainer and Enroot after converting it: see docs/guides/containers.md.
FROM python:3.12-slim

# torch.compile and Triton need a C compiler. PyTorch's wheels bring CUDA and NCCL, and NCCL needs these for InfiniBand.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ ibverbs-providers libibverbs1 \
    && rm -rf /var/lib/apt/lists/*

# Enroot and NVIDIA's container runtime mount the host's driver only if these ask for it.
ENV NVIDIA_VISIBLE_DEVICES=all
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility

COPY . /opt/dinotrain
RUN python3 -m pip install --no-cache-dir "/opt/dinotrain[float8,remote]"

CMD ["dinotrain", "--help"]
