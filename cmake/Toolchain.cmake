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

include(${CMAKE_CURRENT_LIST_DIR}/Cuda.cmake)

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
