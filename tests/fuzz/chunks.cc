// The chunk codec against the generated parser.
#include <google/protobuf/stubs/logging.h>

#include "proto/chunk_codec.h"
#include "quantd/v1/quantizer.pb.h"
#include "tests/fuzz/expect.h"

namespace {

// Groups are a wire type that proto3 cannot write, and the codec refuses them.
bool HasGroup(const google::protobuf::Message& message) {
  const auto& unknown = message.GetReflection()->GetUnknownFields(message);
  for (int i = 0; i < unknown.field_count(); ++i) {
    if (unknown.field(i).type() == google::protobuf::UnknownField::TYPE_GROUP) return true;
  }
  return false;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using quantd::fuzz::Expect;
  if (size == 0) return 0;
  // The first byte is the size of the slices in which the rest arrives.
  const size_t step = data[0] * 4 + 1;
  const std::string bytes(data + 1, data + size);
  std::vector<grpc::Slice> slices;
  for (size_t at = 0; at < bytes.size(); at += step) slices.emplace_back(bytes.substr(at, step));
  grpc::ByteBuffer message(slices.data(), slices.size());
  const auto frame = quantd::wire::Decode(message);

  const google::protobuf::LogSilencer quiet;
  quantd::v1::MatmulRequest expected;
  if (!expected.ParseFromString(bytes) || HasGroup(expected) ||
      std::any_of(expected.chunks().begin(), expected.chunks().end(), HasGroup)) {
    return 0;
  }
  Expect(frame.ok(), "the codec takes what the generated parser takes");
  Expect(std::ssize(frame->chunks) == expected.chunks_size(), "the chunks are as many");
  for (int i = 0; i < expected.chunks_size(); ++i) {
    const auto& chunk = frame->chunks[i];
    Expect(chunk.part == expected.chunks(i).part() && chunk.offset == expected.chunks(i).offset() &&
               chunk.data == expected.chunks(i).data(),
           "each chunk is the same");
  }
  quantd::v1::MatmulRequest rest;
  expected.clear_chunks();
  Expect(rest.ParseFromString(frame->envelope) &&
             rest.SerializeAsString() == expected.SerializeAsString(),
         "the other fields are the same");
  return 0;
}
