// The wire contract, through a stock generated client.
#include "tests/support/stock_client.h"

namespace quantd::test {
namespace {

using absl::StatusCode;

class ProtocolTest : public Conformance {
 protected:
  // The parts in a random interleaving, cut at random bytes, a random number of chunks to a
  // message.
  template <class Request>
  std::vector<Request> Shred(const Request& header, std::map<std::string, ByteView> parts) {
    std::vector<Request> requests = {header};
    std::map<std::string, uint64_t> offsets;
    const uint64_t longest = 1ULL << (4 + random_() % 14);
    while (!parts.empty()) {
      const auto part = std::next(parts.begin(), static_cast<int>(random_() % parts.size()));
      const ByteView piece = part->second.subspan(0, random_() % longest);
      if (random_() % (longest < 256 ? 64 : 2) == 0) requests.emplace_back();
      AddChunk(requests.back(), part->first, offsets[part->first], piece);
      offsets[part->first] += piece.size();
      part->second.remove_prefix(piece.size());
      if (part->second.empty()) parts.erase(part);
    }
    return requests;
  }

  v1::QuantizeRequest Header() const { return RequestFor(QuantizeOp{{Affine{}, tensor_.info}}); }

  v1::QuantizeRequest WithBytes(v1::QuantizeRequest request, size_t begin, size_t end) const {
    std::vector<uint8_t> bytes = tensor_.data;
    bytes.resize(end);
    AddChunk(request, "values", begin, ByteView(bytes).subspan(begin));
    return request;
  }

  // Also checks that nothing is left behind, and that the next call works.
  testing::AssertionResult Refuses(const std::vector<v1::QuantizeRequest>& requests,
                                   const std::string& text) {
    const absl::Status status = Send(server(), requests).status;
    EXPECT_TRUE(Eventually([&] { return server().AtRest(); }));
    EXPECT_TRUE(SameParts(Must(client().Quantize(tensor_, Affine{})),
                          Must(Reference().Quantize(tensor_, Affine{}))));
    return Fails(status, StatusCode::kInvalidArgument, text);
  }

  template <class Change>
  testing::AssertionResult RefusesHeader(const Change& change, const std::string& text) {
    v1::QuantizeRequest request = Header();
    change(*request.mutable_header()->mutable_info());
    return Refuses({request}, text);
  }

