find_package(CURL REQUIRED)

# Tests are mostly glue, which is not worth the optimizer's time; the float64 reference is.
if(NOT QUANTD_SANITIZE)
  add_compile_options(-Og)
endif()
set_source_files_properties(support/tensors.cc PROPERTIES COMPILE_OPTIONS -O3)

# Tests may reach into any layer.
include_directories(${PROJECT_SOURCE_DIR})

add_library(quantd_test_support support/servers.cc support/tensors.cc)
target_link_libraries(quantd_test_support
  PUBLIC quantd_client quantd_proto quantd_rpc GTest::gtest_main
  PRIVATE CURL::libcurl)
target_compile_definitions(quantd_test_support PRIVATE QUANTD_TESTS_DIR="${CMAKE_CURRENT_SOURCE_DIR}")

# These are what CI also runs under AddressSanitizer.
set(service_tests
  service/churn_test.cc service/fairness_test.cc service/limits_test.cc service/regions_test.cc
  service/server_test.cc service/solve_test.cc service/weights_test.cc)
add_executable(quantd_service_tests EXCLUDE_FROM_ALL ${service_tests})
target_link_libraries(quantd_service_tests PRIVATE quantd_test_support)
quantd_unity(quantd_service_tests 8)

# With no gRPC, which is not instrumented and so would blind ThreadSanitizer.
add_executable(quantd_engine_tests EXCLUDE_FROM_ALL unit/engine_test.cc)
target_link_libraries(quantd_engine_tests PRIVATE quantd_engine GTest::gtest_main)

add_subdirectory(fuzz)

add_executable(quantd_tests
  ${service_tests}
  cli/quantctl_test.cc
  cli/quantd_test.cc
  cli/replicas_test.cc
  cli/security_test.cc
  conformance/apply_test.cc
  conformance/blocks_test.cc
  conformance/codec_test.cc
  conformance/golden_test.cc
  conformance/int8_layer_test.cc
  conformance/large_test.cc
  conformance/matmul_test.cc
  conformance/measure_test.cc
  conformance/method_test.cc
  conformance/protocol_test.cc
  conformance/resident_test.cc
  conformance/shared_test.cc
  conformance/truth_test.cc
  unit/chunk_codec_test.cc
  unit/client_test.cc
  unit/engine_test.cc
  unit/format_test.cc
  unit/runtime_test.cc
  unit/simd_test.cc
  unit/stripes_test.cc)
target_link_libraries(quantd_tests PRIVATE
  quantd_convert quantd_cpu_kernels quantd_passes quantd_test_support hwy::hwy nlohmann_json::nlohmann_json)
if(QUANTD_HAS_CUDA)
  target_sources(quantd_tests PRIVATE cuda/device_memory_test.cc cuda/plans_test.cc)
  target_link_libraries(quantd_tests PRIVATE quantd_cuda_kernels)
  # It defines all of the CUDA runtime that the server uses, so the linker takes none of the real one.
  # The client finds it under the driver's name.
  list(JOIN QUANTD_GPUS "$<SEMICOLON>" gpus)
  add_library(quantd_fake_cuda SHARED cuda/fake_runtime.cc)
  set_target_properties(quantd_fake_cuda PROPERTIES
    OUTPUT_NAME cuda SOVERSION 1 CXX_VISIBILITY_PRESET default LIBRARY_OUTPUT_DIRECTORY fake)
  target_include_directories(quantd_fake_cuda SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
  target_compile_definitions(quantd_fake_cuda PUBLIC QUANTD_HAS_HOPPER=$<IN_LIST:90,${gpus}>)
  add_executable(quantd_fake_gpu_tests cuda/sharing_test.cc cuda/two_gpus_test.cc)
  target_link_libraries(quantd_fake_gpu_tests PRIVATE quantd_fake_cuda quantd_cuda_kernels quantd_test_support)
  quantd_unity(quantd_fake_gpu_tests 2)
  add_test(NAME quantd_fake_gpu_tests COMMAND quantd_fake_gpu_tests)
endif()
quantd_unity(quantd_tests 8)
add_dependencies(quantd_tests quantd quantctl)

add_test(NAME quantd_tests COMMAND quantd_tests)

# The packages' tests build this from outside. Here it is only known to the linter.
add_executable(quantd_example EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/examples/cpp/main.cc)
target_link_libraries(quantd_example PRIVATE quantd::client)

add_executable(quantd_forking cli/forking.cc)
target_link_libraries(quantd_forking PRIVATE quantd::client)

add_executable(quantd_released_program released/program.cc)
set_target_properties(quantd_released_program PROPERTIES INCLUDE_DIRECTORIES "")
target_link_libraries(quantd_released_program PRIVATE quantd::client)
