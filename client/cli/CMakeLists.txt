add_library(quantd_files atomic_file.cc checkpoint.cc foreign.cc safetensors.cc)
target_link_libraries(quantd_files PUBLIC quantd_client quantd_common
                                   PRIVATE nlohmann_json::nlohmann_json)

add_executable(quantctl
  bench.cc compare.cc dequantize.cc info.cc loaders.cc main.cc matmul.cc model.cc model_output.cc
  output.cc quantize.cc report.cc selection.cc)
target_link_libraries(quantctl PRIVATE
  quantd_files absl::str_format CLI11::CLI11 nlohmann_json::nlohmann_json OpenSSL::Crypto re2::re2)
quantd_unity(quantd_files 16)
quantd_unity(quantctl 16)
# It only parses arguments, and takes long to optimize.
set_source_files_properties(main.cc PROPERTIES COMPILE_OPTIONS -O1)
