# Libraries from the system. scripts/setup installs them on Debian and Ubuntu.

find_package(Threads REQUIRED)
# Current Protobuf ships a package of its own; 3.21 as Debian builds it has only CMake's module.
find_package(Protobuf CONFIG QUIET)
if(NOT Protobuf_FOUND)
  find_package(Protobuf REQUIRED)
endif()
find_package(absl REQUIRED)
find_package(OpenSSL REQUIRED)
# gRPC also brings re2::re2, which quantctl uses.
find_package(gRPC CONFIG REQUIRED)

if(QUANTD_CLI)
  find_package(CLI11 REQUIRED)
  find_path(QUANTD_XXHASH xxhash.h REQUIRED)
endif()
if(QUANTD_CLI OR QUANTD_SERVER)
  find_package(nlohmann_json REQUIRED)
endif()
if(QUANTD_SERVER)
  find_package(civetweb REQUIRED)
  find_package(hwy REQUIRED)
  find_package(prometheus-cpp REQUIRED)
  find_package(spdlog REQUIRED)
  if(QUANTD_TESTS)
    find_package(GTest REQUIRED)
  endif()
endif()
