add_library(quantd_containers
  containers/atomic_file.cc containers/gguf.cc containers/gguf_writer.cc containers/imatrix.cc
  containers/json.cc containers/mapped_file.cc containers/safetensors.cc)
target_link_libraries(quantd_containers PUBLIC quantd_client quantd_common nlohmann_json::nlohmann_json
                                        PRIVATE absl::str_format)

# The table of model types goes into the program as one string.
set(table ${CMAKE_CURRENT_SOURCE_DIR}/architectures/types.json)
file(CONFIGURE OUTPUT model_types.c CONTENT [[
__asm__(".section .rodata; .global kQuantdModelTypes; kQuantdModelTypes: .incbin \"${table}\"; .byte 0; .previous");
]])
set_source_files_properties(${CMAKE_CURRENT_BINARY_DIR}/model_types.c PROPERTIES
  OBJECT_DEPENDS ${table} SKIP_UNITY_BUILD_INCLUSION ON)
add_library(quantd_architectures architectures/architecture.cc architectures/guess.cc
  architectures/table.cc ${CMAKE_CURRENT_BINARY_DIR}/model_types.c)
target_link_libraries(quantd_architectures PUBLIC quantd_format PRIVATE absl::strings nlohmann_json::nlohmann_json re2::re2)

add_library(quantd_conventions
  conventions/awq.cc conventions/bitsandbytes.cc conventions/checkpoint.cc
  conventions/compressed_tensors.cc conventions/convention.cc conventions/float_modules.cc
  conventions/gpt_oss.cc conventions/gptq.cc conventions/inspector.cc conventions/mlx.cc conventions/own.cc
  conventions/record.cc conventions/vllm.cc)
target_link_libraries(quantd_conventions PUBLIC quantd_architectures quantd_containers PRIVATE re2::re2)

foreach(layer containers architectures conventions)
  quantd_headers(quantd_${layer} ${layer}/*.h)
  quantd_unity(quantd_${layer} 16)
endforeach()

add_library(quantd_convert
  advice.cc calibration.cc companions.cc compare.cc dequantize.cc directory.cc global_scales.cc hub.cc
  listing.cc measure.cc model.cc output.cc quantize.cc regroup.cc restore.cc selection.cc value.cc
  gguf/convert.cc gguf/mix.cc gguf/plan.cc)
quantd_headers(quantd_convert *.h gguf/*.h)
target_link_libraries(quantd_convert PUBLIC quantd_conventions
                                     PRIVATE absl::str_format OpenSSL::Crypto re2::re2)
target_include_directories(quantd_convert SYSTEM PRIVATE ${QUANTD_XXHASH})
quantd_unity(quantd_convert 10)
