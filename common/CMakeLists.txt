add_library(quantd_common INTERFACE)
target_link_libraries(quantd_common INTERFACE
  quantd_format quantd_internal absl::status absl::statusor absl::strings absl::synchronization)
