#include "client/convert/value.h"

#include <cstring>
#include <set>

#include "common/status.h"

namespace quantd::convert {
namespace {

TensorInfo InfoOf(const Value& value) { return value.tensor.info().value_or(TensorInfo()); }

// A file's tensors can lie at any address. Returns the first value that overflowed, or 0.
template <class From, class To>
float CopyAs(const Copy& copy, const uint8_t* source, uint8_t* target) {
  const auto at = [](const Window& window, int64_t row, int64_t col) {
    return window.offset + row * window.row_step + col * window.col_step;
  };
  // A band of rows at a time, so that both sides of a transposition stay in the cache.
  const int64_t band = copy.source.col_step == 1 && copy.target.col_step == 1 ? 1 : 32;
  for (int64_t top = 0; top < copy.rows; top += band) {
    for (int64_t col = 0; col < copy.cols; ++col) {
      for (int64_t row = top; row < std::min(top + band, copy.rows); ++row) {
        const auto value =
            format::LoadAligned<From>(source + at(copy.source, row, col) * sizeof(From));
        uint8_t* place = target + at(copy.target, row, col) * sizeof(To);
        if constexpr (std::is_same_v<From, To>) {
          format::StoreAligned(place, value);
        } else {
          const float wide = format::Widen(value);
          const To narrow = format::Narrow<To>(wide);
          if (format::IsFinite(wide) && !format::IsFinite(format::Widen(narrow))) return wide;
          format::StoreAligned(place, narrow);
        }
      }
    }
  }
  return 0;
}

absl::StatusOr<Loaded> Gather(const TensorInfo& info, const std::vector<Copy>& copies,
                              const Calls& calls) {
  std::vector<uint8_t> bytes(Bytes(info));
  for (const Copy& copy : copies) {
    QUANTD_ASSIGN_OR_RETURN(const Loaded source, copy.from->Read(calls));
    float overflow = 0;
    format::VisitFloat(InfoOf(copy.from->value()).dtype, [&]<class From>(From /*tag*/) {
      format::VisitFloat(info.dtype, [&]<class To>(To /*tag*/) {
        overflow = CopyAs<From, To>(copy, source.bytes.data(), bytes.data());
      });
    });
    if (overflow != 0) {
      return Invalid("it has the value ", overflow, ", which is too large for ",
                     std::string(Name(info.dtype)), ", the type that it has to take");
    }
  }
  return Loaded::Of(std::move(bytes));
}

}  // namespace

Loaded Loaded::Of(std::vector<uint8_t> bytes) {
  const auto owner = std::make_shared<const std::vector<uint8_t>>(std::move(bytes));
  return {*owner, owner};
}

absl::StatusOr<Loaded> Value::Load(const Calls& calls) const {
  return make ? make(calls) : Loaded{tensor.bytes};
}

absl::Status Value::WriteTo(const Calls& calls, SafetensorsWriter& writer,
                            const std::string& key) const {
  if (stream) {
    FileSink sink(writer, {{"values", key}});
    return stream(calls, sink);
  }
  QUANTD_ASSIGN_OR_RETURN(const Loaded loaded, Load(calls));
  return writer.Write(key, 0, loaded.bytes);
}

void SharedValue::AddReader() {
  const Lock lock(mutex_);
  ++readers_;
}

absl::StatusOr<Loaded> SharedValue::Read(const Calls& calls) {
  const Lock lock(mutex_);
  QUANTD_ASSIGN_OR_RETURN(Loaded loaded, loaded_ ? *loaded_ : value_.Load(calls));
  loaded_ = --readers_ > 0 ? std::optional(loaded) : std::nullopt;
  return loaded;
}

Value Streamed(const TensorInfo& info,
               const std::function<absl::Status(const Calls&, Sink&)>& stream) {
  const auto make = [stream, info](const Calls& calls) -> absl::StatusOr<Loaded> {
    std::vector<uint8_t> bytes(Bytes(info));
    MemorySink sink({{"values", AsMutableBytes(bytes)}});
    QUANTD_RETURN_IF_ERROR(stream(calls, sink));
    return Loaded::Of(std::move(bytes));
  };
  return {.tensor = StoredTensor::Of(info), .make = make, .stream = stream};
}

Value Gathered(const TensorInfo& info, const std::vector<Copy>& copies) {
  Value value{StoredTensor::Of(info), copies.at(0).from->value().shard};
  std::set<const SharedValue*> seen;
  for (const Copy& copy : copies) {
    copy.from->AddReader();
    const std::vector<std::string>& sources = copy.from->value().sources;
    if (seen.insert(copy.from.get()).second)
      value.sources.insert(value.sources.end(), sources.begin(), sources.end());
  }
  value.make = [info, copies](const Calls& calls) { return Gather(info, copies, calls); };
  return value;
}

Value Rearranged(const Value& value, bool transpose, DType dtype) {
  TensorInfo info = InfoOf(value);
  if (!transpose && dtype == info.dtype) return value;
  const int64_t rows = transpose ? info.shape.end()[-2] : Rows(info.shape);
  const int64_t cols = Cols(info.shape);
  if (transpose) std::swap(info.shape.back(), info.shape.end()[-2]);
  const auto shared = std::make_shared<SharedValue>(value);
  std::vector<Copy> copies;
  for (int64_t at = 0; copies.empty() || at < Elements(info.shape); at += rows * cols) {
    const Window plain{at, cols};
    copies.push_back({shared, plain, transpose ? Window{at, 1, rows} : plain, rows, cols});
  }
  return Gathered({dtype, info.shape}, copies);
}

Value DividedByColumn(const Value& matrix, std::vector<float> divisors) {
  Value divided{StoredTensor::Of(InfoOf(matrix)), matrix.shard, matrix.sources};
  divided.make = [matrix,
                  divisors = std::move(divisors)](const Calls& calls) -> absl::StatusOr<Loaded> {
    QUANTD_ASSIGN_OR_RETURN(const Loaded loaded, matrix.Load(calls));
    const TensorInfo info = InfoOf(matrix);
    std::vector<uint8_t> bytes(loaded.bytes.begin(), loaded.bytes.end());
    for (int64_t i = 0, count = Elements(info.shape); i < count; ++i) {
      format::StoreAs(info.dtype, bytes.data(), i,
                      format::LoadAs(info.dtype, bytes.data(), i) / divisors[i % divisors.size()]);
    }
    return Loaded::Of(std::move(bytes));
  };
  return divided;
}

std::vector<float> FloatsOf(const TensorView& tensor) {
  const std::vector<uint8_t> aligned(tensor.data.begin(), tensor.data.end());
  std::vector<float> values(aligned.size() / SizeOf(tensor.info.dtype));
  for (int64_t i = 0; i < std::ssize(values); ++i)
    values[i] = format::LoadAs(tensor.info.dtype, aligned.data(), i);
  return values;
}

}  // namespace quantd::convert
