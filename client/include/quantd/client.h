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

#include "quantd/format/block.h"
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
  // The most streams that a large Quantize or Dequantize uses at once; 0 for two on each
  // connection. With 1, the source is read and the sink is written in order.
  int stripes = 0;
  // Headers, such as "traceparent" or "x-request-id", which the server logs. A call that has any
  // gets a stream of its own.
  std::map<std::string, std::string> metadata = {};
  // A cudaStream_t; nullptr is the default stream. If it is set, views and what a Source lends or a
  // Sink receives into may be in a GPU's memory. The call first waits for the stream's work so far.
  std::optional<void*> cuda_stream = {};
  // Called at least every 100 ms or so while the call waits, on its threads, the caller's among
  // them. It is for an event loop or an interpreter that must look for signals, and may use `stop`.
  std::function<void()> tick = nullptr;
  // Told, before the call succeeds, why its result may be worse than it could be.
  std::function<void(const std::string&)> warn = nullptr;
};

// A method, with the bytes of the tensor that it describes, if any.
struct MethodView {
  Method method = {};
  ByteView data = {};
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
  // See MatmulOp::activations.
  std::optional<DType> activations = {};
};

struct WeightsOptions {
  // As in MatmulOptions.
  bool transpose = true;
  std::optional<TensorView> bias = {};
  // For values that the server quantizes.
  MethodView method = {};
};

struct ResidentMatmulOptions {
  // Takes the place of the weights' own. A matmul that has one is not batched.
  std::optional<TensorView> bias = {};
  // As in MatmulOptions.
  std::optional<DType> output = {};
  ByteView x_stats = {};
  // Keeps the matmul out of batches, in which the last bits of y depend on the other callers.
  bool reproducible = false;
  // As in MatmulOptions.
  std::optional<DType> activations = {};
};

struct BlockLayer {
  // [N, K].
  QuantizedView weights;
  std::optional<TensorView> bias = {};
};

struct BlockView {
  // In the recipe's order. With experts, each one's follow the last one's, and are like them.
  std::vector<BlockLayer> layers;
  BlockRecipe recipe = {};
  // If set, the client keeps this in place of a copy of the bytes. It must keep them as they are,
  // as the mapping of a file does.
  std::shared_ptr<const void> owner = nullptr;
};

struct BlockOptions {
  // For a block of experts: those of each row of x and their weights, both [rows, top_k].
  int64_t top_k = 0;
  absl::Span<const int32_t> experts = {};
  absl::Span<const float> expert_weights = {};
  // By default the type of `x`.
  std::optional<DType> output = {};
  // As in ResidentMatmulOptions.
  bool reproducible = false;
};

struct LayerOptions {
  // For y = x W, with no bias, as a backward pass needs. The weights must be [N, K].
  bool backward = false;
  // See MatmulOp::output.
  std::optional<DType> output = {};
};

// How an operation went. The phases are the server's, summed over pieces that overlap.
struct Summary {
  std::string device;
  absl::Duration queue;
  absl::Duration upload;
  absl::Duration kernel;
  absl::Duration download;
  absl::Duration total;
  // The bytes of each output part. Only a ragged part can be shorter than Describe says.
  std::map<std::string, int64_t> part_bytes;
  // How many matmuls, this one among them, were computed as one. Those that another client has
  // joined count as one.
  int batch_size = 1;
  // The pieces that the tensor was cut into. `device` served the first.
  int stripes = 1;
};

struct ServerInfo {
  struct Device {
    std::string id;
    std::string description;
    int64_t memory_limit_bytes = 0;
    int64_t memory_used_bytes = 0;
    int64_t weights_limit_bytes = 0;
    int64_t weights_used_bytes = 0;
    bool in_service = true;
  };

  std::string version;
  std::vector<Device> devices;
  std::vector<std::string> schemes;
  // By their names in quantd.v1.Limits.
  std::map<std::string, int64_t> limits;
  // Those that it can run. An older server lists none, and has only "nearest".
  std::vector<std::string> methods = {};
  // The kinds of block that it can run.
  std::vector<std::string> blocks = {};
};

// Paths of PEM files, which are read again as they change.
struct TlsOptions {
  // Authorities for the server's certificate; empty for the system's.
  std::string ca_file = {};
  // For mutual TLS.
  std::string cert_file = {};
  std::string key_file = {};
  // The name in the server's certificate; by default the address's first host.
  std::string server_name = {};
};

struct ClientOptions {
  // HOST:PORT, or several with commas between them; unix:PATH; or any gRPC target. Calls go in turn
  // to all the healthy servers that it resolves to.
  std::string address = "127.0.0.1:50051";
  std::optional<TlsOptions> tls = {};
  // A bearer token; or a file whose first token is used, and which is read again as it changes.
  std::string token = {};
  std::string token_file = {};
  // The most connections to each server for bulk work, and as many again for resident matmuls. They
  // open as they are needed. 0 is a quarter of the cores, from 2 to 4.
  int connections = 0;
  // How long after its first failure a call is tried again, within its deadline.
  absl::Duration retry_timeout = absl::Seconds(5);
  // With a unix: address, the most shared memory to take for copying bulk work through, in place of
  // the socket. It is used as far as the server offers it.
  int64_t staging_bytes = 0;
};

namespace client {
class Connection;
class Region;
struct Resident;
}  // namespace client

