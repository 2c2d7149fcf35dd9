# docker build -t quantd:0.1.0 .
# docker build -t quantd:0.1.0-cpu --build-arg VARIANT=cpu .
ARG VARIANT=cuda

FROM nvidia/cuda:13.0.2-devel-ubuntu24.04 AS tools-cuda
ENV QUANTD_CUDA=ON
FROM ubuntu:24.04 AS tools-cpu
ENV QUANTD_CUDA=OFF

# The CUDA runtime is linked in, so the smallest of NVIDIA's images will do.
FROM nvidia/cuda:13.0.2-base-ubuntu24.04 AS base-cuda
FROM ubuntu:24.04 AS base-cpu

FROM tools-${VARIANT} AS build
WORKDIR /src
COPY scripts/setup scripts/
RUN scripts/setup
COPY . .
RUN scripts/package -DQUANTD_CUDA="$QUANTD_CUDA"

FROM base-${VARIANT}
COPY --from=build /src/build-package/*.deb /tmp/
RUN apt-get update -qq \
  && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends /tmp/quantd_*.deb \
  && rm -rf /tmp/quantd_*.deb /var/lib/apt/lists/*
USER 65532:65532
EXPOSE 50051 9464
ENTRYPOINT ["quantd", "--listen=0.0.0.0:50051", "--metrics_listen=0.0.0.0:9464"]
