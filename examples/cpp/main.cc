// Keeps a layer's weights on the server, in 4 bits, and multiplies by them.
#include <quantd/client.h>

#include <iostream>

namespace {

absl::Status Run(const std::string& address) {
  const auto client = quantd::Client::Create({.address = address});
  if (!client.ok()) return client.status();

  const std::vector<float> w(256 * 512, 0.5F);
  const quantd::TensorView values{{quantd::DType::kF32, {256, 512}}, quantd::AsBytes(w)};
  const auto weights = client->PutWeights(values, quantd::Affine{.bits = 4, .group = 64});
  if (!weights.ok()) return weights.status();

  const std::vector<float> x(512, 1.0F);
  const quantd::TensorView row{{quantd::DType::kF32, {1, 512}}, quantd::AsBytes(x)};
  std::vector<float> y(256);
  const auto summary = client->MatmulInto(*weights, row, quantd::AsMutableBytes(y));
  if (summary.ok()) std::cout << "y[0] = " << y[0] << ", on " << summary->device << '\n';
  return summary.status();
}

}  // namespace

int main(int argc, char** argv) {
  const absl::Status status = Run(argc > 1 ? argv[1] : "127.0.0.1:50051");
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}
