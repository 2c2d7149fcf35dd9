add_library(quantd_common credentials.cc files.cc local_socket.cc)
quantd_headers(quantd_common *.h)
target_link_libraries(quantd_common PUBLIC
  quantd_ops quantd_internal absl::cord absl::status absl::statusor absl::strings
  absl::synchronization absl::time PRIVATE OpenSSL::SSL)
quantd_unity(quantd_common 16)
