add_library(quantd_containers containers/atomic_file.cc containers/safetensors.cc)
target_link_libraries(quantd_containers PUBLIC quantd_client quantd_common nlohmann_json::nlohmann_json)

add_library(quantd_architectures architectures/architecture.cc)
target_link_libraries(quantd_architectures PUBLIC quantd_format PRIVATE absl::strings re2::re2)

add_library(quantd_conventions
  conventions/awq.cc conventions/bitsandbytes.cc conventions/checkpoint.cc
  conventions/compressed_tensors.cc conventions/convention.cc conventions/gptq.cc
  conventions/inspector.cc conventions/mlx.cc conventions/own.cc conventions/record.cc)
target_link_libraries(quantd_conventions PUBLIC quantd_architectures quantd_containers PRIVATE re2::re2)

foreach(layer containers architectures conventions)
  quantd_headers(quantd_${layer} ${layer}/*.h)
  quantd_unity(quantd_${layer} 16)
endforeach()

add_library(quantd_convert
  compare.cc dequantize.cc directory.cc model.cc output.cc quantize.cc rearrange.cc selection.cc)
quantd_headers(quantd_convert *.h)
target_link_libraries(quantd_convert PUBLIC quantd_conventions
                                     PRIVATE absl::str_format OpenSSL::Crypto re2::re2)
quantd_unity(quantd_convert 16)
