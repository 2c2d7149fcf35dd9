#include "server/metrics/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

#include <array>

namespace quantd::server {
namespace {

using prometheus::Counter;
using prometheus::Family;
using prometheus::Gauge;
using prometheus::Histogram;

// From a small kernel to a very large transfer.
const Histogram::BucketBoundaries& Buckets() {
  static const Histogram::BucketBoundaries kSeconds = {
      1e-5, 2.5e-5, 5e-5, 1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025,
      0.05, 0.1,    0.25, 0.5,  1,      2.5,  5,    10,     30,   120};
  return kSeconds;
}

}  // namespace

// Counts events as they happen, and reads the engine's state when it is scraped.
class Metrics::Families {
  prometheus::Registry registry_;

  template <class Builder>
  auto Add(Builder builder, const std::string& name, const std::string& help)
      -> decltype(builder.Register(registry_)) {
    return builder.Name("quantd_" + name).Help(help).Register(registry_);
  }
  Family<Counter>& AddCounter(const std::string& name, const std::string& help) {
    return Add(prometheus::BuildCounter(), name, help);
  }
  Family<Gauge>& AddGauge(const std::string& name, const std::string& help) {
    return Add(prometheus::BuildGauge(), name, help);
  }

 public:
  explicit Families(const Engine& engine) : engine_(engine) {
    AddGauge("build_info", "Always 1; the version is a label.")
        .Add({{"version", QUANTD_VERSION}})
        .Set(1);
  }

  std::vector<prometheus::MetricFamily> Collect(const Surroundings& around) const {
    const std::scoped_lock lock(scrape_);
    const auto set = [](Gauge& gauge, int64_t value) { gauge.Set(static_cast<double>(value)); };
    const auto raise = [](Counter& counter, int64_t value) {
      counter.Increment(static_cast<double>(value) - counter.Value());
    };
    const SlotPool::Stats pool = engine_.pool().stats();
    set(pool_bytes_, pool.slots * engine_.pool().slot_bytes());
    set(pool_used_, pool.slots_in_use * engine_.pool().slot_bytes());
    set(pool_waiting_, pool.waiting);
    raise(pool_waits_, pool.waits);
    set(reorder_used_, engine_.reorder().used());
    set(shared_used_, engine_.regions().budget().used());
    set(shared_allocations_, engine_.regions().allocations().used());
    const WeightStore::Stats weights = engine_.weights().stats();
    set(weights_resident_, weights.resident);
    set(blocks_resident_, weights.blocks);
    raise(weights_lookups_.Add({{"result", "hit"}}), weights.hits);
    raise(weights_lookups_.Add({{"result", "miss"}}), weights.misses);
    raise(weights_evictions_, weights.evictions);
    for (size_t i = 0; i < engine_.devices().size(); ++i) {
      const Device& device = *engine_.devices()[i];
      const prometheus::Labels labels = {{"device", device.properties().id}};
      set(device_up_.Add(labels), device.in_service() ? 1 : 0);
      set(device_limit_.Add(labels), device.memory().limit());
      set(device_used_.Add(labels), device.memory().used());
      set(weights_limit_.Add(labels), engine_.weights().budget(i).limit());
      set(weights_used_.Add(labels), engine_.weights().budget(i).used());
    }
    set(connections_, around.connections);
    set(connection_limit_, around.connection_limit);
    raise(turned_away_, around.connections_turned_away);
    raise(displaced_, around.calls_displaced);
    raise(log_dropped_, around.log_lines_dropped);
    for (const auto& [files, ok] : around.reloads) {
      set(reload_ok_.Add({{"files", files}}), ok ? 1 : 0);
    }
    if (around.certificate_expiry) {
      set(expiry_.Add({}), absl::ToUnixSeconds(*around.certificate_expiry));
    }
    return registry_.Collect();
  }

