add_library(quantd_cli INTERFACE)
quantd_headers(quantd_cli *.h)
target_link_libraries(quantd_cli INTERFACE quantd_convert)

add_executable(quantctl
  bench.cc compare.cc dequantize.cc info.cc layers.cc main.cc matmul.cc quantize.cc report.cc)
target_link_libraries(quantctl PRIVATE quantd_cli absl::str_format CLI11::CLI11 re2::re2)
quantd_unity(quantctl 16)
# It only parses arguments, and takes long to optimize.
set_source_files_properties(main.cc PROPERTIES COMPILE_OPTIONS -O1)