  // 1024 bytes.
  Tensor tensor_ = Gaussian(DType::kF32, {4, 64}, random_);
};
QUANTD_ON_BACKENDS(ProtocolTest, "cpu", "cuda");

TEST_P(ProtocolTest, RandomShapesAndCutsGiveIdenticalBytes) {
  for (const std::string& spec : FloatSpecs()) {
    const DType dtype = kFloatTypes.at(random_() % 3);
    const Shape shape = {static_cast<int64_t>(1 + random_() % 200),
                         static_cast<int64_t>(128 + random_() % 3 * 128)};
    SCOPED_TRACE(spec + " " + ToString(shape));
    const Client& whole = small_server().client();
    const Tensor tensor = Gaussian(dtype, shape, random_);
    const QuantizedTensor quantized = Must(whole.Quantize(tensor, Spec(spec)));
    const auto result = [&](const auto& op, const std::map<std::string, ByteView>& parts) {
      const Reply reply = Send(small_server(), Shred(RequestFor(op), parts));
      Must(reply.status);
      return reply.results.at(0);
    };
    EXPECT_TRUE(result(QuantizeOp{quantized.info}, {{"values", tensor.data}}) == quantized.parts);

    QuantizedView view = quantized;
    view.parts.erase("outlier_cols");
    EXPECT_TRUE(SameBytes(result(DequantizeOp{view.info}, view.parts).at("values"),
                          Must(whole.Dequantize(view)).data));

    const Tensor x = Gaussian(dtype, {90, shape[1]}, random_);
    view.parts["x"] = x.data;
    EXPECT_TRUE(SameBytes(result(MatmulOp{view.info, x.info}, view.parts).at("y"),
                          Must(whole.Matmul(quantized, x)).data));
  }
}

TEST_P(ProtocolTest, SmallOperationsTakeOneMessageEachWayOnOneStream) {
  std::vector<v1::QuantizeRequest> requests;
  std::vector<QuantizedTensor> expected;
  for (const char* spec : {"affine", "nf4:nested=true", "fp8", "int8:threshold=2"}) {
    expected.push_back(Must(Reference().Quantize(tensor_, Spec(spec))));
    requests.push_back(WithBytes(RequestFor(QuantizeOp{expected.back().info}), 0, 1024));
  }
  const Reply reply = Send(server(), requests);
  Must(reply.status);
  ASSERT_EQ(reply.messages.size(), requests.size());
  for (size_t i = 0; i < requests.size(); ++i) {
    EXPECT_TRUE(reply.results.at(i) == expected[i].parts) << i;
    EXPECT_EQ(reply.messages[i].header().device().substr(0, 3), GetParam().substr(0, 3));
    EXPECT_GT(reply.messages[i].summary().kernel_seconds(), 0);
    EXPECT_GT(reply.messages[i].summary().total_seconds(), 0);
  }
}

TEST_P(ProtocolTest, ALargeReplyFitsADefaultClient) {
  const QuantizedTensor tensor =
      RandomQuantized({Affine{2, 128}, {DType::kF32, {2048, 2048}}}, random_);
  v1::DequantizeRequest request = RequestFor(DequantizeOp{tensor.info});
  for (const auto& [part, bytes] : tensor.parts) AddChunk(request, part, 0, bytes);
  const Reply reply = Send(server(), std::vector{request});
  Must(reply.status);
  EXPECT_TRUE(
      SameBytes(reply.results.at(0).at("values"), Must(Reference().Dequantize(tensor)).data));
}

TEST_P(ProtocolTest, AHeaderIsAnsweredBeforeAnyBytesAreSent) {
  grpc::ClientContext context;
  const auto stream = v1::Quantizer::NewStub(ChannelTo(server()))->Quantize(&context);
  v1::Response response;
  ASSERT_TRUE(stream->Write(Header()) && stream->Read(&response));
  ASSERT_EQ(response.header().parts_size(), 3);
  EXPECT_EQ(response.header().parts(0).name(), "codes");
  EXPECT_EQ(response.header().parts(0).bytes(), 128);
  context.TryCancel();
  EXPECT_EQ(stream->Finish().error_code(), grpc::StatusCode::CANCELLED);
  EXPECT_TRUE(Eventually([&] { return server().AtRest(); }));
}

TEST_P(ProtocolTest, TooFewOrTooManyBytes) {
  EXPECT_TRUE(Refuses({Header()}, "too few bytes: part 'values' has 1024, but only 0 came"));
  EXPECT_TRUE(Refuses({WithBytes(Header(), 0, 1023)}, "only 1023 came"));
  EXPECT_TRUE(Refuses({WithBytes(Header(), 0, 8), Header()}, "a new header came: too few bytes"));
  EXPECT_TRUE(Refuses({WithBytes(Header(), 0, 1025)}, "too many bytes: part 'values' has 1024"));
  EXPECT_TRUE(Refuses({WithBytes(Header(), 0, 1024), WithBytes({}, 1024, 1025)}, "too many bytes"));
}

TEST_P(ProtocolTest, ChunksOutOfPlace) {
  EXPECT_TRUE(Refuses({WithBytes({}, 0, 1024)}, "header is not set"));
  EXPECT_TRUE(Refuses({WithBytes(Header(), 4, 8)}, "chunk.offset is 4, but the next byte"));
  EXPECT_TRUE(Refuses({WithBytes(Header(), 0, 8), WithBytes({}, 0, 8)}, "is at 8"));
  v1::QuantizeRequest request = Header();
  AddChunk(request, "values", UINT64_MAX, tensor_.data);
  EXPECT_TRUE(Refuses({request}, "chunk.offset is 18446744073709551615"));
  request.mutable_chunks(0)->set_part("x");
  EXPECT_TRUE(Refuses({request}, "chunk.part is 'x', but this operation takes: values"));
}

TEST_P(ProtocolTest, HeadersThatCannotBeServed) {
  using Info = v1::QuantizedInfo;
  const auto affine = [](Info& info) { return info.mutable_scheme()->mutable_affine(); };
  const auto shape = [](const Shape& dimensions) {
    return [dimensions](Info& info) {
      info.mutable_tensor()->mutable_shape()->Assign(dimensions.begin(), dimensions.end());
    };
  };
  EXPECT_TRUE(RefusesHeader([&](Info& info) { affine(info)->set_bits(0); }, "bits=0"));
  EXPECT_TRUE(RefusesHeader([&](Info& info) { affine(info)->set_group(0); }, "group=0"));
  EXPECT_TRUE(RefusesHeader(
      [&](Info& info) { affine(info)->set_recipe(static_cast<v1::Affine::Recipe>(257)); },
      "recipe has the unknown value 257"));
  EXPECT_TRUE(
      RefusesHeader([&](Info& info) { ASSERT_TRUE(affine(info)->MergeFromString("\x78\x01")); },
                    "a parameter that this server does not know"));
  EXPECT_TRUE(RefusesHeader([](Info& info) { info.clear_scheme(); }, "scheme is not set"));
  EXPECT_TRUE(RefusesHeader([](Info& info) { info.mutable_scheme()->mutable_awq(); },
                            "awq: the first dimension of shape [4, 64]"));
  EXPECT_TRUE(RefusesHeader([](Info& info) { info.mutable_tensor()->clear_dtype(); },
                            "info.tensor.dtype is not set"));
  EXPECT_TRUE(RefusesHeader([](Info& info) { info.mutable_tensor()->set_dtype(v1::DATA_TYPE_I32); },
                            "dtype is i32"));
  EXPECT_TRUE(RefusesHeader(shape({1LL << 32, 1LL << 32}), "overflows"));
  EXPECT_TRUE(RefusesHeader(shape({0, INT64_MAX, 64}), "overflows"));
  EXPECT_TRUE(RefusesHeader(shape({-4, 64}), "negative dimension"));
  EXPECT_TRUE(RefusesHeader(shape({4, 65}), "shape [4, 65] must be a multiple of 64"));
  EXPECT_TRUE(RefusesHeader(shape({64}), "at least 2 dimensions"));
  EXPECT_TRUE(RefusesHeader(shape(Shape(17, 1)), "17 dimensions"));
}

TEST_P(ProtocolTest, ATensorThatMustBeHeldAndCannotIsRefusedAtItsHeader) {
  const QuantizeOp op{{Fp8{}, {DType::kF32, {1 << 19, 1 << 19}}}};
  EXPECT_TRUE(Fails(Send(server(), std::vector{RequestFor(op)}).status,
                    StatusCode::kResourceExhausted, "--device_memory_mib"));
  EXPECT_TRUE(Eventually([&] { return server().AtRest(); }));
}

TEST_P(ProtocolTest, CallsCancelledMidwayLeaveNothingBehind) {
  const Tensor tensor = Gaussian(DType::kF16, {2048, 2048}, random_);
  for (int64_t round = 0; round < 24; ++round) {
    std::stop_source stop;
    const auto progress = [&](const Progress& now) {
      if (now.bytes_sent > round * (1 << 18)) stop.request_stop();
    };
    const auto result =
        small_server().client().Quantize(tensor, Spec(round % 2 == 0 ? "affine" : "fp8"),
                                         {.stop = stop.get_token(), .progress = progress});
    EXPECT_EQ(result.status().code(), StatusCode::kCancelled);
  }
  EXPECT_TRUE(Eventually([&] { return small_server().AtRest(); }));
  EXPECT_TRUE(SameParts(Must(small_server().client().Quantize(tensor, Affine{})),
                        Must(Reference().Quantize(tensor, Affine{}))));
}

TEST_P(ProtocolTest, MoreCallersThanSlotsGetTheirOwnBytes) {
  std::vector<std::jthread> callers;
  for (size_t i = 0; i < 40; ++i) {
    const Scheme scheme = Spec(FloatSpecs()[i % FloatSpecs().size()]);
    const Tensor tensor = Gaussian(DType::kBF16, {400, 512}, random_);
    callers.emplace_back(
        [this, scheme, tensor, expected = Must(Reference().Quantize(tensor, scheme))] {
          for (int round = 0; round < 4; ++round) {
            const auto got = small_server().client().Quantize(tensor, scheme);
            ASSERT_TRUE(got.ok()) << got.status();
            EXPECT_TRUE(SameParts(*got, expected));
          }
        });
  }
}

}  // namespace
}  // namespace quantd::test
