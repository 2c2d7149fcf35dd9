add_library(quantd_ops block.cc block_tasks.cc operands.cc resident.cc turns.cc)
quantd_headers(quantd_ops block.h block_tasks.h operands.h resident.h subject.h task.h turns.h definitions/*.h)
quantd_header_of_folder(quantd_ops definitions)
quantd_include(quantd_ops ${CMAKE_CURRENT_SOURCE_DIR}/include)
target_link_libraries(quantd_ops PUBLIC quantd_method)
quantd_unity(quantd_ops 8)

# The first release had these headers too, and programs may still include them.
foreach(name affine blockwise codebook codec fp8 int4 int8 int8_layer int8_product rowwise task uint4)
  file(CONFIGURE OUTPUT include/quantd/format/${name}.h
       CONTENT "#include \"quantd/format/operation.h\"\n")
endforeach()
quantd_include(quantd_ops ${CMAKE_CURRENT_BINARY_DIR}/include)

# What a backend needs to run tasks.
add_library(quantd_passes INTERFACE)
quantd_headers(quantd_passes activation.h codec_scratch.h compare.h fp8_rows.h int8_layer.h passes.h)
target_link_libraries(quantd_passes INTERFACE quantd_method_passes quantd_ops)
