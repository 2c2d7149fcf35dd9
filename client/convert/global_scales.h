#pragma once

#include "client/convert/selection.h"

namespace quantd::convert {

// An engine has one NVFP4 scale for the layers that it fuses. This gives their jobs the greatest
// magnitude of them all as their `amax`, unless they have one. It reads `at_once` at a time.
absl::Status ShareGlobalScales(const Server& server, std::vector<Job>& jobs, int at_once);

}  // namespace quantd::convert
