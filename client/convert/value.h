// A model's tensors, whether they lie in the input or have to be made from it.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "client/convert/containers/safetensors.h"
#include "common/mutex.h"

namespace quantd::convert {

struct Loaded {
  ByteView bytes;
  // Null for bytes of the input.
  std::shared_ptr<const void> owner = nullptr;

  static Loaded Of(std::vector<uint8_t> bytes);
};

// Gives the options for a call that makes so many bytes.
using Calls = std::function<CallOptions(int64_t bytes)>;

struct Value {
  // It has its bytes unless they have to be made.
  StoredTensor tensor;
  // Of the input: where it lies, and the keys that it is made from.
  size_t shard = 0;
  std::vector<std::string> sources = {};
  // The plain model's tensors that it was regrouped from, if any.
  std::vector<std::string> origins = {};
  std::function<absl::StatusOr<Loaded>(const Calls&)> make = nullptr;
  // If set, it makes the bytes without holding them all.
  std::function<absl::Status(const Calls&, Sink&)> stream = nullptr;

  absl::StatusOr<Loaded> Load(const Calls& calls) const;
  absl::Status WriteTo(const Calls& calls, SafetensorsWriter& writer, const std::string& key) const;
};

using Values = std::map<std::string, Value>;

// A value that several others are made from. It is made once, and kept until all have had it.
class SharedValue {
 public:
  explicit SharedValue(Value value) : value_(std::move(value)) {}

  const Value& value() const { return value_; }
  void AddReader();
  absl::StatusOr<Loaded> Read(const Calls& calls);

 private:
  const Value value_;
  Mutex mutex_;
  int64_t readers_ ABSL_GUARDED_BY(mutex_) = 0;
  std::optional<Loaded> loaded_ ABSL_GUARDED_BY(mutex_);
};

// A matrix within a tensor, counted in elements.
struct Window {
  int64_t offset = 0;
  int64_t row_step = 0;
  int64_t col_step = 1;
};

struct Copy {
  std::shared_ptr<SharedValue> from;
  Window source;
  Window target;
  int64_t rows = 0;
  int64_t cols = 0;
};

// A value that `stream` gives as the part "values".
Value Streamed(const TensorInfo& info,
               const std::function<absl::Status(const Calls&, Sink&)>& stream);

// These are for floats only. To make one fails if a finite value does not fit the new type.

// The copies must fill it.
Value Gathered(const TensorInfo& info, const std::vector<Copy>& copies);
// To transpose is to swap the last two dimensions.
Value Rearranged(const Value& value, bool transpose, DType dtype);
// Each column of a matrix, divided by its entry of `divisors`.
Value DividedByColumn(const Value& matrix, std::vector<float> divisors);

std::vector<float> FloatsOf(const TensorView& tensor);

}  // namespace quantd::convert
