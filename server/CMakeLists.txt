add_library(quantd_backend backend/cpu_driver.cc backend/device.cc backend/slot_pool.cc)
target_link_libraries(quantd_backend PUBLIC quantd_common absl::synchronization
                                     PRIVATE quantd_cpu_kernels)
if(QUANTD_HAS_CUDA)
  target_sources(quantd_backend PRIVATE backend/cuda_driver.cc)
  target_link_libraries(quantd_backend PRIVATE quantd_cuda_kernels)
else()
  target_sources(quantd_backend PRIVATE backend/no_cuda.cc)
endif()

add_library(quantd_engine
  engine/engine.cc engine/fault.cc engine/inbox.cc engine/pipeline.cc engine/plan.cc)
target_link_libraries(quantd_engine PUBLIC quantd_backend absl::cord)

add_library(quantd_metrics metrics/metrics.cc)
target_link_libraries(quantd_metrics PUBLIC quantd_engine PRIVATE prometheus-cpp::pull)

add_library(quantd_rpc rpc/outbox.cc rpc/server.cc rpc/session.cc rpc/stream.cc)
target_link_libraries(quantd_rpc
  PUBLIC quantd_engine absl::time
  PRIVATE quantd_metrics quantd_proto gRPC::grpc++_reflection spdlog::spdlog)

add_executable(quantd main.cc)
target_link_libraries(quantd PRIVATE quantd_rpc absl::flags absl::flags_parse spdlog::spdlog)
