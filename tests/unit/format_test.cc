// The format layer by itself.
#include "kernels/format/codebook.h"
#include "kernels/format/rounding.h"
#include "tests/support/tensors.h"

namespace quantd::test {
namespace {

using format::BF16;
using format::BitCast;
using format::F16;

// Every finite value keeps its code, and the points between neighbours go to the nearer, or on a
// tie to the even one. `top` is the code of the largest finite value.
template <class Decode, class Encode>
void ExpectRoundsToNearestEven(uint32_t top, uint32_t sign, const Decode& decode,
                               const Encode& encode) {
  for (uint32_t code = 0; code <= top; ++code) {
    ASSERT_EQ(encode(decode(code)), code);
    ASSERT_EQ(encode(-decode(code)), code | sign);
    if (code == top) break;
    const float middle = decode(code) + (decode(code + 1) - decode(code)) / 2;
    ASSERT_EQ(encode(std::nextafter(middle, 0.0F)), code);
    ASSERT_EQ(encode(middle), code + code % 2);
    ASSERT_EQ(encode(std::nextafter(middle, INFINITY)), code + 1);
  }
}

template <class T>
void ExpectHalfType(uint32_t top) {
  const auto decode = [](uint32_t code) { return format::Widen(T{static_cast<uint16_t>(code)}); };
  ExpectRoundsToNearestEven(top, 0x8000, decode, [&](float x) -> uint32_t {
    const uint16_t bits = format::Narrow<T>(x).bits;
    EXPECT_EQ(BitCast<uint32_t>(format::RoundTo<T>(x)), BitCast<uint32_t>(decode(bits)));
    return bits;
  });
  EXPECT_EQ(format::Narrow<T>(3.4e38F).bits, top + 1);
  EXPECT_EQ(format::RoundTo<T>(-3.4e38F), -INFINITY);
  EXPECT_EQ(format::Narrow<T>(-NAN).bits, 0x7fff);
  EXPECT_TRUE(std::isnan(format::RoundTo<T>(NAN)));
}

TEST(Numeric, HalfTypesInFull) {
  ExpectHalfType<F16>(0x7bff);
  ExpectHalfType<BF16>(0x7f7f);
  EXPECT_EQ(format::Widen(F16{1}), 0x1p-24F);
  EXPECT_EQ(format::Widen(F16{0x7bff}), 65504);
  EXPECT_EQ(format::RoundTo<F16>(65519.99F), 65504);
  EXPECT_EQ(format::RoundTo<F16>(65520), INFINITY);
}

TEST(Numeric, E4M3InFull) {
  ExpectRoundsToNearestEven(
      0x7e, 0x80, [](uint32_t code) { return format::DecodeE4M3(code); },
      [](float x) { return format::EncodeE4M3(x); });
  EXPECT_EQ(format::DecodeE4M3(1), 0x1p-9F);
  EXPECT_EQ(format::DecodeE4M3(0x7e), 448);
  EXPECT_EQ(format::EncodeE4M3(1e9), 0x7e);
  EXPECT_TRUE(std::isnan(format::DecodeE4M3(0xff)));
}

TEST(Numeric, AddToOddAvoidsDoubleRounding) {
  // 2049 lies halfway between two halves, and f32 cannot hold the nudge either way.
  EXPECT_EQ(format::RoundTo<F16>(format::AddToOdd(2049, 0x1p-24F)), 2050);
  EXPECT_EQ(format::RoundTo<F16>(format::AddToOdd(2051, -0x1p-24F)), 2050);
  EXPECT_EQ(format::RoundTo<F16>(format::AddToOdd(2049, 0)), 2048);
}

TEST(Codebook, BuiltInTablesNeedOneStep) {
  for (const auto table : {format::DynamicMap(), format::Nf4Table(), format::Fp4Table()}) {
    EXPECT_EQ(format::Codebook::Build(table).steps, 1);
  }
}

// Ranks change only at midpoints, and bins only at their edges, so a fault would show beside one.
TEST(Codebook, RanksCountTheMidpointsBelow) {
  std::vector<float> crowded(256);
  for (size_t i = 0; i < crowded.size(); ++i) crowded[i] = (static_cast<float>(i) - 100) * 3e-10F;
  for (const auto table : {format::DynamicMap(), format::Nf4Table(), format::Fp4Table(),
                           std::span<const float>(crowded)}) {
    const auto book = format::Codebook::Build(table);
    const std::span midpoints(book.midpoints, table.size() - 1);
    std::vector<float> places(midpoints.begin(), midpoints.end());
    for (int32_t key = format::Codebook::kFirstKey; key <= format::Codebook::kLastKey; ++key)
      places.push_back(format::BitCast<float>(key << 17) - format::Codebook::kLift);
    for (const float place : places) {
      for (int ulps = -4; ulps <= 4; ++ulps) {
        const float near = place + static_cast<float>(ulps) * 0x1p-24F *
                                       (std::abs(place) + format::Codebook::kLift);
        for (const float y : {near, -near, std::nextafter(place, static_cast<float>(ulps))})
          ASSERT_EQ(book.Rank(y, book.steps),
                    std::ranges::lower_bound(midpoints, y) - midpoints.begin())
              << y;
      }
    }
  }
}

TEST(Spec, ReadsWhatItWrites) {
  std::vector<Scheme> schemes = format::AllSchemes();
  for (const std::string& spec : FloatSpecs()) schemes.push_back(Spec(spec));
  schemes.emplace_back(Int8Product{DType::kBF16});
  schemes.emplace_back(
      Nf4{128, true, {format::Fp4Table().begin(), format::Fp4Table().end()}, {}, 0.1F});
  for (const Scheme& scheme : schemes)
    EXPECT_TRUE(Spec(ToString(scheme)) == scheme) << ToString(scheme);
}

TEST(Spec, ReadsWhatPeopleType) {
  EXPECT_EQ(ToString(Spec(" Affine: bits = 3, GROUP=32,\r\n")),
            "affine:bits=3,group=32,recipe=mlx");
  EXPECT_EQ(ToString(Spec("NF4")), "nf4:block=64,nested=false");
  EXPECT_EQ(ToString(Spec("int8:threshold=6.0")), "int8:threshold=6");
}

TEST(Spec, NamesWhatIsWrong) {
  const std::map<std::string, std::string> cases = {
      {"", "unknown scheme ''; the schemes are affine, rowwise"},
      {"affine:bits=7", "bits=7 must be one of [2, 3, 4, 5, 6, 8]"},
      {"affine:bits=4.5", "'4.5' is not a 32-bit integer"},
      {"affine:group=6 4", "'6 4' is not"},
      {"affine:bits=4294967300", "is not a 32-bit integer"},
      {"affine:bits=4,bits=8", "bits is given twice"},
      {"affine:4", "expected name=value"},
      {"affine:block=64", "no parameter 'block'; it takes bits, group, recipe"},
      {"rowwise:layout=trailer_f32", "needs bits=8"},
      {"fp8:scale=row", "'row' is not one of tensor, channel, block"},
      {"blockwise8:block=32", "block=32 must be one of"},
      {"blockwise8:codebook=1;2", "codebook has 2 entries; it must have 256"},
      {"nf4:offset=1", "need nested=true"},
      {"int8:threshold=nan", "must be finite"},
      {"int4:group=0", "group=0 must be a positive multiple of 8"}};
  for (const auto& [spec, text] : cases) EXPECT_TRUE(IsInvalid(ParseScheme(spec), text)) << spec;
}

TEST(Describe, RefusesWhatNoKernelCanDo) {
  const TensorInfo matrix{DType::kF16, {8, 128}};
  const TensorInfo codes{DType::kI8, {2, 128}};
  Blockwise8 unsorted{.codebook = {format::DynamicMap().begin(), format::DynamicMap().end()}};
  std::swap(unsorted.codebook[4], unsorted.codebook[5]);
  const std::vector<std::pair<Operation, std::string>> cases = {
      {QuantizeOp{{unsorted, matrix}}, "must be ascending, but entry 5"},
      {QuantizeOp{{Gptq{}, matrix}}, "gptq can be read but not written"},
      {QuantizeOp{{Int4{.g_idx = true}, matrix}}, "can be read but not written"},
      {QuantizeOp{{Int4{48}, matrix}}, "must be a multiple of 48"},
      {QuantizeOp{{Uint4{}, matrix}}, "it must be u8"},
      {MatmulOp{{Uint4{}, {DType::kU8, {8, 128}}}, matrix}, "uint4 is not a format for weights"},
      {MatmulOp{{Affine{}, matrix}, {DType::kF16, {2, 64}}}, "shape [2, 64] must be 128"},
      {MatmulOp{{Affine{}, {DType::kF16, {2, 8, 128}}}, matrix}, "exactly 2 dimensions"},
      {MatmulOp{{Affine{}, matrix}, codes}, "i8 needs int8 weights"},
      {MatmulOp{{Int8{6}, matrix}, codes}, "threshold must be 0"},
      {MatmulOp{{Affine{}, matrix}, matrix, true, DType::kI32}, "bias: dtype is i32"},
      {MatmulOp{{Int8{}, matrix}, matrix, true, {}, DType::kI32}, "i32 needs i8 x"},
      {MatmulOp{
           {Int8{}, {DType::kF16, {1, 1 << 17}}}, {DType::kI8, {1 << 17}}, true, {}, DType::kI32},
       "could overflow"},
      {MatmulOp{{Affine{}, {DType::kF16, {1LL << 40, 0}}}, {DType::kF16, {1LL << 40, 0}}},
       "overflows"}};
  for (const auto& [operation, text] : cases) EXPECT_TRUE(IsInvalid(Describe(operation), text));
}

}  // namespace
}  // namespace quantd::test
