# The formats' arithmetic, which only this layer and the kernels see.
add_library(quantd_codecs INTERFACE)
quantd_headers(quantd_codecs codebook.h codec.h rounding.h visit.h schemes/*.h)
quantd_header_of_folder(quantd_codecs schemes)

# Their descriptions.
add_library(quantd_format codebook.cc layout.cc released.cc scheme.cc storage.cc tensor.cc)
quantd_headers(quantd_format fault.h fields.h ggml_block.h storage.h)
quantd_include(quantd_format ${CMAKE_CURRENT_SOURCE_DIR}/include)
target_link_libraries(quantd_format PRIVATE $<BUILD_INTERFACE:quantd_codecs>)
target_compile_features(quantd_format PUBLIC cxx_std_20)
quantd_unity(quantd_format 8)
