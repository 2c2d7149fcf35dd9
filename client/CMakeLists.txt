add_library(quantd_client
  blocks.cc channel.cc client.cc connection.cc device_link.cc dialer.cc exchange.cc fork.cc gpu.cc
  io.cc merger.cc payload.cc probes.cc region.cc resident.cc sharing.cc staging.cc stripes.cc target.cc
  transfer.cc watch.cc weights.cc)
add_library(quantd::client ALIAS quantd_client)
quantd_include(quantd_client ${CMAKE_CURRENT_SOURCE_DIR}/include)

add_library(quantd_client_headers INTERFACE)
quantd_headers(quantd_client_headers *.h)
target_link_libraries(quantd_client
  PUBLIC quantd_ops absl::span absl::status absl::statusor absl::strings absl::time
  PRIVATE $<BUILD_INTERFACE:quantd_client_headers> quantd_proto absl::synchronization ${CMAKE_DL_LIBS})

quantd_unity(quantd_client 24)

if(QUANTD_PYTHON)
  add_subdirectory(python/native)
endif()
if(QUANTD_CLI)
  add_subdirectory(convert)
  add_subdirectory(cli)
endif()