  Family<Counter>& calls = AddCounter("calls_total", "Calls that have ended, by gRPC status.");
  Family<Gauge>& open_calls = AddGauge("open_calls", "Calls under way.");
  Family<Counter>& operations = AddCounter("operations_total", "Operations that succeeded.");
  Family<Counter>& bytes = AddCounter("bytes_total", "Payload of operations that succeeded.");
  Family<Counter>& elements =
      AddCounter("elements_total", "Values quantized or dequantized, or weights multiplied.");
  Family<Counter>& flops =
      AddCounter("matmul_flops_total", "Arithmetic operations of matmuls: 2 M N K each.");
  Family<Counter>& block_runs = AddCounter("block_runs_total", "Runs of blocks, by their kind.");
  Family<Histogram>& latency = Add(prometheus::BuildHistogram(), "operation_seconds",
                                   "Time from an operation's header to its summary.");
  Family<Histogram>& phases = Add(prometheus::BuildHistogram(), "phase_seconds",
                                  "An operation's time in one phase, summed over its pieces.");
  Histogram& batch_size =
      Add(prometheus::BuildHistogram(), "matmul_batch_size",
          "For each matmul, how many were computed as one with it.")
          .Add({}, Histogram::BucketBoundaries{1, 2, 4, 8, 16, 32, 64, 128, 256});

 private:
  const Engine& engine_;
  // One scrape at a time, since a counter is raised by reading it and then adding.
  mutable std::mutex scrape_;
  Gauge& pool_bytes_ = AddGauge("pool_bytes", "Size of the host memory pool.").Add({});
  Gauge& pool_used_ = AddGauge("pool_used_bytes", "Pool memory that holds work.").Add({});
  Gauge& pool_waiting_ = AddGauge("pool_waiting", "Operations that wait for the pool.").Add({});
  Counter& pool_waits_ =
      AddCounter("pool_waits_total", "Operations that had to wait for the pool.").Add({});
  Gauge& reorder_used_ =
      AddGauge("reorder_used_bytes", "Payload that waits outside the pool.").Add({});
  Family<Gauge>& device_limit_ =
      AddGauge("device_memory_limit_bytes", "Device memory that operations may reserve.");
  Family<Gauge>& device_used_ =
      AddGauge("device_memory_used_bytes", "Device memory that operations and weights hold.");
  Family<Gauge>& device_up_ = AddGauge("device_up", "1 while the device is in service.");
  Gauge& shared_used_ =
      AddGauge("shared_memory_used_bytes", "Memory that clients share with the server.").Add({});
  Gauge& shared_allocations_ =
      AddGauge("shared_allocations", "Clients' allocations on a GPU that the server has mapped.")
          .Add({});
  Family<Gauge>& weights_limit_ =
      AddGauge("weights_limit_bytes", "Device memory that resident weights may take.");
  Family<Gauge>& weights_used_ =
      AddGauge("weights_used_bytes", "Device memory that resident weights hold.");
  Gauge& weights_resident_ = AddGauge("weights_resident", "Handles that name weights.").Add({});
  Gauge& blocks_resident_ = AddGauge("blocks_resident", "Those handles that name blocks.").Add({});
  Family<Counter>& weights_lookups_ =
      AddCounter("weights_lookups_total", "Operations that named a handle, by hit or miss.");
  Counter& weights_evictions_ =
      AddCounter("weights_evictions_total", "Idle weights that were freed to make room.").Add({});
  Gauge& connections_ = AddGauge("connections", "Open gRPC connections.").Add({});
  Gauge& connection_limit_ = AddGauge("connections_limit", "The most that may be open.").Add({});
  Counter& turned_away_ =
      AddCounter("connections_turned_away_total", "New or unused connections closed at the limit.")
          .Add({});
  Counter& displaced_ =
      AddCounter("calls_displaced_total", "Idle or stalled streams closed to admit a call.")
          .Add({});
  Counter& log_dropped_ =
      AddCounter("log_lines_dropped_total", "Lines lost because the log was not read.").Add({});
  Family<Gauge>& reload_ok_ =
      AddGauge("reload_ok", "1 if the TLS or token files were sound when they were last read.");
  Family<Gauge>& expiry_ =
      AddGauge("certificate_expiry_timestamp_seconds", "When the certificate in force expires.");
};

Metrics::Metrics(const Engine& engine) : families_(std::make_unique<Families>(engine)) {}

Metrics::~Metrics() = default;

std::string Metrics::Text(const Surroundings& surroundings) const {
  return prometheus::TextSerializer().Serialize(families_->Collect(surroundings));
}

void Metrics::Expect(const std::string& rpc) {
  families_->open_calls.Add({{"rpc", rpc}});
  for (const char* status : {"OK", "INTERNAL", "RESOURCE_EXHAUSTED", "UNAUTHENTICATED"}) {
    families_->calls.Add({{"rpc", rpc}, {"status", status}});
  }
}

void Metrics::CallStarted(const std::string& rpc) {
  families_->open_calls.Add({{"rpc", rpc}}).Increment();
}

void Metrics::CallEnded(const std::string& rpc, absl::StatusCode code) {
  families_->calls.Add({{"rpc", rpc}, {"status", absl::StatusCodeToString(code)}}).Increment();
  families_->open_calls.Add({{"rpc", rpc}}).Decrement();
}

struct Metrics::Series {
  Series(Families& all, const std::string& rpc, const Report& report)
      : key(rpc, report.scheme, report.device, report.block) {
    prometheus::Labels labels = {{"scheme", std::string(report.scheme)}, {"device", report.device}};
    if (rpc == MatmulOp::kRpc || rpc == ApplyOp::kRpc) flops = &all.flops.Add(labels);
    if (!report.block.empty()) runs = &all.block_runs.Add({{"kind", std::string(report.block)}});
    labels["rpc"] = rpc;
    operations = &all.operations.Add(labels);
    elements = &all.elements.Add(labels);
    labels["direction"] = "in";
    bytes_in = &all.bytes.Add(labels);
    labels["direction"] = "out";
    bytes_out = &all.bytes.Add(labels);
    latency = &all.latency.Add({{"rpc", rpc}}, Buckets());
    const auto phase = [&](const char* name) {
      return &all.phases.Add({{"rpc", rpc}, {"phase", name}}, Buckets());
    };
    phases = {phase("queue"), phase("upload"), phase("kernel"), phase("download")};
  }

