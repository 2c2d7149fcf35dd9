// The unpacker for each format::Unpacking.
#pragma once

#include "kernels/cuda/matmul/block_unpackers.cuh"
#include "kernels/cuda/matmul/fragment_unpackers.cuh"
#include "kernels/format/visit.h"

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

// Calls `f(unpacker, decoder)` for weights of type T whose usual PackedLayout has `bits`.
template <class T, class F>
void VisitUsualUnpacker(const format::Matrix& weights, int bits, const F& f) {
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
void VisitUsualUnpacker(const format::Matrix& weights, int bits, const F& f) {
  VisitUsualUnpacker<format::F16>(weights, bits, f);
  VisitUsualUnpacker<format::BF16>(weights, bits, f);
}

// These call `f(unpacker)` for weights of type T: in a layout that is not `across`, and in any.
template <class T, class F>
void VisitUnpackerAlong(const format::Matrix& weights, const PackedLayout& layout, const F& f) {
  if constexpr (std::is_same_v<T, float>) {
    format::VisitWidth<4, 8>(layout.bits,
                             [&]<int kBits>() { f(LevelsUnpacker<T, kBits, false, true>{}); });
  } else if (layout.form == PackedLayout::Form::kValues) {
    f(ValuesUnpacker<T>{});
  } else if (layout.form == PackedLayout::Form::kCut) {
    f(CutUnpacker<T>{});
  } else {
    VisitUsualUnpacker<T>(weights, layout.bits,
                          [&](auto unpacker, const auto& /*decoder*/) { f(unpacker); });
  }
}

template <class T, class F>
void VisitUnpacker(const format::Matrix& weights, const PackedLayout& layout, const F& f) {
  if (!layout.across || layout.form == PackedLayout::Form::kValues) {
    VisitUnpackerAlong<T>(weights, layout, f);
  } else if (layout.has_offsets) {
    format::VisitWidth<4, 8>(layout.bits,
                             [&]<int kBits>() { f(LevelsUnpacker<T, kBits, true, true>{}); });
  } else if constexpr (!std::is_same_v<T, float>) {
    if (layout.form == PackedLayout::Form::kLevels) {
      f(LevelsUnpacker<T, 4, true, false>{});
    } else if (std::holds_alternative<Affine>(weights.scheme)) {
      format::VisitWidth<4, 8>(layout.bits,
                               [&]<int kBits>() { f(AcrossUnpacker<T, kBits, false>{}); });
    } else {
      f(AcrossUnpacker<T, 4, true>{});
    }
  }
}

// An unpacker of the same layout that is faster in a tile of kTokens, but allows fewer sets.
template <class Unpacker, int kTokens>
struct Faster : std::type_identity<Unpacker> {};
template <class Arithmetic, int kTokens>
  requires(kTokens <= 16)
struct Faster<TwoBitUnpacker<Arithmetic>, kTokens>
    : std::type_identity<TwoBitUnpacker<Arithmetic, 1>> {};
template <class T, int kTokens>
  requires(kTokens > 176)
struct Faster<TableUnpacker<T, 4>, kTokens> : std::type_identity<PlanesUnpacker<T>> {};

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
