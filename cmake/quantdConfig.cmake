# find_package(quantd) gives the target quantd::client.

include(CMakeFindDependencyMacro)
find_dependency(Threads)
find_dependency(OpenSSL)
# Protobuf 3.21 as Debian builds it has only CMake's module.
find_package(Protobuf CONFIG QUIET)
if(NOT Protobuf_FOUND)
  find_dependency(Protobuf)
endif()
find_dependency(absl)
find_dependency(gRPC CONFIG)

include(${CMAKE_CURRENT_LIST_DIR}/quantdTargets.cmake)