// Weights that a server keeps on its device. This holds their quantized bytes too, and sends them
// again to a server that lacks them. Thread-safe, cheap to copy, and good for any Client.
class Weights {
 public:
  // The one that a server gave last.
  const std::string& handle() const;
  const QuantizedTensor& tensor() const;
  // What a matmul of `x` gives.
  absl::StatusOr<TensorInfo> ResultOf(const TensorInfo& x,
                                      const ResidentMatmulOptions& options = {}) const;

 private:
  friend class Client;
  friend class ResidentLayer;
  explicit Weights(std::shared_ptr<client::Resident> resident) : resident_(std::move(resident)) {}

  std::shared_ptr<client::Resident> resident_;
};

// A block that a server keeps on its device. It is sent again as Weights are, and is as safe to
// share.
class ResidentBlock {
 public:
  const std::string& handle() const;

 private:
  friend class Client;
  friend class ResidentLayer;
  explicit ResidentBlock(std::shared_ptr<client::Resident> resident)
      : resident_(std::move(resident)) {}

  std::shared_ptr<client::Resident> resident_;
};

// Resident weights, or one of a block's layers, by its place in BlockView::layers.
class ResidentLayer {
 public:
  ResidentLayer(const Weights& weights) : resident_(weights.resident_) {}
  ResidentLayer(const ResidentBlock& block, int64_t number)
      : resident_(block.resident_), number_(number) {}

 private:
  friend class Client;

  std::shared_ptr<client::Resident> resident_;
  int64_t number_ = 0;
};

// Memory that a server on this host reads and writes by itself. Copies share it.
class SharedBuffer {
 public:
  MutableByteView bytes() const;

 private:
  friend class Client;
  explicit SharedBuffer(std::shared_ptr<client::Region> region) : region_(std::move(region)) {}

  std::shared_ptr<client::Region> region_;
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
  absl::StatusOr<QuantizedTensor> QuantizeWith(const TensorView& tensor, const Scheme& scheme,
                                               const MethodView& method,
                                               const CallOptions& call = {}) const;
  absl::StatusOr<Tensor> Dequantize(const QuantizedView& tensor,
                                    const CallOptions& call = {}) const;
  absl::StatusOr<Tensor> Matmul(const QuantizedView& weights, const TensorView& x,
                                const MatmulOptions& options = {},
                                const CallOptions& call = {}) const;

  // Any operation, into the caller's own buffers or as a stream.
  absl::StatusOr<Summary> Run(const Operation& operation, Source& source, Sink& sink,
                              const CallOptions& call = {}) const;

  // Weights that are already quantized, or values for the server to quantize.
  absl::StatusOr<Weights> PutWeights(QuantizedTensor weights, const WeightsOptions& options = {},
                                     const CallOptions& call = {}) const;
  absl::StatusOr<Weights> PutWeights(const TensorView& values, const Scheme& scheme,
                                     const WeightsOptions& options = {},
                                     const CallOptions& call = {}) const;
  // Reaches one server, and says whether it had them. Other replicas evict them in time.
  absl::StatusOr<bool> DropWeights(const Weights& weights, const CallOptions& call = {}) const;

  absl::StatusOr<Tensor> Matmul(const Weights& weights, const TensorView& x,
                                const ResidentMatmulOptions& options = {},
                                const CallOptions& call = {}) const;
  absl::StatusOr<Summary> MatmulInto(const Weights& weights, const TensorView& x, MutableByteView y,
                                     const ResidentMatmulOptions& options = {},
                                     const CallOptions& call = {}) const;

  // An older server answers UNIMPLEMENTED to all but DropBlock.
  absl::StatusOr<ResidentBlock> PutBlock(const BlockView& block,
                                         const CallOptions& call = {}) const;
  absl::StatusOr<bool> DropBlock(const ResidentBlock& block, const CallOptions& call = {}) const;
  // Gives one tensor for each projection, and otherwise one in all.
  absl::StatusOr<std::vector<Tensor>> RunBlock(const ResidentBlock& block, const TensorView& x,
                                               const BlockOptions& options = {},
                                               const CallOptions& call = {}) const;
  // These send no weights to a server that has them.
  absl::StatusOr<Tensor> MatmulLayer(const ResidentLayer& layer, const TensorView& x,
                                     const LayerOptions& options = {},
                                     const CallOptions& call = {}) const;
  absl::StatusOr<Tensor> DequantizeLayer(const ResidentLayer& layer,
                                         const CallOptions& call = {}) const;

  // Needs a unix: address. A part that lies in the buffer then crosses no socket in this client's
  // calls. After a call has failed, the server may go on with its parts for a moment.
  absl::StatusOr<SharedBuffer> AllocateShared(int64_t bytes, const CallOptions& call = {}) const;

  // Calls with a `cuda_stream` share device memory by themselves where they can, and copy it
  // elsewhere. This shares the allocation at `address` ahead of them, or says why it cannot.
  absl::Status ShareDeviceMemory(const void* address, const CallOptions& call = {}) const;
  // Has the server let go of all of it now. It does so by itself soon after memory is freed.
  void UnshareDeviceMemory() const;

 private:
  explicit Client(std::shared_ptr<client::Connection> connection)
      : connection_(std::move(connection)) {}

  std::shared_ptr<client::Connection> connection_;
};

}  // namespace quantd
