// The quantd client. docs/client.md is its guide.
#pragma once

#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>
#include <absl/time/time.h>

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "quantd/format/operation.h"
#include "quantd/io.h"

namespace quantd {

// Reads a SPEC, such as "affine:bits=4,group=64".
absl::StatusOr<Scheme> ParseScheme(absl::string_view spec);

// The parts that an operation takes and gives, with their types and shapes. Needs no server.
absl::StatusOr<Signature> Describe(const Operation& operation);

// Views point into the caller's memory; the types without "View" own theirs and convert to them.

struct TensorView {
  TensorInfo info;
  ByteView data;
};

struct Tensor {
  TensorInfo info;
  std::vector<uint8_t> data;

  operator TensorView() const { return {info, data}; }
};

struct QuantizedView {
  QuantizedInfo info;
  std::map<std::string, ByteView> parts;
};

struct QuantizedTensor {
  QuantizedInfo info;
  std::map<std::string, std::vector<uint8_t>> parts;

  operator QuantizedView() const;
};

// Later releases add fields to the structs below, at their ends.

struct Progress {
  int64_t bytes_sent = 0;
  int64_t bytes_to_send = 0;
  int64_t bytes_received = 0;
  // An upper bound, if a part is ragged.
  int64_t bytes_to_receive = 0;
};

struct CallOptions {
  absl::Time deadline = absl::InfiniteFuture();
  // Cancels the call, from any thread.
  std::stop_token stop = {};
  // Called after each message, never twice at once.
  std::function<void(const Progress&)> progress = nullptr;
};

struct MatmulOptions {
  // True: the weights are [N, K] and y = x W^T. False: they are [K, N] and y = x W.
  bool transpose = true;
  // [N].
  std::optional<TensorView> bias = {};
  // See MatmulOp::output.
  std::optional<DType> output = {};
  // f32, one for each row, when `x` is i8.
  ByteView x_stats = {};
};

// How an operation went. The phases are the server's, summed over tiles that overlap.
struct Summary {
  std::string device;
  absl::Duration queue;
  absl::Duration upload;
  absl::Duration kernel;
  absl::Duration download;
  absl::Duration total;
  // The bytes of each output part. Only a ragged part can be shorter than Describe says.
  std::map<std::string, int64_t> part_bytes;
};

struct ServerInfo {
  struct Device {
    std::string id;
    std::string description;
    int64_t memory_limit_bytes = 0;
    int64_t memory_used_bytes = 0;
  };

  std::string version;
  std::vector<Device> devices;
  std::vector<std::string> schemes;
  // By their names in quantd.v1.Limits.
  std::map<std::string, int64_t> limits;
};

struct ClientOptions {
  // HOST:PORT, or several with commas between them, which take calls in turn; or any gRPC target.
  std::string address = "127.0.0.1:50051";
};

// Thread-safe, and cheap to copy: copies share their connections. A call blocks until it ends, and
// sends and receives at the same time. It uses none of the caller's memory after it returns.
class Client {
 public:
  // Connects on first use.
  static absl::StatusOr<Client> Create(const ClientOptions& options = {});

  absl::StatusOr<ServerInfo> GetInfo(const CallOptions& call = {}) const;

  absl::StatusOr<QuantizedTensor> Quantize(const TensorView& tensor, const Scheme& scheme,
                                           const CallOptions& call = {}) const;
  absl::StatusOr<Tensor> Dequantize(const QuantizedView& tensor,
                                    const CallOptions& call = {}) const;
  absl::StatusOr<Tensor> Matmul(const QuantizedView& weights, const TensorView& x,
                                const MatmulOptions& options = {},
                                const CallOptions& call = {}) const;

  // Any operation, into the caller's own buffers or as a stream.
  absl::StatusOr<Summary> Run(const Operation& operation, Source& source, Sink& sink,
                              const CallOptions& call = {}) const;

 private:
  struct Connection;
  explicit Client(std::shared_ptr<Connection> connection) : connection_(std::move(connection)) {}

  std::shared_ptr<Connection> connection_;
};

}  // namespace quantd
