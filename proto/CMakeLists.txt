set(generated ${CMAKE_CURRENT_BINARY_DIR}/quantd/v1)
set(protos quantd/v1/scheme.proto quantd/v1/quantizer.proto)
set(message_sources ${generated}/scheme.pb.cc ${generated}/quantizer.pb.cc)
add_custom_command(
  OUTPUT ${message_sources} ${generated}/scheme.pb.h ${generated}/quantizer.pb.h
         ${generated}/quantizer.grpc.pb.cc ${generated}/quantizer.grpc.pb.h
  COMMAND protobuf::protoc -I. --cpp_out=${CMAKE_CURRENT_BINARY_DIR} ${protos}
  COMMAND protobuf::protoc -I. --grpc_out=${CMAKE_CURRENT_BINARY_DIR}
          --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin> quantd/v1/quantizer.proto
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
  DEPENDS ${protos})

add_library(quantd_proto
  chunk_codec.cc convert.cc ${message_sources} ${generated}/quantizer.grpc.pb.cc)
quantd_headers(quantd_proto *.h)
target_include_directories(quantd_proto SYSTEM PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_BINARY_DIR}>)
target_link_libraries(quantd_proto PUBLIC
  quantd_common absl::cord gRPC::grpc++ protobuf::libprotobuf)
