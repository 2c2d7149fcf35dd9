// What the user should know of an export before it is written.
#pragma once

#include "client/convert/selection.h"

namespace quantd::convert {

struct Advice {
  // For a directory.
  std::vector<Verdict> verdicts;
  std::vector<std::string> warnings;
};

// Fails if nothing would be quantized or, unless `force`, if no engine is known to load the output.
// Where it can, the message or a warning names a scheme that would do better.
absl::StatusOr<Advice> Advise(const Input& input, const Recipe& recipe, const Selection& selection,
                              bool force);

}  // namespace quantd::convert
