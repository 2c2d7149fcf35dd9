// The engine under many threads at once, with no gRPC, so that ThreadSanitizer sees everything.
#include "server/engine/engine.h"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <future>
#include <random>

#include "common/local_socket.h"
#include "common/status.h"
#include "tests/support/drivers.h"

// A Status counts its copies down inside Abseil's library, where ThreadSanitizer sees no atomics.
// So it would take the last copy's deletion for a race with whoever used another.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming): the sanitizer's hook
extern "C" const char* __tsan_default_suppressions() { return "race:absl::*::Status::Unref\n"; }

namespace quantd::test {
namespace {

class EngineTest : public testing::Test {
 protected:
  struct Result {
    std::map<std::string, std::string> parts;
    std::string handle;
  };

  EngineTest() {
    const server::EngineOptions options{.backend = {.pool_bytes = 256 << 10,
                                                    .slot_bytes = 64 << 10,
                                                    .streams = 2,
                                                    .cpu_threads = 3},
                                        .weights_bytes = 48 << 10,
                                        .shared_memory_bytes = 8 << 20};
    server::Backend backend = server::OpenCpuBackend(options.backend).value();
    backend.drivers[0] = std::make_unique<HookedDriver>(std::move(backend.drivers[0]), "0", [this] {
      const int turn = ++turns_;
      if (turn % 5 == 0) std::this_thread::sleep_for(std::chrono::microseconds(200));
      return hostile_ && turn % 37 == 0 ? absl::AbortedError("on demand") : absl::OkStatus();
    });
    engine_ = server::Engine::Create(std::move(backend), options).value();
  }

  // Gives up after `steps` turns of waiting. Input that is not shared has every byte `fill`.
  absl::StatusOr<Result> Drive(const Request& request, const std::string& part, int64_t bytes,
                               char fill, int64_t steps = INT64_MAX) const {
    const auto woken = std::make_shared<std::atomic<bool>>(false);
    const auto waker = std::make_shared<server::Waker>([woken] {
      *woken = true;
      woken->notify_one();
    });
    std::shared_ptr<const server::Weights> kept;
    QUANTD_ASSIGN_OR_RETURN(const auto execution, engine_->Start(request, {waker}, kept));
    if (request.shared.empty()) {
      QUANTD_RETURN_IF_ERROR(
          execution->inbox().Add(part, 0, absl::Cord(absl::string_view(std::string(bytes, fill)))));
    }
    Result result;
    for (; steps > 0; --steps) {
      *woken = false;
      std::vector<server::Output> outputs;
      QUANTD_ASSIGN_OR_RETURN(const auto state, execution->Advance(outputs));
      for (const auto& output : outputs)
        result.parts[output.part].append(output.bytes.begin(), output.bytes.end());
      result.handle = execution->report().handle;
      if (state == server::Execution::State::kDone) return result;
      outputs.clear();
      woken->wait(false);
    }
    return absl::CancelledError("abandoned");
  }

  absl::StatusOr<Result> Put(char fill, int64_t steps = INT64_MAX) const {
    return Drive({PutWeightsOp{{{Affine{}, {DType::kF16, {64, 256}}}}, true}}, "values", 32 << 10,
                 fill, steps);
  }
  absl::StatusOr<Result> Multiply(const std::string& handle, int64_t steps = INT64_MAX) const {
    return Drive({ResidentMatmulOp{handle, {DType::kF16, {1, 256}}}}, "x", 512, 0x30, steps);
  }
  // Of zeros, from a region that is released while the work goes on.
  absl::StatusOr<Result> Quantize(bool shared, int64_t steps = INT64_MAX) const {
    Request request{Operation(QuantizeOp{{Affine{}, {DType::kF16, {256, 256}}}})};
    if (!shared) return Drive(request, "values", 128 << 10, 0, steps);
    const Descriptor memory(memfd_create("test", MFD_ALLOW_SEALING));
    EXPECT_TRUE(ftruncate(memory.get(), 128 << 10) == 0 &&
                fcntl(memory.get(), F_ADD_SEALS, F_SEAL_SHRINK) == 0);
    QUANTD_ASSIGN_OR_RETURN(const std::string region, engine_->regions().Register(memory.get()));
    request.shared = {{"values", region}};
    const std::jthread owner([&] { engine_->regions().Release(region); });
    return Drive(request, "", 0, 0, steps);
  }

  std::atomic<int> turns_ = 0;
  std::atomic<bool> hostile_ = false;
  std::unique_ptr<server::Engine> engine_;
};

TEST_F(EngineTest, EveryKindOfWorkRacesEveryOtherAndLeavesNothing) {
  const Result quantized = Quantize(false).value();
  std::vector<std::string> handles;
  std::vector<Result> products;
  for (char fill = 0x30; fill < 0x36; ++fill) {
    products.push_back(Multiply(handles.emplace_back(Put(fill).value().handle)).value());
  }
  hostile_ = true;
  std::atomic<int> finished = 0;
  const auto caller = [&](int seed) {
    std::mt19937 random(seed);
    const auto check = [&](const absl::StatusOr<Result>& got, const Result& expected) {
      finished += got.ok() ? 1 : 0;
      EXPECT_TRUE(!got.ok() || (got->parts == expected.parts && got->handle == expected.handle));
      EXPECT_FALSE(absl::IsInternal(got.status()) || absl::IsInvalidArgument(got.status()))
          << got.status();
    };
    for (int i = 0; i < 250; ++i) {
      const size_t which = random() % handles.size();
      const int64_t steps = random() % 2 == 0 ? INT64_MAX : static_cast<int64_t>(random() % 4);
      const auto action = random() % 10;
      if (action == 0) engine_->weights().Drop(handles[which]);
      if (action == 1 || action == 2) check(Quantize(action == 2, steps), quantized);
      if (action == 3 || action == 4)
        check(Put(static_cast<char>(0x30 + which), steps), {{}, handles[which]});
      if (action > 4) check(Multiply(handles[which], steps), products[which]);
    }
  };
  std::vector<std::future<void>> callers(8);
  for (int i = 0; i < 8; ++i) callers[i] = std::async(std::launch::async, caller, i);
  for (auto& one : callers) one.get();
  EXPECT_GT(finished, 100);

  for (const std::string& handle : handles) engine_->weights().Drop(handle);
  const auto held = [&] {
    return engine_->devices()[0]->memory().used() + engine_->devices()[0]->load().used() +
           engine_->pool().stats().slots_in_use + engine_->regions().budget().used();
  };
  for (int i = 0; i < 60'000 && held() != 0; ++i)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  EXPECT_EQ(held(), 0);
}

}  // namespace
}  // namespace quantd::test
