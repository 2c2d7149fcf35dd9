add_library(quantd_client
  channel.cc client.cc connection.cc exchange.cc io.cc merger.cc payload.cc region.cc stripes.cc target.cc
  transfer.cc weights.cc)
add_library(quantd::client ALIAS quantd_client)
target_include_directories(quantd_client PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_link_libraries(quantd_client
  PUBLIC quantd_format absl::span absl::status absl::statusor absl::strings absl::time
  PRIVATE quantd_proto absl::synchronization)

quantd_unity(quantd_client 16)

if(QUANTD_CLI)
  add_subdirectory(cli)
endif()
