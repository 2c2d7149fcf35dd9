#include <absl/strings/match.h>
#include <absl/strings/str_join.h>

#include "client/cli/commands.h"
#include "client/cli/report.h"
#include "common/status.h"

namespace quantd::cli {

absl::Status Info(const Server& server) {
  QUANTD_ASSIGN_OR_RETURN(const ServerInfo info, server.client.GetInfo(server.Call()));
  std::vector<Row> rows = {{"version", info.version}};
  for (const ServerInfo::Device& device : info.devices) {
    rows.push_back({"device " + device.id,
                    absl::StrCat(device.description, "; ", FormatBytes(device.memory_used_bytes),
                                 " of ", FormatBytes(device.memory_limit_bytes), " in use, ",
                                 FormatBytes(device.weights_used_bytes), " by resident weights",
                                 device.in_service ? "" : "; OUT OF SERVICE")});
  }
  rows.push_back({"schemes", absl::StrJoin(info.schemes, " ")});
  rows.push_back({"methods", info.methods.empty() ? "nearest" : absl::StrJoin(info.methods, " ")});
  rows.push_back({"blocks", info.blocks.empty() ? "none" : absl::StrJoin(info.blocks, " ")});
  for (const auto& [name, value] : info.limits) {
    rows.push_back(
        {name, absl::EndsWith(name, "_bytes") ? FormatBytes(value) : absl::StrCat(value)});
  }
  PrintTable("ll", rows);
  return absl::OkStatus();
}

}  // namespace quantd::cli
