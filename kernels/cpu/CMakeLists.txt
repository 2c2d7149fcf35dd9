add_library(quantd_cpu_kernels
  blas.cc block.cc codec.cc ggml.cc gptq_workspace.cc hessian.cc matmul.cc methods.cc
  thread_pool.cc)
quantd_headers(quantd_cpu_kernels *.h)
# Highway includes each source again, once for each instruction set.
target_include_directories(quantd_cpu_kernels PRIVATE .)
target_link_libraries(quantd_cpu_kernels PUBLIC quantd_ops Threads::Threads
                                         PRIVATE quantd_passes hwy::hwy PkgConfig::openblas)
# No float operation here is meant to trap or to set errno. Saying so lets selects vectorize.
target_compile_options(quantd_cpu_kernels PRIVATE $<$<NOT:$<BOOL:${QUANTD_SANITIZE}>>:-O3> -fno-trapping-math -fno-math-errno)
# GCC would merge the turns of an outer loop, and so spoil the vector loop inside it.
target_compile_options(quantd_cpu_kernels PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-loop-unroll-and-jam>)
# Each instruction set is another copy of every kernel. AVX2, AVX-512 and the baseline are enough.
if(QUANTD_SANITIZE)
  target_compile_definitions(quantd_cpu_kernels PRIVATE HWY_COMPILE_ONLY_STATIC)
  # To count the branches of these loops would slow the fuzzers tenfold, and tell them little.
  target_compile_options(quantd_cpu_kernels PRIVATE -fno-sanitize=fuzzer-no-link)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_definitions(quantd_cpu_kernels PRIVATE
    "HWY_DISABLED_TARGETS=(~(HWY_AVX3|HWY_AVX2|HWY_EMU128|HWY_SCALAR))")
else()
  # Sizeless vectors cannot be kept in arrays, as the matmul's sums are.
  target_compile_definitions(quantd_cpu_kernels PRIVATE
    "HWY_DISABLED_TARGETS=(HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128)")
endif()
