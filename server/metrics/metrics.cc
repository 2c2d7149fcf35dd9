#include "server/metrics/metrics.h"

#include <absl/strings/str_cat.h>
#include <prometheus/counter.h>
#include <prometheus/exposer.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>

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
class Metrics::Families : public prometheus::Collectable {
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

  std::vector<prometheus::MetricFamily> Collect() const override {
    const absl::MutexLock lock(&scrape_);
    const auto set = [](Gauge& gauge, int64_t value) { gauge.Set(static_cast<double>(value)); };
    const SlotPool::Stats pool = engine_.pool().stats();
    set(pool_bytes_, pool.slots * engine_.pool().slot_bytes());
    set(pool_used_, pool.slots_in_use * engine_.pool().slot_bytes());
    set(pool_waiting_, pool.waiting);
    pool_waits_.Increment(static_cast<double>(pool.waits) - pool_waits_.Value());
    set(reorder_used_, engine_.reorder().used());
    for (const auto& device : engine_.devices()) {
      const prometheus::Labels labels = {{"device", device->properties().id}};
      set(device_limit_.Add(labels), device->memory().limit());
      set(device_used_.Add(labels), device->memory().used());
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
  Family<Histogram>& latency = Add(prometheus::BuildHistogram(), "operation_seconds",
                                   "Time from an operation's header to its summary.");
  Family<Histogram>& phases = Add(prometheus::BuildHistogram(), "phase_seconds",
                                  "An operation's time in one phase, summed over its tiles.");

 private:
  const Engine& engine_;
  mutable absl::Mutex scrape_;
  Gauge& pool_bytes_ = AddGauge("pool_bytes", "Size of the host memory pool.").Add({});
  Gauge& pool_used_ = AddGauge("pool_used_bytes", "Pool memory that holds work.").Add({});
  Gauge& pool_waiting_ = AddGauge("pool_waiting", "Operations that wait for the pool.").Add({});
  Counter& pool_waits_ =
      AddCounter("pool_waits_total", "Operations that had to wait for the pool.").Add({});
  Gauge& reorder_used_ =
      AddGauge("reorder_used_bytes", "Input kept because it came ahead of other parts.").Add({});
  Family<Gauge>& device_limit_ =
      AddGauge("device_memory_limit_bytes", "Device memory that operations may reserve.");
  Family<Gauge>& device_used_ =
      AddGauge("device_memory_used_bytes", "Device memory that operations hold.");
};

struct Metrics::Endpoint {
  explicit Endpoint(const std::string& address) : exposer(address) {}
  prometheus::Exposer exposer;
};

Metrics::Metrics(const Engine& engine) : families_(std::make_shared<Families>(engine)) {}

Metrics::~Metrics() = default;

absl::StatusOr<int> Metrics::Listen(const std::string& address) {
  try {
    endpoint_ = std::make_unique<Endpoint>(address);
  } catch (const std::exception&) {
    return absl::UnavailableError(
        absl::StrCat("cannot serve metrics on '", address,
                     "': the port is taken, or this is not a local HOST:PORT"));
  }
  endpoint_->exposer.RegisterCollectable(families_);
  return endpoint_->exposer.GetListeningPorts().at(0);
}

void Metrics::CallStarted(const std::string& rpc) {
  families_->open_calls.Add({{"rpc", rpc}}).Increment();
}

void Metrics::CallEnded(const std::string& rpc, absl::StatusCode code) {
  families_->calls.Add({{"rpc", rpc}, {"status", absl::StatusCodeToString(code)}}).Increment();
  families_->open_calls.Add({{"rpc", rpc}}).Decrement();
}

void Metrics::OperationDone(const std::string& rpc, const Pipeline& pipeline) {
  const Operation& operation = pipeline.plan().operation();
  const QuantizedInfo& subject = Subject(operation);
  const std::string& device = pipeline.device().properties().id;
  prometheus::Labels labels = {{"scheme", std::string(Name(subject.scheme))}, {"device", device}};
  const auto elements = static_cast<double>(Elements(subject.tensor.shape));
  if (const auto* matmul = std::get_if<MatmulOp>(&operation)) {
    families_->flops.Add(labels).Increment(2 * static_cast<double>(Rows(matmul->x.shape)) *
                                           elements);
  }
  labels["rpc"] = rpc;
  families_->operations.Add(labels).Increment();
  families_->elements.Add(labels).Increment(elements);
  labels["direction"] = "in";
  families_->bytes.Add(labels).Increment(static_cast<double>(pipeline.input_bytes()));
  labels["direction"] = "out";
  families_->bytes.Add(labels).Increment(static_cast<double>(pipeline.output_bytes()));

  families_->latency.Add({{"rpc", rpc}}, Buckets()).Observe(pipeline.elapsed_seconds());
  const Phases& phases = pipeline.phases();
  for (const auto& [phase, seconds] : {std::pair{"queue", phases.queue},
                                       {"upload", phases.upload},
                                       {"kernel", phases.kernel},
                                       {"download", phases.download}}) {
    families_->phases.Add({{"rpc", rpc}, {"phase", phase}}, Buckets()).Observe(seconds);
  }
}

}  // namespace quantd::server
