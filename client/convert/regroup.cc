#include "client/convert/regroup.h"

#include <absl/strings/numbers.h>

#include <algorithm>
#include <set>

#include "common/status.h"

namespace quantd::convert {
namespace {

using Share = Regrouping::Share;

// How one side of a rule has an expert's matrix [out, in]. A bias is a matrix of one column.
struct Side {
  const std::string* pattern;
  bool stacked;
  Share share = Share::kAll;
  bool transposed = false;

  int64_t shares() const { return share == Share::kAll ? 1 : 2; }

  Window WindowOf(int64_t expert, int64_t rows, int64_t cols) const {
    const int64_t all_rows = rows * shares();
    Window window = transposed ? Window{0, 1, all_rows} : Window{0, cols, 1};
    const int64_t first = share == Share::kSecond ? rows : (share == Share::kOdd ? 1 : 0);
    window.offset = (stacked ? expert * all_rows * cols : 0) + first * window.row_step;
    if (share == Share::kEven || share == Share::kOdd) window.row_step *= 2;
    return window;
  }
};

std::pair<Side, Side> SidesOf(const Regrouping& rule, Toward toward) {
  const auto more = std::ranges::count(rule.plain, '#') - std::ranges::count(rule.stored, '#');
  const Side plain{&rule.plain, more <= 0, rule.share, rule.transposed};
  const Side stored{&rule.stored, more >= 0};
  return toward == Toward::kStored ? std::pair(plain, stored) : std::pair(stored, plain);
}

// A new tensor, as its experts come in.
struct Target {
  TensorInfo info;
  int64_t experts = 0;
  std::vector<Copy> copies = {};
  std::set<std::string> origins = {};
};

// Adds the copies that take one tensor's experts to their targets.
absl::Status Deal(const std::string& key, const std::shared_ptr<SharedValue>& source,
                  Templated name, const Side& from, const Side& to,
                  std::map<std::string, Target>& targets) {
  const TensorInfo info = source->value().tensor.info().value_or(TensorInfo{DType::kU8, {}});
  Shape matrix(info.shape.begin() + (from.stacked && !info.shape.empty() ? 1 : 0),
               info.shape.end());
  if (from.transposed) std::ranges::reverse(matrix);
  int64_t first = 0;
  if (!IsFloat(info.dtype) || matrix.empty() || matrix.size() > 2 || Elements(info.shape) == 0 ||
      matrix[0] % from.shares() != 0 ||
      (!from.stacked && (!absl::SimpleAtoi(name.numbers.back(), &first) || first >= 1 << 20))) {
    return Invalid("'", key, "' is ", source->value().tensor.dtype, " ",
                   ToString(source->value().tensor.shape),
                   ", which is not how this model type has its experts");
  }
  const int64_t rows = matrix[0] / from.shares();
  const int64_t cols = matrix.size() == 2 ? matrix[1] : 1;
  matrix[0] = rows * to.shares();
  if (to.transposed) std::ranges::reverse(matrix);
  if (from.stacked) name.numbers.emplace_back();
  for (int64_t expert = first; expert < (from.stacked ? info.shape[0] : first + 1); ++expert) {
    name.numbers.back() = std::to_string(expert);
    Target& target =
        targets.try_emplace(name.lead + name.Fill(*to.pattern), Target{{info.dtype, matrix}})
            .first->second;
    if (target.info != TensorInfo{info.dtype, matrix})
      return Invalid("'", key, "' differs in type or shape from the other experts of its layer");
    if (to.stacked) target.experts = std::max(target.experts, expert + 1);
    target.copies.push_back(
        {source, from.WindowOf(expert, rows, cols), to.WindowOf(expert, rows, cols), rows, cols});
    target.origins.insert(key);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Regroup(const Architecture& architecture, std::span<const Regrouping> rules,
                     Toward toward, Values& values) {
  if (rules.empty()) return absl::OkStatus();
  std::map<std::string, Target> targets;
  for (auto value = values.begin(); value != values.end();) {
    const Templated name = architecture.Parse(value->first);
    std::shared_ptr<SharedValue> source;
    for (const Regrouping& rule : rules) {
      const auto [from, to] = SidesOf(rule, toward);
      if (*from.pattern != name.pattern) continue;
      if (source == nullptr) source = std::make_shared<SharedValue>(value->second);
      QUANTD_RETURN_IF_ERROR(Deal(value->first, source, name, from, to, targets));
    }
    value = source != nullptr ? values.erase(value) : std::next(value);
  }
  for (auto& [key, target] : targets) {
    if (target.experts > 0) target.info.shape.insert(target.info.shape.begin(), target.experts);
    int64_t filled = 0;
    for (const Copy& copy : target.copies) filled += copy.rows * copy.cols;
    if (filled != Elements(target.info.shape))
      return Invalid("the model lacks some of the experts that '", key, "' is made of");
    Value value = Gathered(target.info, target.copies);
    value.origins.assign(target.origins.begin(), target.origins.end());
    if (!values.emplace(key, std::move(value)).second)
      return Invalid("the output would have two tensors named '", key, "'");
  }
  return absl::OkStatus();
}

}  // namespace quantd::convert