  std::tuple<std::string, std::string_view, std::string, std::string_view> key;
  // Null except for the RPCs that multiply, and for a block's run.
  Counter* flops = nullptr;
  Counter* runs = nullptr;
  Counter* operations;
  Counter* elements;
  Counter* bytes_in;
  Counter* bytes_out;
  Histogram* latency;
  std::array<Histogram*, 4> phases{};
};

void Metrics::Recorder::Record(const std::string& rpc, const Report& report) {
  if (last_ == nullptr || last_->key != std::tie(rpc, report.scheme, report.device, report.block)) {
    last_ = std::make_shared<Series>(families_, rpc, report);
  }
  const auto elements = static_cast<double>(report.elements);
  if (last_->flops != nullptr) {
    last_->flops->Increment(2 * static_cast<double>(report.rows) * elements);
    families_.batch_size.Observe(report.batch_size);
  }
  if (last_->runs != nullptr) last_->runs->Increment();
  last_->operations->Increment();
  last_->elements->Increment(elements);
  last_->bytes_in->Increment(static_cast<double>(report.input_bytes));
  last_->bytes_out->Increment(static_cast<double>(report.output_bytes));
  last_->latency->Observe(report.seconds);
  const Phases& phases = report.phases;
  const std::array seconds = {phases.queue, phases.upload, phases.kernel, phases.download};
  for (size_t i = 0; i < seconds.size(); ++i) last_->phases[i]->Observe(seconds[i]);
}

}  // namespace quantd::server
