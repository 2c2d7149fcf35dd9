// Resident weights and blocks, and the calls on them.
#pragma once

#include <set>

#include "client/connection.h"
#include "client/merger.h"
#include "common/mutex.h"

namespace quantd::client {

// The handle that a server last gave for some weights. Thread-safe.
class Handles {
 public:
  // It lasts as long as this does, whatever is set later.
  const std::string& latest() const { return *latest_; }
  void Set(const std::string& handle) {
    const Lock lock(mutex_);
    latest_ = &*all_.insert(handle).first;
  }

 private:
  Mutex mutex_;
  std::set<std::string> all_ ABSL_GUARDED_BY(mutex_);
  std::atomic<const std::string*> latest_ = nullptr;
};

// Weights, or a block. A block's handle is empty until it has been put.
struct Resident {
  ResidentInfo info;
  // What to send to a server that lacks them: the parts, and any biases. They lie in the three
  // members below, or in memory that this one's owner keeps.
  std::map<std::string, ByteView> inputs;
  QuantizedTensor tensor;
  std::vector<uint8_t> bias;
  std::shared_ptr<const void> block_bytes;
  Handles handles;
  // Held during an upload, so that callers who miss together do not all send the weights.
  std::timed_mutex uploading;
  std::atomic<int64_t> uploads = 0;
  // Whether the server has them on another GPU than the one that a caller's activations were on.
  std::atomic<bool> out_of_reach = false;
  Merger merger;
};

absl::StatusOr<Outcome> Put(Connection& connection, const PutWeightsOp& op, Source& source,
                            Sink& sink, const CallOptions& call);

absl::Status PutBlock(Connection& connection, Resident& block, const CallOptions& call);
absl::StatusOr<bool> Drop(Connection& connection, const Resident& resident,
                          const CallOptions& call);

absl::StatusOr<Signature> SignatureFor(const Resident& resident, const ApplyOp& op);
// `signature` is the one for `op`, whose handle need not be set.
absl::StatusOr<Summary> Apply(Connection& connection, Resident& resident, const ApplyOp& op,
                              const Signature& signature,
                              const std::map<std::string, ByteView>& inputs,
                              const std::map<std::string, MutableByteView>& outputs,
                              const CallOptions& call);

absl::StatusOr<Signature> SignatureFor(const Resident& weights, const TensorInfo& x,
                                       const ResidentMatmulOptions& options);
const Part& ResultPart(const Signature& signature);

// `signature` is the one for these arguments.
absl::StatusOr<Summary> Multiply(Connection& connection, Resident& weights,
                                 const Signature& signature, const TensorView& x, MutableByteView y,
                                 const ResidentMatmulOptions& options, const CallOptions& call);

}  // namespace quantd::client
