// Forks workers that inherit a client or make their own, and prints how many of them succeeded. It
// is a program of its own, since the tests' process has gRPC servers.
#include <sys/wait.h>
#include <unistd.h>

#include <iostream>
#include <thread>

#include "quantd/client.h"

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  const quantd::ClientOptions options{.address = argv[1], .staging_bytes = 20 << 20};
  const quantd::Client client = quantd::Client::Create(options).value();
  const std::vector<float> ones(64 << 10, 1);
  const quantd::TensorView tensor{{quantd::DType::kF32, {4, 16 << 10}}, quantd::AsBytes(ones)};
  const quantd::Weights weights = client.PutWeights(tensor, quantd::Nf4{}).value();
  const auto works = [&](const quantd::Client& one) {
    return one.Matmul(weights, tensor).ok() && one.Quantize(tensor, quantd::Nf4{}).ok();
  };
  std::atomic<bool> parent_works = true;
  std::jthread busy([&](const std::stop_token& stop) {
    while (argv[2] == std::string("busy") && !stop.stop_requested()) {
      if (!works(client)) parent_works = false;
    }
  });
  int succeeded = 0;
  for (int turn = 0; turn < 12; ++turn) {
    if (turn % 3 > 0 && !works(client)) parent_works = false;
    const pid_t child = fork();
    if (child == 0) {
      alarm(30);
      const auto own = turn % 2 == 0 ? client : quantd::Client::Create(options);
      if (!own.ok()) std::cerr << own.status().message() << '\n';
      _exit(own.ok() && works(*own) ? 0 : 1);
    }
    int status = -1;
    waitpid(child, &status, 0);
    succeeded += status == 0 ? 1 : 0;
  }
  std::cout << succeeded << " of 12\n";
  return parent_works ? 0 : 1;
}
