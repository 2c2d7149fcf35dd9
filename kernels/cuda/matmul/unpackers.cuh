// The unpacker for each format::Unpacking.
#pragma once

#include "kernels/cuda/matmul/arithmetic_unpackers.cuh"
#include "kernels/cuda/matmul/block_unpackers.cuh"
#include "kernels/cuda/matmul/lookup_unpackers.cuh"

namespace quantd::cuda {

template <class Arithmetic>
using ForWidth = std::conditional_t<Arithmetic::kBits == 2, TwoBitUnpacker<Arithmetic>, Arithmetic>;

template <class T, class F>
void VisitGgmlUnpacker(const format::GgmlDecoder& decoder, const F& f) {
  format::VisitGgml(decoder.type, [&]<GgmlType kType>(format::GgmlCodec<kType> /*tag*/) {
    using Levels = format::GgmlLayout::Levels;
    constexpr Levels kLevels = format::LayoutOf(kType).levels;
    constexpr GgmlForm kForm = FormOf(kType);
    if constexpr (kLevels == Levels::kFp4) {
      f(Fp4Unpacker<T, false>{}, decoder);
    } else if constexpr (kLevels == Levels::kIq4) {
      f(TableUnpacker<T, 4>{}, decoder);
    } else {
      f(GgmlUnpacker<T, kForm.bits, kForm.span, kForm.nested, kForm.offsets>{}, decoder);
    }
  });
}

// Calls `f(unpacker, decoder)` for weights of type T whose PackedLayout has `bits`.
template <class T, class F>
void VisitUnpacker(const format::Matrix& weights, int bits, const F& f) {
  format::VisitDecoder(weights, [&]<class Decoder, class U>(const Decoder& decoder, U /*tag*/) {
    using format::Unpacking;
    if constexpr (!std::is_same_v<U, T>) {
      return;
    } else if constexpr (Decoder::kUnpacking == Unpacking::kScaleAndBias) {
      format::VisitWidth<2, 4, 8>(
          bits, [&]<int kBits>() { f(ForWidth<AffineUnpacker<T, kBits>>{}, decoder); });
    } else if constexpr (Decoder::kUnpacking == Unpacking::kScaleAndShift) {
      format::VisitWidth<2, 4, 8>(
          bits, [&]<int kBits>() { f(ForWidth<RowwiseUnpacker<T, kBits>>{}, decoder); });
    } else if constexpr (Decoder::kUnpacking == Unpacking::kScaledTable) {
      format::VisitWidth<4, 8>(bits, [&]<int kBits>() { f(TableUnpacker<T, kBits>{}, decoder); });
    } else if constexpr (Decoder::kUnpacking == Unpacking::kScaleAndZero) {
      f(Int4Unpacker<T>{}, decoder);
    } else if constexpr (Decoder::kUnpacking == Unpacking::kScaledE4M3) {
      f(Fp8Unpacker<T>{}, decoder);
    } else if constexpr (Decoder::kUnpacking == Unpacking::kScaledE2M1) {
      decoder.scales.nv ? f(Fp4Unpacker<T, true>{}, decoder) : f(Fp4Unpacker<T, false>{}, decoder);
    } else if constexpr (Decoder::kUnpacking == Unpacking::kGgml) {
      VisitGgmlUnpacker<T>(decoder, f);
    } else {
      static_assert(Decoder::kUnpacking == Unpacking::kNone, "an Unpacking lacks its unpacker");
    }
  });
}

template <class F>
void VisitUnpacker(const format::Matrix& weights, int bits, const F& f) {
  VisitUnpacker<format::F16>(weights, bits, f);
  VisitUnpacker<format::BF16>(weights, bits, f);
}

// An unpacker of the same layout that is faster in a tile of kTokens, but allows fewer sets.
template <class Unpacker, int kTokens>
struct Faster : std::type_identity<Unpacker> {};
template <class Arithmetic, int kTokens>
  requires(kTokens <= 16)
struct Faster<TwoBitUnpacker<Arithmetic>, kTokens>
    : std::type_identity<TwoBitUnpacker<Arithmetic, 1>> {};
template <class T>
struct Faster<TableUnpacker<T, 4>, 256> : std::type_identity<PlanesUnpacker<T>> {};

// Calls `f` with that one if the layout allows it, and otherwise with Unpacker.
template <class Unpacker, int kTokens, class F>
void VisitFastest(const PackedLayout& layout, const F& f) {
  using Candidate = Faster<Unpacker, kTokens>::type;
  if (layout.words <= Candidate::kSets) {
    f(Candidate{});
  } else {
    f(Unpacker{});
  }
}

}  // namespace quantd::cuda
