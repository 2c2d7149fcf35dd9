add_library(quantd_format codebook.cc layout.cc operation.cc scheme.cc tensor.cc)
target_include_directories(quantd_format PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_compile_features(quantd_format PUBLIC cxx_std_20)
