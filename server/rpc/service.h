#pragma once

#include "quantd/v1/quantizer.grpc.pb.h"
#include "server/rpc/front_desk.h"
#include "server/rpc/options.h"

namespace quantd::server {

using RawService = v1::Quantizer::WithRawMethod_Quantize<
    v1::Quantizer::WithRawMethod_Dequantize<v1::Quantizer::WithRawMethod_QuantizedMatmul<
        v1::Quantizer::WithRawMethod_PutWeights<v1::Quantizer::Service>>>>;

// The unary RPCs. The streaming ones are left for the server to ask for, unparsed.
class Service : public RawService {
 public:
  Service(const Engine& engine, const ServerOptions& options, FrontDesk& desk)
      : engine_(engine), options_(options), desk_(desk) {}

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
  FrontDesk& desk_;
};

}  // namespace quantd::server
