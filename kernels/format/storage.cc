#include "kernels/format/storage.h"

#include "kernels/format/visit.h"

namespace quantd::format {

void Check(const Scheme& scheme) {
  const auto check_enum = [&]<class T>(std::string_view name, const T& value) {
    if constexpr (std::is_enum_v<T>) {
      Require(static_cast<size_t>(value) < Names(value).size(), Name(scheme), ": ", name,
              " has the unknown value ", static_cast<int>(value));
    }
  };
  VisitFormat(scheme, [&](auto format) {
    format.Fields(check_enum);
    if constexpr (requires { format.Validate(); }) format.Validate();
  });
}

Layout Describe(const QuantizedInfo& info) {
  Check(info.scheme);
  Bytes(info.tensor);
  return VisitFormat(info.scheme, [&](const auto& format) { return format.LayoutOf(info.tensor); });
}

Traits TraitsOf(const Scheme& scheme) {
  return VisitFormat(scheme, []<class F>(const F& /*format*/) {
    Traits traits{.decodable = Decodable<F>};
    if constexpr (requires { F::kPromotes; }) traits.promotes = F::kPromotes;
    if constexpr (requires { F::kCheckedPart; }) traits.checked_part = F::kCheckedPart;
    return traits;
  });
}

void CheckWritable(const QuantizedInfo& info) {
  VisitFormat(info.scheme, [&]<class F>(const F& format) {
    Require(Writable<F> || GgmlTypeOf(info.scheme), F::kName, " can be read but not written");
    if constexpr (requires { format.ValidateWritable(info.tensor); }) {
      format.ValidateWritable(info.tensor);
    }
  });
}

void CheckContent(const QuantizedInfo& info, int64_t offset, std::span<const uint8_t> bytes) {
  VisitFormat(info.scheme, [&]<class F>(const F& format) {
    if constexpr (requires { F::kCheckedPart; }) format.ValidateContent(info.tensor, offset, bytes);
  });
}

std::vector<uint8_t> Tables(const Scheme& scheme) {
  return VisitFormat(scheme, [](const auto& format) -> std::vector<uint8_t> {
    if constexpr (requires { format.Tables(); }) {
      const auto tables = format.Tables();
      const auto* bytes = reinterpret_cast<const uint8_t*>(&tables);
      return {bytes, bytes + sizeof(tables)};
    } else {
      return {};
    }
  });
}

}  // namespace quantd::format
