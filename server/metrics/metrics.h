#pragma once

#include <absl/status/status.h>

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "server/engine/engine.h"

namespace quantd::server {

// The server's Prometheus metrics. Every label's values come from a fixed set. Thread-safe.
class Metrics {
  class Families;
  struct Series;

 public:
  explicit Metrics(const Engine& engine);
  ~Metrics();
  Metrics(const Metrics&) = delete;
  Metrics& operator=(const Metrics&) = delete;

  // What the engine does not know.
  struct Surroundings {
    int64_t connections = 0;
    int64_t connection_limit = 0;
    int64_t connections_turned_away = 0;
    int64_t calls_displaced = 0;
    int64_t log_lines_dropped = 0;
    // For each kind of file that is in use: whether it was sound when it was last read.
    std::map<std::string, bool> reloads = {};
    std::optional<absl::Time> certificate_expiry = {};
  };

  // In Prometheus' text format.
  std::string Text(const Surroundings& surroundings) const;

  // Starts an RPC's series at 0. A rate cannot see the step from no series to one, so alerts need
  // these from the start.
  void Expect(const std::string& rpc);
  void CallStarted(const std::string& rpc);
  void CallEnded(const std::string& rpc, absl::StatusCode code);

  // Counts one thread's operations. It remembers the last one's series, since to look those up
  // takes longer than a small matmul does.
  class Recorder {
   public:
    explicit Recorder(Metrics& metrics) : families_(*metrics.families_) {}
    void Record(const std::string& rpc, const Report& report);

   private:
    Families& families_;
    std::shared_ptr<Series> last_;
  };

 private:
  std::unique_ptr<Families> families_;
};

}  // namespace quantd::server
