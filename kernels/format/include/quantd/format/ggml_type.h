// The quantized types of ggml that quantd has.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace quantd {

// With their numbers in a GGUF file.
// NOLINTBEGIN(readability-identifier-naming): ggml's names
enum class GgmlType : uint8_t {
  kQ4_0 = 2,
  kQ4_1 = 3,
  kQ5_0 = 6,
  kQ5_1 = 7,
  kQ8_0 = 8,
  kQ2_K = 10,
  kQ3_K = 11,
  kQ4_K = 12,
  kQ5_K = 13,
  kQ6_K = 14,
  kIq4_Nl = 20,
  kIq4_Xs = 23,
  kMxfp4 = 39,
};
// NOLINTEND(readability-identifier-naming)

struct GgmlTypeInfo {
  GgmlType type;
  std::string_view name;
  // Of one block.
  int values;
  int bytes;
};

inline constexpr std::array<GgmlTypeInfo, 13> kGgmlTypes = {{
    {GgmlType::kQ4_0, "q4_0", 32, 18},
    {GgmlType::kQ4_1, "q4_1", 32, 20},
    {GgmlType::kQ5_0, "q5_0", 32, 22},
    {GgmlType::kQ5_1, "q5_1", 32, 24},
    {GgmlType::kQ8_0, "q8_0", 32, 34},
    {GgmlType::kQ2_K, "q2_k", 256, 84},
    {GgmlType::kQ3_K, "q3_k", 256, 110},
    {GgmlType::kQ4_K, "q4_k", 256, 144},
    {GgmlType::kQ5_K, "q5_k", 256, 176},
    {GgmlType::kQ6_K, "q6_k", 256, 210},
    {GgmlType::kIq4_Nl, "iq4_nl", 32, 18},
    {GgmlType::kIq4_Xs, "iq4_xs", 256, 136},
    {GgmlType::kMxfp4, "mxfp4", 32, 17},
}};

constexpr GgmlTypeInfo InfoOf(GgmlType type) {
  for (const GgmlTypeInfo& info : kGgmlTypes) {
    if (info.type == type) return info;
  }
  return {type, "", 0, 0};
}

constexpr std::string_view Name(GgmlType type) { return InfoOf(type).name; }

}  // namespace quantd
