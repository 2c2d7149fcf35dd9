#include "client/convert/conventions/convention.h"

#include <absl/strings/match.h>
#include <absl/strings/strip.h>

#include "common/status.h"

namespace quantd::convert {

absl::Status Convention::CheckExportable(const Scheme& scheme) const {
  return Invalid("no library loads a model in ", std::string(Name(scheme)),
                 "; use nf4, fp4, int8, affine, int4 or fp8, or convert a single file");
}

std::string Sibling(const std::string& name, const std::string& leaf) {
  if (name != "weight" && !absl::EndsWith(name, ".weight")) return name + "." + leaf;
  return std::string(absl::StripSuffix(name, "weight")) + leaf;
}

}  // namespace quantd::convert
