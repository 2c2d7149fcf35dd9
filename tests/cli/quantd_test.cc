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
      {"--backend=cuda", "no usable GPU: "},  {"--backend=tpu", "it must be auto, cuda or cpu"},
      {"--pool_mib=0", "less than one slot"}, {"--slot_kib=1", "at least 64"},
      {"--streams=0", "--streams is 0"},      {"cuda", "unexpected argument 'cuda'"}};
  for (const auto& [flag, text] : cases) EXPECT_TRUE(Shell(kWithoutGpu + flag).With(1, text));
}

}  // namespace
}  // namespace quantd::test
