#include <iostream>

#include "client/cli/commands.h"
#include "client/convert/listing.h"
#include "common/status.h"

namespace quantd::cli {

absl::Status Layers(const Server& server, const LayersArgs& args) {
  QUANTD_ASSIGN_OR_RETURN(const convert::Json listed, convert::ListLayers(server, args.in));
  std::cout << listed.dump(-1, ' ', true, convert::Json::error_handler_t::replace) << '\n';
  return absl::OkStatus();
}

}  // namespace quantd::cli
