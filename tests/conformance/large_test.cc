// Sizes past 32 bits. These move many gigabytes, so they run only if QUANTD_LARGE_TESTS is set.
#include <cstdlib>

#include "tests/support/servers.h"

namespace quantd::test {
namespace {

constexpr int64_t kCols = 4096;

// A matrix whose rows repeat those of `body`, except for the last ones, which are those of `tail`.
// The two hold the same parts for the same number of rows.
struct Pattern {
  std::map<std::string, ByteView> body;
  std::map<std::string, ByteView> tail;

  // Calls `f(expected, at)` for consecutive pieces of a range of one part.
  template <class F>
  void Walk(const Part& part, int64_t offset, int64_t bytes, const F& f) const {
    const int64_t period = std::ssize(body.at(part.name));
    for (int64_t done = 0; done < bytes;) {
      const auto& parts = offset + done >= part.bytes() - period ? tail : body;
      const ByteView piece = parts.at(part.name).subspan((offset + done) % period, bytes - done);
      f(piece, done);
      done += std::ssize(piece);
    }
  }
};

class PatternSource : public Source {
 public:
  explicit PatternSource(Pattern pattern) : pattern_(std::move(pattern)) {}

  absl::Status Read(const Part& part, int64_t offset, MutableByteView out) override {
    pattern_.Walk(part, offset, std::ssize(out), [&](ByteView piece, int64_t at) {
      std::copy(piece.begin(), piece.end(), out.begin() + at);
    });
    return absl::OkStatus();
  }

 private:
  Pattern pattern_;
};

class PatternChecker : public Sink {
 public:
  explicit PatternChecker(Pattern pattern) : pattern_(std::move(pattern)) {}

  absl::Status Write(const Part& part, int64_t offset, ByteView bytes) override {
    bool same = true;
    pattern_.Walk(part, offset, std::ssize(bytes), [&](ByteView piece, int64_t at) {
      same &= std::equal(piece.begin(), piece.end(), bytes.begin() + at);
    });
    return same ? absl::OkStatus()
                : absl::DataLossError(part.name + " differs after byte " + std::to_string(offset));
  }

 private:
  Pattern pattern_;
};

class LargeTest : public Conformance {
 protected:
  static constexpr int64_t kPeriod = 256;

  void SetUp() override {
    if (std::getenv("QUANTD_LARGE_TESTS") == nullptr)
      GTEST_SKIP() << "large test skipped: set QUANTD_LARGE_TESTS=1";
    Conformance::SetUp();
    // With one largest value in both, a scale for the whole tensor is also that of each.
    for (Tensor* tensor : {&body_, &tail_}) format::StoreAs(DType::kF16, tensor->data.data(), 0, 9);
  }

  Pattern Quantized(const Scheme& scheme) {
    body_parts_ = Must(Reference().Quantize(body_, scheme));
    tail_parts_ = Must(Reference().Quantize(tail_, scheme));
    return {QuantizedView(body_parts_).parts, QuantizedView(tail_parts_).parts};
  }

  void ExpectRuns(const Operation& operation, Pattern in, Pattern out) {
    PatternSource source(std::move(in));
    PatternChecker checker(std::move(out));
    Must(client().Run(operation, source, checker));
  }

  Tensor body_ = Gaussian(DType::kF16, {kPeriod, kCols}, random_);
  Tensor tail_ = Gaussian(DType::kF16, {kPeriod, kCols}, random_);
  QuantizedTensor body_parts_;
  QuantizedTensor tail_parts_;
};
QUANTD_ON_BACKENDS(LargeTest, "cpu", "cuda");

TEST_P(LargeTest, MoreThanTwoToThe31Elements) {
  // The first streams in pieces; the second is held whole, so its kernels index all of it.
  for (const char* spec : {"nf4", "fp8:scale=tensor"}) {
    SCOPED_TRACE(spec);
    const QuantizedInfo info{Spec(spec), {DType::kF16, {129, 4096, kCols}}};
    const Pattern parts = Quantized(info.scheme);
    ExpectRuns(QuantizeOp{info}, {{{"values", body_.data}}, {{"values", tail_.data}}}, parts);
    const Tensor body = Must(Reference().Dequantize(body_parts_));
    const Tensor tail = Must(Reference().Dequantize(tail_parts_));
    ExpectRuns(DequantizeOp{info}, parts, {{{"values", body.data}}, {{"values", tail.data}}});
  }
}

TEST_P(LargeTest, MoreThanTwoToThe31BytesOfWeights) {
  constexpr int64_t kRows = (1 << 19) + 2 * kPeriod;
  // The packed kernel, the integer one, and the one that reads weights as they are stored.
  for (const char* spec : {"affine:bits=8", "int8", "rowwise:bits=8,layout=trailer_f32"}) {
    SCOPED_TRACE(spec);
    // With a single 1 in x, each output is one weight, whatever the order of summation.
    Tensor x = Filled(DType::kF16, {1, kCols}, 0);
    format::StoreAs(DType::kF16, x.data.data(), kCols - 1, 1);
    Pattern inputs = Quantized(Spec(spec));
    inputs.body["x"] = inputs.tail["x"] = x.data;
    const Tensor body = Must(Reference().Matmul(body_parts_, x));
    const Tensor tail = Must(Reference().Matmul(tail_parts_, x));
    ExpectRuns(MatmulOp{{Spec(spec), {DType::kF16, {kRows, kCols}}}, x.info}, inputs,
               {{{"y", body.data}}, {{"y", tail.data}}});
  }
}

}  // namespace
}  // namespace quantd::test
