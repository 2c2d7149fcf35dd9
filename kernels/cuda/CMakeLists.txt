set(portable_sources
  dequantize.cu matmul/dispatch.cu matmul/f32.cu matmul/general.cu matmul/int8.cu matmul/narrow.cu
  matmul/packed.cu matmul/prepack.cu quantize.cu)
set(hopper_sources
  matmul/hopper_bf16.cu matmul/hopper_f16.cu matmul/hopper_int8.cu matmul/tensor_map.cu)

add_library(quantd_cuda_kernels matmul/plan.cc ${portable_sources} ${hopper_sources})
quantd_headers(quantd_cuda_kernels *.h *.cuh matmul/*.h matmul/*.cuh)
target_link_libraries(quantd_cuda_kernels PUBLIC quantd_ops CUDA::cudart_static PRIVATE quantd_passes)

# Machine code for Hopper and for sm_80 to sm_89, and PTX that the driver compiles for newer GPUs.
set(hopper "-gencode=arch=compute_90a,code=sm_90a")
set(portable "-gencode=arch=compute_80,code=[sm_80,compute_80]")
set_source_files_properties(${hopper_sources} PROPERTIES COMPILE_OPTIONS "${hopper}")
set_source_files_properties(${portable_sources} PROPERTIES COMPILE_OPTIONS "${hopper};${portable}")
