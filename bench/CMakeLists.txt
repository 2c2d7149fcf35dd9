add_library(quantd_bench_headers INTERFACE)
quantd_headers(quantd_bench_headers *.h)

# The server's kernels behind a C interface, for the Python benchmarks.
add_library(quantd_bench MODULE bridge.cc)
set_target_properties(quantd_bench PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
target_link_libraries(quantd_bench PRIVATE quantd_bench_headers quantd_cpu_kernels quantd_runtime
                                           nlohmann_json::nlohmann_json)
# Its CUDA runtime must stay apart from PyTorch's.
target_link_options(quantd_bench PRIVATE -Wl,--exclude-libs,ALL)
if(QUANTD_HAS_CUDA)
  target_sources(quantd_bench PRIVATE bridge_cuda.cc)
  target_link_libraries(quantd_bench PRIVATE quantd_cuda_kernels)
endif()

# The client against a server, beside bare gRPC.
add_executable(quantd_wire bare.cc wire.cc)
target_link_libraries(quantd_wire PRIVATE quantd_bench_headers quantd_cli quantd_proto)
quantd_unity(quantd_wire 2)
