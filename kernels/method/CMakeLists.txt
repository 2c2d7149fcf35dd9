add_library(quantd_method INTERFACE)
quantd_headers(quantd_method *.h)
quantd_include(quantd_method ${CMAKE_CURRENT_SOURCE_DIR}/include)
target_link_libraries(quantd_method INTERFACE quantd_format)
