#pragma once

#include "proto/convert.h"
#include "quantd/v1/quantizer.grpc.pb.h"
#include "server/rpc/admission.h"
#include "server/rpc/options.h"
#include "server/rpc/stream.h"

namespace quantd::server {

// The unary RPCs. The streaming ones are left for the server to ask for, unparsed.
class Service : public v1::Quantizer::Service {
 public:
  Service(const Engine& engine, const ServerOptions& options, Admission& admission);

  // Has gRPC fill `stream` with that RPC's next call, and then put `tag` in `arrivals`.
  void Await(const wire::StreamingRpc& rpc, Stream& stream, grpc::ServerCompletionQueue& arrivals,
             void* tag) {
    RequestAsyncBidiStreaming(rpc.index, stream.context(), stream.raw(), stream.queue(), &arrivals,
                              tag);
  }

  grpc::Status GetInfo(grpc::ServerContext* context, const v1::GetInfoRequest* request,
                       v1::GetInfoResponse* info) override;
  grpc::Status DropWeights(grpc::ServerContext* context, const v1::DropWeightsRequest* request,
                           v1::DropWeightsResponse* reply) override;
  grpc::Status Describe(grpc::ServerContext* context, const v1::DescribeRequest* request,
                        v1::DescribeResponse* reply) override;

 private:
  grpc::Status Answer(const char* rpc, grpc::ServerContext& context,
                      const std::function<absl::Status()>& answer);
  void Fill(v1::GetInfoResponse& info) const;

  const Engine& engine_;
  const ServerOptions& options_;
  Admission& admission_;
};

}  // namespace quantd::server
