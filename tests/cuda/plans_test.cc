// Every launch that the matmul's planner can choose, whether or not it does on this GPU. Each
// buffer is its own allocation, so that compute-sanitizer sees any overrun.
#include <set>

#include "kernels/cuda/matmul/plan.h"
#include "server/backend/driver.h"
#include "server/runtime/program.h"
#include "tests/support/servers.h"

namespace quantd::test {
namespace {

using cuda::MatmulPlan;

void MustSucceed(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

// Makes each odd row of x pick one column of the weights, so that its outputs are exact.
Tensor WithUnitRows(const Tensor& x) {
  const int64_t k = x.info.shape[1];
  std::vector<float> values = ValuesOf(x);
  for (int64_t row = 1; row < x.info.shape[0]; row += 2) {
    for (int64_t col = 0; col < k; ++col) values[row * k + col] = col == row / 2 * 37 % k ? 1 : 0;
  }
  return MakeTensor(x.info.dtype, x.info.shape, values);
}

struct Case {
  std::string spec;
  DType dtype = DType::kF16;
  int64_t m = 1;
  // N and K.
  Shape shape;
  // Plans with any other split are left out.
  std::set<int> splits = {1, 2, 3, 4, 6, 8};
  std::optional<DType> x = {};
  bool transpose = true;
  std::optional<DType> activations = {};
  bool unit_rows = false;
};

class PlansTest : public testing::Test {
 protected:
  void SetUp() override {
    const auto backend = server::OpenCudaBackend(SmallOptions().engine.backend);
    if (!backend.ok()) {
      NoGpu(backend.status());
      return;
    }
    MustSucceed(cuda::QueryGpu(gpu_));
    // With room for few blocks, each takes several tiles, and a last wave is cut into many tails.
    gpu_.multiprocessors = 5;
  }

  void* Poisoned(int64_t bytes) {
    void* memory = nullptr;
    bytes = format::RoundUp(bytes, 4);
    MustSucceed(cudaMalloc(&memory, bytes));
    memory_.emplace_back(memory, cudaFree);
    MustSucceed(cudaMemset(memory, 0xff, bytes));
    return memory;
  }

  void* Upload(ByteView bytes) {
    void* memory = Poisoned(std::ssize(bytes));
    MustSucceed(cudaMemcpy(memory, bytes.data(), bytes.size(), cudaMemcpyHostToDevice));
    return memory;
  }

  std::vector<MatmulPlan> PlansFor(const ops::MatmulTask& task, const std::set<int>& splits) const {
    std::vector<MatmulPlan> plans = cuda::AllPlans(gpu_, task);
    std::ranges::copy(cuda::AllPlans(gpu_.Portable(), task), std::back_inserter(plans));
    std::erase_if(plans, [&](const MatmulPlan& plan) { return !splits.contains(plan.splits); });
    EXPECT_FALSE(plans.empty());
    return plans;
  }

  void CheckEveryPlan(const Case& one) {
    const int64_t m = one.m;
    const Shape stored = one.transpose ? one.shape : Shape{one.shape[1], one.shape[0]};
    const QuantizedTensor weights =
        Must(Reference().Quantize(Gaussian(one.dtype, stored, random_), Spec(one.spec)));
    const Tensor dense =
        one.transpose ? PackedWeights(weights) : Must(Reference().Dequantize(weights));
    Tensor x = Gaussian(one.x.value_or(one.dtype), {m, one.shape[1]}, random_);
    if (one.unit_rows) x = WithUnitRows(x);
    const Tensor bias = Gaussian(one.dtype, {one.shape[0]}, random_);
    const MatmulOptions options{one.transpose, bias, {}, {}, one.activations};
    const Tensor reference = Must(Reference().Matmul(weights, x, options));

    const MatmulOp op{weights.info, x.info, one.transpose, one.dtype, {}, one.activations};
    std::map<std::string, ByteView> parts = QuantizedView(weights).parts;
    parts.insert({{"x", x.data}, {"bias", bias.data}});
    const server::Program program(op);
    Tensor y = reference;
    void* output = Poisoned(std::ssize(y.data));
    server::Memory memory{.constants = Upload(program.constants())};
    memory.operands.Set("y", output);
    for (const auto& [name, bytes] : parts) memory.operands.Set(name, Upload(bytes));
    const std::array<uint64_t, 1> no_fault = {};
    cuda::Context context{gpu_, nullptr, nullptr,
                          static_cast<format::Fault*>(Upload(AsBytes(no_fault)))};
    if (const int64_t bytes = program.WorkspaceBytes(cuda::Sizer(gpu_)); bytes > 0) {
      memory.workspace = Poisoned(bytes);
      MustSucceed(cuda::Run(program.Setup(memory).tasks, context));
    }
    const auto task = std::get<ops::MatmulTask>(program.Tasks({0, m}, memory).tasks.at(0));

    for (const MatmulPlan& plan : PlansFor(task, one.splits)) {
      SCOPED_TRACE(testing::Message() << one.spec << " " << Name(one.dtype) << ", x in "
                                      << Name(x.info.dtype) << ", " << plan.Name());
      context.scratch = Poisoned(cuda::ScratchBytes(task, plan));
      const auto run = [&] {
        MustSucceed(cudaMemset(output, 0xff, y.data.size()));
        MustSucceed(cuda::Run(task, plan, context));
        MustSucceed(cudaMemcpy(y.data.data(), output, y.data.size(), cudaMemcpyDeviceToHost));
        return y.data;
      };
      const std::vector<uint8_t> first = run();
      EXPECT_TRUE(SameBytes(run(), first));
      EXPECT_TRUE(one.spec.starts_with("int8") ? SameBytes(y.data, reference.data)
                                               : IsProduct(y, x, dense, options));
      const size_t row_bytes = y.data.size() / m;
      for (int64_t row = 1; one.unit_rows && row < m; row += 2) {
        EXPECT_TRUE(SameBytes(ByteView(y.data).subspan(row * row_bytes, row_bytes),
                              ByteView(reference.data).subspan(row * row_bytes, row_bytes)))
            << "row " << row;
      }
    }
    memory_.clear();
  }

 private:
  cuda::Gpu gpu_;
  std::vector<std::shared_ptr<void>> memory_;
  Random random_{11};
};

// These have more steps than stages, and a short last one. N is a multiple of 4 in only one shape.
TEST_F(PlansTest, EveryTileAndSplitOfManyRows) {
  CheckEveryPlan({"affine:group=32", DType::kF16, 270, {500, 1312}});
}

TEST_F(PlansTest, EveryTileAndSplitOfFewRows) {
  CheckEveryPlan({"affine:group=32", DType::kBF16, 7, {131, 4640}});
}

// Of five blocks, the last wave leaves from one to four idle.
TEST_F(PlansTest, EveryCutOfALastWave) {
  for (const int64_t n : {768, 896, 1020, 1152})
    CheckEveryPlan({"int4", DType::kF16, 40, {n, 1920}, {1}});
}

TEST_F(PlansTest, EveryTileOfAnOddWidth) {
  for (const DType x : {DType::kF16, DType::kBF16})
    CheckEveryPlan({"affine", DType::kF16, 70, {765, 384}, {1, 3}, x});
}

TEST_F(PlansTest, EveryTileAndSplitOfInt8) {
  CheckEveryPlan({"int8", DType::kF16, 270, {500, 1312}});
  CheckEveryPlan({"int8", DType::kBF16, 7, {131, 4641}});
  CheckEveryPlan({"int8:threshold=3", DType::kF16, 20, {132, 400}, {1, 2}});
}

TEST_F(PlansTest, EveryPairOfTypes) {
  for (const DType dtype : kFloatTypes) {
    for (const DType x : kFloatTypes) {
      for (const int64_t m : {3, 100}) CheckEveryPlan({"int4", dtype, m, {252, 640}, {1, 2}, x});
    }
  }
}

TEST_F(PlansTest, WeightsInF32) {
  for (const char* spec : {"affine:group=32", "affine:bits=8", "nf4", "fp8", "q4_k", "mxfp4"})
    CheckEveryPlan({spec, DType::kF32, 100, {252, 1280}, {1, 3}});
}

TEST_F(PlansTest, WeightsStoredAcross) {
  for (const char* spec : {"int4:symmetric=false", "affine:group=32", "nf4", "q8_0", "rowwise"}) {
    for (const DType dtype : kFloatTypes)
      CheckEveryPlan({spec, dtype, 70, {256, 650}, {1, 2}, dtype, false});
  }
}

TEST_F(PlansTest, RowsThatCutABlock) {
  for (const int64_t k : {650, 651}) CheckEveryPlan({"nf4", DType::kF16, 70, {252, k}, {1, 2}});
}

TEST_F(PlansTest, ActivationsInFp8) {
  for (const char* spec :
       {"fp8:scale=channel", "fp8:scale=block", "int4", "int4:symmetric=false"}) {
    for (const DType dtype : {DType::kF16, DType::kBF16})
      CheckEveryPlan({spec, dtype, 270, {252, 640}, {1, 2}, dtype, true, DType::kF8E4M3});
  }
}

class UnpackersTest : public PlansTest, public testing::WithParamInterface<std::string> {};

TEST_P(UnpackersTest, InEveryKernel) {
  for (const DType dtype : {DType::kF16, DType::kBF16}) {
    const std::string& spec = GetParam();
    // Where it can, the last chunk is short.
    const Shape shape = {136, spec.ends_with("_k") || spec == "iq4_xs"
                                  ? 512
                                  : (std::ranges::count(BlockSpecs(), spec) > 0 ? 352 : 384)};
    for (const int64_t m : {1, 11, 40}) {
      Case one{spec, dtype, m, shape, {m == 11 ? 2 : 1}};
      CheckEveryPlan(one);
      one.m += 1;
      one.unit_rows = spec != "nvfp4";
      CheckEveryPlan(one);
    }
  }
}

// At 2 bits and with a 4-bit table, the size of a group chooses between two unpackers.
INSTANTIATE_TEST_SUITE_P(Plans, UnpackersTest,
                         testing::Values("affine:bits=2,group=128", "affine:bits=2,group=64",
                                         "affine:bits=4,group=64", "affine:bits=8,group=32",
                                         "rowwise:bits=2", "rowwise:bits=4", "rowwise:bits=8",
                                         "nf4:block=32", "nf4", "fp4:block=128",
                                         "blockwise8:block=64", "fp8:scale=block",
                                         "int4:symmetric=false"));

INSTANTIATE_TEST_SUITE_P(PlansOfBlocks, UnpackersTest, testing::ValuesIn(BlockSpecs()));

constexpr cuda::Gpu kH100 = {132, 227 << 10, true, {0, 132, 66, 39, 30, 22, 17, 15, 15}};

// The planner needs no GPU.
TEST(Planner, FitsEveryGpuAndReachesEveryKernel) {
  const std::vector<cuda::Gpu> gpus = {
      kH100, {108, 163 << 10, false, {}, 1446, 8}, {58, 99 << 10, false, {}, 147, 16}};
  std::set<MatmulPlan::Kernel> seen;
  for (const cuda::Gpu& gpu : gpus) {
    for (const std::string& spec : FloatSpecs()) {
      for (const int64_t m : {1, 8, 9, 16, 17, 100, 700, 100000}) {
        for (const int64_t k : {128, 11008, 1 << 18}) {
          const DType dtype = m == 17 ? DType::kF32 : DType::kF16;
          const MatmulOp op{{Spec(spec), {dtype, {1024, k}}}, {dtype, {m, k}}};
          const server::Program program(op);
          const auto task = std::get<ops::MatmulTask>(program.Tasks({0, m}, {}).tasks.at(0));
          const MatmulPlan plan = cuda::PlanMatmul(gpu, task);
          seen.insert(plan.kernel);
          EXPECT_TRUE(gpu.hopper || plan.kernel != MatmulPlan::Kernel::kHopper);
          EXPECT_EQ(plan.packed.bytes(), program.WorkspaceBytes(cuda::Sizer(gpu)));
          EXPECT_LE(plan.shared_bytes, gpu.hopper ? gpu.shared_bytes : 99 << 10);
          EXPECT_EQ(plan.kernel == MatmulPlan::Kernel::kPlain,
                    dtype == DType::kF32 && spec.ends_with("trailer_f32"))
              << spec;
          if (spec.starts_with("int8")) {
            EXPECT_LE(format::CeilDiv(k, plan.splits) * 128 * 128, INT32_MAX);
          }
        }
      }
    }
  }
  EXPECT_EQ(seen.size(), 4);
}

TEST(Planner, CutsOnlyALastWaveThatLeavesBlocksIdle) {
  const auto cut_of = [](int64_t tiles) {
    const MatmulOp op{{Spec("int4"), {DType::kF16, {128 * tiles, 16384}}},
                      {DType::kF16, {256, 16384}}};
    const server::Program program(op);
    return cuda::PlanMatmul(kH100,
                            std::get<ops::MatmulTask>(program.Tasks({0, 256}, {}).tasks.at(0)))
        .cut;
  };
  EXPECT_EQ(cut_of(2 * 132).tiles, 0);
  const cuda::Cut cut = cut_of(132 + 88);
  EXPECT_EQ(cut.tiles, 88);
  EXPECT_EQ(cut.tails(), 2);
}

}  // namespace
}  // namespace quantd::test
