// The chunk codec, against the generated classes.
#include "proto/chunk_codec.h"

#include "tests/support/requests.h"
#include "tests/support/stock_client.h"

namespace quantd::test {
namespace {

// In slices of random sizes, as a transport delivers it.
absl::StatusOr<wire::Frame> DecodeSliced(const std::string& bytes, Random& random) {
  std::vector<grpc::Slice> slices;
  for (size_t at = 0; at < bytes.size(); at += slices.back().size()) {
    slices.emplace_back(bytes.substr(at, 1 + random() % (random() % 2 == 0 ? 9 : 2000)));
  }
  grpc::ByteBuffer message(slices.data(), slices.size());
  return wire::Decode(message);
}

v1::QuantizeRequest Sample(Random& random) {
  v1::QuantizeRequest request = RequestFor(QuantizeOp{{Affine{}, {DType::kF16, {4, 64}}}});
  for (const int64_t count : {0, 1, 700}) {
    AddChunk(request, count == 0 ? "" : "values", count << 40,
             Gaussian(DType::kF32, {count}, random).data);
  }
  return request;
}

void ExpectSame(const wire::Frame& frame, const v1::QuantizeRequest& expected) {
  v1::QuantizeRequest rest;
  ASSERT_TRUE(rest.ParseFromString(frame.envelope));
  EXPECT_EQ(rest.header().SerializeAsString(), expected.header().SerializeAsString());
  ASSERT_EQ(frame.chunks.size(), expected.chunks_size());
  for (int i = 0; i < expected.chunks_size(); ++i) {
    EXPECT_EQ(frame.chunks[i].part, expected.chunks(i).part());
    EXPECT_EQ(frame.chunks[i].offset, expected.chunks(i).offset());
    EXPECT_TRUE(frame.chunks[i].data == expected.chunks(i).data());
  }
}

TEST(ChunkCodec, AgreesWithTheGeneratedParserOnEveryPrefix) {
  Random random(1);
  const std::string bytes = Sample(random).SerializeAsString();
  for (size_t length = 0; length <= bytes.size(); ++length) {
    v1::QuantizeRequest expected;
    const auto frame = DecodeSliced(bytes.substr(0, length), random);
    ASSERT_EQ(frame.ok(), expected.ParseFromString(bytes.substr(0, length))) << length;
    if (frame.ok()) ExpectSame(*frame, expected);
  }
}

TEST(ChunkCodec, SkipsFieldsFromLaterReleases) {
  Random random(2);
  v1::QuantizeRequest request = Sample(random);
  // Field 5, in each wire type.
  const std::string unknown =
      "\x28\x81\x01"
      "\x29"
      "abcdefgh"
      "\x2a\x02"
      "ab"
      "\x2d"
      "abcd";
  ASSERT_TRUE(request.MergeFromString(unknown) &&
              request.mutable_chunks(1)->MergeFromString(unknown));
  ExpectSame(Must(DecodeSliced(request.SerializeAsString(), random)), request);
}

TEST(ChunkCodec, CopiesNoPayloadEitherWay) {
  const auto payload = std::make_shared<std::vector<uint8_t>>(100000, 7);
  {
    wire::FrameWriter writer;
    writer.AddChunk("values", 1ULL << 33, wire::Borrow(*payload, payload));
    grpc::ByteBuffer message = writer.Finish();
    const wire::Frame frame = Must(wire::Decode(message));
    message.Clear();
    ASSERT_EQ(frame.chunks.size(), 1);
    EXPECT_EQ(frame.chunks[0].offset, 1ULL << 33);
    EXPECT_EQ(static_cast<const void*>(frame.chunks[0].data.chunk_begin()->data()),
              payload->data());
    EXPECT_EQ(payload.use_count(), 2);
  }
  EXPECT_EQ(payload.use_count(), 1);
}

}  // namespace
}  // namespace quantd::test
