# PyTorch's wheels carry the CUDA libraries, and `docker run --gpus` mounts the driver. Without a GPU it runs on the CPU.
FROM python:3.15-slim

# Triton compiles a small C launcher at run time, which needs gcc.
# Debian withdraws superseded package versions, so pinning them would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /src
COPY . .
RUN pip install --no-cache-dir . \
    && install --directory --owner 1000 --group 1000 /data

# Caches go under HOME. With HOME and USER set, any `docker run --user` works.
ENV HOME=/tmp USER=gender-torch NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000:1000
WORKDIR /data
ENTRYPOINT ["gender-torch"]
CMD ["--help"]
