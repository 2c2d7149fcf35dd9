add_library(quantd_client
  channel.cc client.cc connection.cc dialer.cc exchange.cc fork.cc io.cc merger.cc payload.cc
  probes.cc region.cc staging.cc stripes.cc target.cc transfer.cc watch.cc weights.cc)
add_library(quantd::client ALIAS quantd_client)
quantd_include(quantd_client ${CMAKE_CURRENT_SOURCE_DIR}/include)

add_library(quantd_client_headers INTERFACE)
quantd_headers(quantd_client_headers *.h)
target_link_libraries(quantd_client
  PUBLIC quantd_ops absl::span absl::status absl::statusor absl::strings absl::time
  PRIVATE $<BUILD_INTERFACE:quantd_client_headers> quantd_proto absl::synchronization)

quantd_unity(quantd_client 20)

if(QUANTD_CLI)
  add_subdirectory(convert)
  add_subdirectory(cli)
endif()
