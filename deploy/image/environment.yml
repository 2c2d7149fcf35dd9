# What the image is built with and runs on, from conda-forge. scripts/pinned adds the CUDA toolkit.
channels: [conda-forge]
dependencies:
  - cli11=2.7.2
  - cmake=4.4
  - gtest=1.18.0
  - gxx_linux-64=14
  - libcurl=8
  - libgrpc=1.83.1
  - libhwy=1.4.0
  - libmicrohttpd=1.0.10
  - ninja=1.13
  - nlohmann_json=3.12.0
  - openblas=0.3.34=pthreads*
  - patchelf
  - pkg-config
  - prometheus-cpp=1.3.0
  - spdlog=1.17.0
  - sysroot_linux-64=2.28
  - xxhash=0.8.3
  - zlib=1.3
