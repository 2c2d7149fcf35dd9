add_library(quantd_files atomic_file.cc checkpoint.cc foreign.cc safetensors.cc)
target_link_libraries(quantd_files PUBLIC quantd_client quantd_common
                                   PRIVATE nlohmann_json::nlohmann_json)

add_executable(quantctl bench.cc dequantize.cc info.cc main.cc matmul.cc quantize.cc report.cc)
target_link_libraries(quantctl PRIVATE quantd_files absl::str_format CLI11::CLI11 re2::re2)
