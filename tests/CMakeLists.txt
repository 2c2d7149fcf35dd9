find_package(CURL REQUIRED)

add_executable(quantd_tests
  cli/quantctl_test.cc
  cli/quantd_test.cc
  conformance/codec_test.cc
  conformance/golden_test.cc
  conformance/int8_layer_test.cc
  conformance/large_test.cc
  conformance/matmul_test.cc
  conformance/protocol_test.cc
  support/servers.cc
  support/tensors.cc
  unit/chunk_codec_test.cc
  unit/client_test.cc
  unit/format_test.cc
  unit/server_test.cc
  unit/simd_test.cc)
target_link_libraries(quantd_tests PRIVATE
  quantd_cpu_kernels quantd_files quantd_proto quantd_rpc
  CURL::libcurl GTest::gtest_main hwy::hwy nlohmann_json::nlohmann_json)
target_compile_definitions(quantd_tests PRIVATE QUANTD_TESTS_DIR="${CMAKE_CURRENT_SOURCE_DIR}")
# Tests are mostly glue, which is not worth the optimizer's time; the float64 reference is.
target_compile_options(quantd_tests PRIVATE -O1)
set_source_files_properties(support/tensors.cc PROPERTIES COMPILE_OPTIONS -O3)
if(QUANTD_HAS_CUDA)
  target_sources(quantd_tests PRIVATE cuda/plans_test.cc)
  target_link_libraries(quantd_tests PRIVATE quantd_cuda_kernels)
endif()
add_dependencies(quantd_tests quantd quantctl)

add_test(NAME quantd_tests COMMAND quantd_tests)
