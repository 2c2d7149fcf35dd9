set(portable_sources
  dequantize.cu dispatch.cu matmul_f32.cu matmul_int8.cu matmul_narrow.cu matmul_packed.cu
  matmul_tiled.cu prepack.cu quantize.cu)
set(hopper_sources matmul_hopper_bf16.cu matmul_hopper_f16.cu matmul_hopper_int8.cu tensor_map.cu)

add_library(quantd_cuda_kernels matmul_plan.cc ${portable_sources} ${hopper_sources})
target_link_libraries(quantd_cuda_kernels PUBLIC quantd_format quantd_internal CUDA::cudart_static)

# Machine code for Hopper and for sm_80 to sm_89, and PTX that the driver compiles for newer GPUs.
set(hopper "-gencode=arch=compute_90a,code=sm_90a")
set(portable "-gencode=arch=compute_80,code=[sm_80,compute_80]")
set_source_files_properties(${hopper_sources} PROPERTIES COMPILE_OPTIONS "${hopper}")
set_source_files_properties(${portable_sources} PROPERTIES COMPILE_OPTIONS "${hopper};${portable}")
