#pragma once

#include "client/convert/conventions/convention.h"

namespace quantd::convert {

// What vLLM does with a compressed-tensors export.
Verdict VllmVerdict(const Export& model);

}  // namespace quantd::convert
