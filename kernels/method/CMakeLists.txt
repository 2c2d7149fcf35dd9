# The methods' descriptions and plans.
add_library(quantd_method gptq_plan.cc inputs.cc)
quantd_headers(quantd_method gptq_plan.h groups.h inputs.h)
quantd_include(quantd_method ${CMAKE_CURRENT_SOURCE_DIR}/include)
target_link_libraries(quantd_method PUBLIC quantd_format)
quantd_unity(quantd_method 8)

# Their arithmetic, which only the kernels see.
add_library(quantd_method_passes INTERFACE)
quantd_headers(quantd_method_passes draft.h ggml_rule.h ggml_tile.h grids.h group_search.h
  hessian_rules.h nearest.h search.h search_fp8.h search_micro.h span_search.h store.h)
target_link_libraries(quantd_method_passes INTERFACE quantd_codecs quantd_method)
