add_library(quantd_backend
  backend/cpu_driver.cc backend/device.cc backend/host_memory.cc backend/slot_pool.cc)
target_link_libraries(quantd_backend PUBLIC quantd_common PRIVATE quantd_cpu_kernels)
if(QUANTD_HAS_CUDA)
  target_sources(quantd_backend PRIVATE backend/cuda_driver.cc)
  target_link_libraries(quantd_backend PRIVATE quantd_cuda_kernels ${CMAKE_DL_LIBS})
else()
  target_sources(quantd_backend PRIVATE backend/no_cuda.cc)
endif()

add_library(quantd_runtime runtime/fault.cc runtime/program.cc runtime/weights_layout.cc)
target_link_libraries(quantd_runtime PUBLIC quantd_ops)

add_library(quantd_engine
  engine/engine.cc engine/execution.cc engine/express.cc engine/inbox.cc
  engine/pipeline.cc engine/plan.cc engine/regions.cc engine/room.cc engine/upload.cc
  engine/weights.cc)
target_link_libraries(quantd_engine PUBLIC quantd_backend quantd_runtime absl::cord OpenSSL::Crypto)

add_library(quantd_net net/door.cc net/listen.cc)
target_link_libraries(quantd_net PUBLIC quantd_common)

add_library(quantd_metrics metrics/http.cc metrics/metrics.cc)
target_link_libraries(quantd_metrics PUBLIC quantd_engine quantd_net
                                     PRIVATE ${QUANTD_MICROHTTPD} prometheus-cpp::core)
target_include_directories(quantd_metrics SYSTEM PRIVATE ${QUANTD_MICROHTTPD_HEADERS})

add_library(quantd_rpc
  rpc/admission.cc rpc/call.cc rpc/certificates.cc rpc/entrance.cc rpc/log.cc rpc/outbox.cc
  rpc/server.cc rpc/service.cc rpc/session.cc rpc/share_socket.cc rpc/stream.cc rpc/tokens.cc
  rpc/upkeep.cc)
target_link_libraries(quantd_rpc
  PUBLIC quantd_engine absl::time
  PRIVATE quantd_metrics quantd_proto gRPC::grpc++_reflection nlohmann_json::nlohmann_json
          spdlog::spdlog)
# Later releases log through Abseil, and have no hook of their own.
if(gRPC_VERSION VERSION_LESS 1.65)
  target_compile_definitions(quantd_rpc PRIVATE QUANTD_GRPC_LOG_HOOK)
else()
  target_link_libraries(quantd_rpc PRIVATE absl::log_globals absl::log_initialize absl::log_sink_registry)
endif()

add_executable(quantd flag_files.cc main.cc)
quantd_headers(quantd *.h)
target_link_libraries(quantd PRIVATE quantd_rpc absl::flags absl::flags_parse gRPC::grpc)

foreach(layer backend runtime engine net metrics rpc)
  quantd_headers(quantd_${layer} ${layer}/*.h)
  quantd_unity(quantd_${layer} 16)
endforeach()
