// A stream that a test drives by hand.
#pragma once

#include "tests/support/stock_client.h"

namespace quantd::test {

template <class Request>
class Manual {
 public:
  explicit Manual(const std::shared_ptr<grpc::Channel>& channel, const std::string& token = "") {
    if (!token.empty()) context_.AddMetadata("authorization", "Bearer " + token);
    stream_ = OpenStream<Request>(*v1::Quantizer::NewStub(channel), context_);
  }
  ~Manual() { Cancel(); }
  Manual(const Manual&) = delete;
  Manual& operator=(const Manual&) = delete;

  bool Write(const Request& request) { return stream_->Write(request); }
  // Sends a header, and waits for the reply's.
  bool Begin(const Request& request) { return Write(request) && Read().has_header(); }
  // The next bytes of the one part that it sends, all zero.
  bool Send(const std::string& part, int64_t bytes) {
    Request request;
    AddChunk(request, part, std::exchange(sent_, sent_ + bytes), std::vector<uint8_t>(bytes));
    return Write(request);
  }
  int64_t sent() const { return sent_; }

  // Empty at the stream's end.
  v1::Response Read() {
    v1::Response response;
    stream_->Read(&response);
    return response;
  }
  absl::Status End() {
    for (v1::Response response; stream_->Read(&response);) {
    }
    const grpc::Status status = stream_->Finish();
    return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
  }
  absl::Status Close() {
    stream_->WritesDone();
    return End();
  }
  void Cancel() { context_.TryCancel(); }

 private:
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientReaderWriter<Request, v1::Response>> stream_;
  int64_t sent_ = 0;
};

}  // namespace quantd::test
