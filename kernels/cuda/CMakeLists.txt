set(portable_sources
  blocks.cu copy.cu dequantize.cu ggml.cu gptq/factor.cu gptq/hessian.cu gptq/solve.cu gptq/sweep.cu
  gpu.cu matmul/backward.cu matmul/dispatch.cu matmul/int8.cu matmul/narrow.cu matmul/outliers.cu
  matmul/plain.cu matmul/portable_bf16.cu matmul/portable_f16.cu matmul/portable_f32.cu
  matmul/prepack.cu matmul/prepack_any.cu matmul/stage.cu matmul/unpack.cu nest.cu quantize.cu search.cu
  sort_rows.cu)
set(hopper_sources
  matmul/hopper_bf16.cu matmul/hopper_f16.cu matmul/hopper_f32.cu matmul/hopper_fp8.cu
  matmul/hopper_int8.cu matmul/tensor_map.cu)
if(NOT 90 IN_LIST QUANTD_GPUS)
  set(hopper_sources "")
  list(APPEND portable_sources matmul/no_hopper.cu)
endif()

add_library(quantd_cuda_kernels
  blas.cc experts_plan.cc gptq/workspace.cc matmul/cost.cc matmul/layout.cc matmul/plan.cc sizer.cc
  ${portable_sources} ${hopper_sources})
quantd_headers(quantd_cuda_kernels *.h *.cuh gptq/*.h gptq/*.cuh matmul/*.h matmul/*.cuh)
target_link_libraries(quantd_cuda_kernels PUBLIC quantd_ops CUDA::cudart_static PRIVATE quantd_passes)

# The sources differ only by FP8 hardware, which came with sm_89, and by Hopper's instructions. So
# three kinds of PTX give all the machine code. That of sm_80 is kept, for GPUs that have none.
set(hopper "-gencode=arch=compute_90a,code=sm_90a")
set(portable "")
foreach(gpu ${QUANTD_GPUS})
  if(gpu EQUAL 80)
    list(APPEND portable "-gencode=arch=compute_80,code=[sm_80,compute_80]")
  elseif(gpu LESS 89)
    list(APPEND portable "-gencode=arch=compute_80,code=sm_${gpu}")
  elseif(gpu EQUAL 90)
    list(PREPEND portable ${hopper})
  else()
    list(APPEND portable "-gencode=arch=compute_89,code=sm_${gpu}")
  endif()
endforeach()
set_source_files_properties(${hopper_sources} PROPERTIES COMPILE_OPTIONS "${hopper}")
set_source_files_properties(${portable_sources} PROPERTIES COMPILE_OPTIONS "${portable}")
