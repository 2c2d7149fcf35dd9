// The server as a program.
#include "tests/cli/programs.h"

namespace quantd::test {
namespace {

using QuantdTest = ProgramTest;

constexpr const char* kWithoutGpu =
    "CUDA_VISIBLE_DEVICES= quantd --listen=127.0.0.1:0 --metrics_listen= ";

TEST_F(QuantdTest, AutoSaysWhatItChoseServesAndStopsOnSigterm) {
  const Finished run = Shell(std::string(kWithoutGpu) + R"sh(--pool_mib=8 2>log & pid=$!
    for i in $(seq 1200); do grep -q listening log && break; sleep 0.05; done
    quantctl --server "$(sed -n 's/.*listening on //p' log)" info; cat log; kill $pid; wait $pid)sh");
  EXPECT_TRUE(run.With(0, "--backend=auto chose cpu (no usable GPU: "));
  EXPECT_TRUE(run.With(0, "8.0 MiB"));
}

TEST_F(QuantdTest, FlagsThatCannotWorkAreNamed) {
  const std::map<std::string, std::string> cases = {
      {"--backend=cuda", "no usable GPU: "},
      {"--backend=tpu", "it must be auto, cuda or cpu"},
      {"--pool_mib=0", "less than one slot"},
      {"--slot_kib=1", "at least 64"},
      {"--streams=0", "--streams is 0"},
      {"--pool_mib=4000000000", "this process may use only"},
      {"--shared_memory_mib=1", "needs --unix_socket"},
      {"--log_format=xml", "text or json"},
      {"--log_level=loud", "debug, info"},
      {"--stall_timeout=0", "1ms or more"},
      {"--buffer_mib=1", "at least 128"},
      {"--max_calls=0", "--max_calls"},
      {"--tls_key=key", "both --tls_cert and --tls_key"},
      {"--token_file=none", "cannot open 'none'"},
      {"--unix_socket=.", "exists and is not a socket"},
      {"--unix_socket=no/socket", "cannot listen"},
      {"cuda", "unexpected argument 'cuda'"}};
  for (const auto& [flag, text] : cases) EXPECT_TRUE(Shell(kWithoutGpu + flag).With(1, text));
}

}  // namespace
}  // namespace quantd::test
