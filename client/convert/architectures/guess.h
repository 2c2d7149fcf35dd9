// Roles by names and sizes alone, for what the table lacks.
#pragma once

#include "client/convert/architectures/architecture.h"

namespace quantd::convert {

TensorRole GuessRole(const Architecture& architecture, const std::string& key, const Shape& shape);

}  // namespace quantd::convert
