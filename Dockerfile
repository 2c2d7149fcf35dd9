# docker build -t quantd:0.1.0 .
# docker build -t quantd:0.1.0-cpu --build-arg VARIANT=cpu .
ARG VARIANT=cuda

FROM mambaorg/micromamba:2 AS tools-cuda
# 12.8 runs on drivers from R525 on, and 13.0 from R580 on.
ARG CUDA=12.8
ENV TOOLKIT=$CUDA
FROM mambaorg/micromamba:2 AS tools-cpu
ENV TOOLKIT=none

# The CUDA runtime is linked in. These ask NVIDIA's container runtime for the driver.
FROM ubuntu:24.04 AS base-cuda
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
# Where device plugins without that runtime mount it.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
FROM ubuntu:24.04 AS base-cpu

FROM tools-${VARIANT} AS build
USER root
WORKDIR /src
COPY deploy/image/environment.yml deploy/image/
COPY scripts/pinned scripts/
RUN scripts/pinned "$TOOLKIT"
COPY . .
RUN scripts/pinned "$TOOLKIT" quantd quantctl && deploy/image/gather "build-pinned/$TOOLKIT" /files

FROM base-${VARIANT}
COPY --from=build /files/ /
# OpenBLAS would otherwise start an idle thread for each core of the host.
ENV OPENBLAS_NUM_THREADS=1
USER 65532:65532
EXPOSE 50051 9464
ENTRYPOINT ["quantd", "--listen=0.0.0.0:50051", "--metrics_listen=0.0.0.0:9464"]
