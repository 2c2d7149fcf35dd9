# Compilers and the flags that all of the project's own code shares.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

find_program(QUANTD_CCACHE ccache)
if(QUANTD_CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${QUANTD_CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${QUANTD_CCACHE})
endif()

set(QUANTD_HAS_CUDA OFF)
if(QUANTD_SERVER AND QUANTD_CUDA)
  find_package(CUDAToolkit 13 QUIET)
  if(CUDAToolkit_FOUND)
    set(QUANTD_HAS_CUDA ON)
    if(NOT CMAKE_CUDA_COMPILER)
      set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
    endif()
    # CMake 3.25 cannot spell sm_90a, so kernels/cuda passes its own -gencode flags.
    set(CMAKE_CUDA_ARCHITECTURES OFF)
    enable_language(CUDA)
    # Nor does it know that nvcc has C++20.
    set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
    set(CMAKE_CUDA_STANDARD 20)
    set(CMAKE_CUDA_EXTENSIONS OFF)
  elseif(NOT QUANTD_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "QUANTD_CUDA is ${QUANTD_CUDA}, but no CUDA 13 toolkit was found")
  endif()
endif()
if(QUANTD_HAS_CUDA)
  message(STATUS "quantd: CPU and CUDA backends (CUDA ${CUDAToolkit_VERSION})")
elseif(QUANTD_SERVER)
  message(STATUS "quantd: CPU backend only (no CUDA 13 toolkit, or QUANTD_CUDA=OFF)")
endif()

# The formats are defined operation by operation, so a compiler must not fuse a multiply and an add.
add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-Wall;-Wextra>"
  "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;--expt-relaxed-constexpr;-Xcompiler=-ffp-contract=off>")
if(QUANTD_WERROR)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Werror>"
                      "$<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings>")
endif()

if(QUANTD_SANITIZE STREQUAL "address")
  # gRPC's headers must keep the layout of its uninstrumented library.
  add_compile_options(-fsanitize=address,undefined,fuzzer-no-link -fno-sanitize-recover=all
                      -DGRPC_ASAN_SUPPRESSED)
  add_link_options(-fsanitize=address,undefined)
elseif(QUANTD_SANITIZE STREQUAL "thread")
  add_compile_options(-fsanitize=thread)
  add_link_options(-fsanitize=thread)
elseif(QUANTD_SANITIZE)
  message(FATAL_ERROR "QUANTD_SANITIZE is ${QUANTD_SANITIZE}; it must be address or thread")
endif()

# Clang blames us for what GCC 12's own std::stable_sort calls.
add_compile_options($<$<COMPILE_LANG_AND_ID:CXX,Clang>:-Wno-deprecated-declarations>)

# Most of the time for a source that uses gRPC or Abseil goes to their headers.
function(quantd_unity target batch)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${QUANTD_UNITY} UNITY_BUILD_BATCH_SIZE ${batch})
endfunction()

add_library(quantd_internal INTERFACE)
target_compile_definitions(quantd_internal INTERFACE QUANTD_VERSION="${PROJECT_VERSION}")
