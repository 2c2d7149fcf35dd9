// quantctl as a program, against a server.
#include "tests/cli/programs.h"

namespace quantd::test {
namespace {

using convert::StoredTensor;

StoredTensor Stored(const TensorView& tensor) { return StoredTensor::Of(tensor.info, tensor.data); }

std::vector<std::string> KeysOf(const convert::SafetensorsFile& file) {
  std::vector<std::string> keys;
  keys.reserve(file.tensors.size());
  for (const auto& tensor : file.tensors) keys.push_back(tensor.first);
  return keys;
}

class QuantctlTest : public ProgramTest {
 protected:
  QuantctlTest() {
    const std::vector<uint8_t> flags = {1, 0, 1};
    Save("model",
         {{"fc.weight", Stored(weight_)},
          {"fc.bias", Stored(bias_)},
          {"étrange nom", Stored(Gaussian(DType::kF32, {5, 50}, random_))},
          {"experts", Stored(Gaussian(DType::kF16, {2, 3, 64}, random_))},
          {"step", Stored(Filled(DType::kF32, {}, 3))},
          {"mask", {"BOOL", {3}, flags}}},
         {{"format", "pt"}});
  }

  std::string Command(const std::string& arguments) const {
    return "quantctl --server " + server_.address() + " " + arguments;
  }
  Finished Run(const std::string& arguments) const { return Shell(Command(arguments)); }

  void CopyGolden(const std::string& name) const {
    std::filesystem::copy_file(DataPath("golden/" + name + ".safetensors"), Path(name));
  }

  TestServer server_;
  Random random_{5};
  const Tensor weight_ = Gaussian(DType::kBF16, {200, 256}, random_);
  const Tensor bias_ = Gaussian(DType::kBF16, {200}, random_);
};

TEST_F(QuantctlTest, EveryFormatComesBackWithNoFlags) {
  const Tensor x = Gaussian(DType::kBF16, {2, 3, 256}, random_);
  Save("x", {{"hidden", Stored(x)}});
  const convert::SafetensorsFile original = Load("model");
  for (const std::string& spec : FloatSpecs()) {
    SCOPED_TRACE(spec);
    ASSERT_TRUE(Run("quantize model q --scheme " + spec).With(0, "rel. error"));
    ASSERT_TRUE(Run("dequantize q back").With(0, "fc.weight"));
    const convert::SafetensorsFile back = Load("back");
    const QuantizedTensor expected = Must(Reference().Quantize(weight_, Spec(spec)));
    EXPECT_EQ(KeysOf(back), KeysOf(original));
    EXPECT_EQ(back.metadata, original.metadata);
    EXPECT_EQ(Must(back.View("fc.weight")).info, weight_.info);
    EXPECT_TRUE(
        SameBytes(back.Find("fc.weight")->bytes, Must(Reference().Dequantize(expected)).data));
    for (const char* key : {"fc.bias", "experts", "step", "mask"}) {
      EXPECT_TRUE(SameBytes(back.Find(key)->bytes, original.Find(key)->bytes)) << key;
    }
    ASSERT_TRUE(Run("matmul q x y --weight fc.weight --bias fc.bias").With(0, "bf16 [2, 3, 200]"));
    EXPECT_TRUE(SameBytes(Load("y").Find("y")->bytes,
                          Must(Reference().Matmul(expected, x, {true, bias_})).data));
  }
}

TEST_F(QuantctlTest, WritesEachLibrarysKeys) {
  const std::map<std::string, std::vector<std::string>> cases = {
      {"affine", {"fc.biases", "fc.scales", "fc.weight"}},
      {"nf4:nested=true",
       {"fc.weight", "fc.weight.absmax", "fc.weight.nested_absmax", "fc.weight.nested_quant_map",
        "fc.weight.quant_map", "fc.weight.quant_state.bitsandbytes__nf4"}},
      {"int8", {"fc.SCB", "fc.weight", "fc.weight_format"}},
      {"fp8", {"fc.weight", "fc.weight_scale"}},
      {"int4:symmetric=false",
       {"fc.weight_packed", "fc.weight_scale", "fc.weight_shape", "fc.weight_zero_point"}}};
  Save("one", {{"fc.weight", Stored(weight_)}});
  for (const auto& [spec, keys] : cases) {
    ASSERT_TRUE(Run("quantize one q --scheme " + spec).With(0));
    EXPECT_EQ(KeysOf(Load("q")), keys);
  }
}

TEST_F(QuantctlTest, SaysWhatItLeftAndWhy) {
  const Finished run = Run("quantize model q --scheme affine --exclude step");
  for (const char* reason :
       {"shape [200] is not a matrix", "shape [5, 50] must be a multiple of 64", "dtype is BOOL",
        "matches --exclude"}) {
    EXPECT_TRUE(run.With(0, reason));
  }
  // A second pass leaves the first one's scales alone, and both come back.
  EXPECT_TRUE(Run("quantize q q --scheme nf4").With(0, "is part of a quantized tensor"));
  EXPECT_TRUE(Run("dequantize q back").With(0, "2 dequantized"));
  EXPECT_TRUE(
      Run("quantize model q --scheme int8:threshold=3").With(0, "outlier columns are zero"));
}

TEST_F(QuantctlTest, IncludeTakesAnyRankOrFails) {
  EXPECT_TRUE(
      Run("quantize --include experts --include bias model q --scheme nf4").With(0, "2 quantized"));
  EXPECT_TRUE(Run("quantize model out --scheme affine --include bias")
                  .With(1, "fc.bias: affine: shape [200] must have at least 2"));
  EXPECT_TRUE(
      Run("quantize model out --scheme affine --include wieght").With(1, "matches no tensor"));
  EXPECT_TRUE(
      Run("quantize model out --scheme affine --include '*'").With(1, "not a regular expression"));
  EXPECT_TRUE(Run("quantize model out --scheme affine:bits=7").With(2, "bits=7"));
  EXPECT_FALSE(std::filesystem::exists(Path("out")));
}

TEST_F(QuantctlTest, ReportsTheErrorThatThereIs) {
  // At 2 bits the grid is 0, 1, 2, 3, so only the 1.25 is off: by 0.25, against a norm of 3.25.
  std::vector<float> values(32);
  values[1] = 3;
  values[2] = 1.25;
  Save("one", {{"w", Stored(MakeTensor(DType::kF32, {1, 32}, values))}});
  EXPECT_TRUE(Run("quantize one q --scheme affine:bits=2,group=32,recipe=minmax")
                  .With(0, "4.00      0.0769       0.25"));
}

TEST_F(QuantctlTest, AFailureLeavesTheOldOutputAndNothingElse) {
  Save("bad", {{"a", Stored(weight_)}, {"b", Stored(Filled(DType::kF16, {2, 64}, NAN))}});
  WriteFile("out", "precious");
  EXPECT_TRUE(
      Run("quantize bad out --scheme affine").With(1, "b: values[0, 0] (element 0) is NaN"));
  // As on a full disk, writes fail part of the way.
  EXPECT_TRUE(Shell("trap '' XFSZ; ulimit -f 8; " + Command("quantize model out --scheme affine"))
                  .With(1, "cannot write 'out'"));
  EXPECT_TRUE(Run("quantize model . --scheme affine").With(1, "not a regular file"));
  EXPECT_TRUE(Run("quantize model none/out --scheme affine").With(1, "cannot create 'none/out'"));
  Save("clash", {{"fc.weight", Stored(weight_)}, {"fc.scales", Stored(bias_)}});
  EXPECT_TRUE(Run("quantize clash out --scheme affine").With(1, "two tensors named 'fc.scales'"));
  EXPECT_EQ(Shell("ls -A; cat out").output, "bad\nclash\nmodel\nout\nprecious");
}

TEST_F(QuantctlTest, NamesWhatIsWrongWithAFile) {
  const auto with_header = [](const std::string& header) {
    const std::array<uint64_t, 1> length = {header.size()};
    return std::string(AsBytes(length).begin(), AsBytes(length).end()) + header + "12345678";
  };
  const auto with_tensor = [&](const std::string& fields) {
    return with_header(R"({"w":{"dtype":"F32",)" + fields + "}}");
  };
  const std::map<std::string, std::string> cases = {
      {"", "it is empty"},
      {"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"},
      {"PK\x03\x04 and so on", "PyTorch pickle"},
      {with_header("{oops"), "not a JSON object"},
      {with_header(R"({"w":{},"w":{}})"), "names 'w' twice"},
      {with_header(std::string(64, ' ')).substr(0, 40), "truncated"},
      {with_tensor(R"("shape":[4],"data_offsets":[0,16])"), "truncated"},
      {with_tensor(R"("shape":[3],"data_offsets":[0,8])"), "takes 12 bytes"},
      {with_tensor(R"("shape":[-2],"data_offsets":[0,8])"), "not negative"},
      {with_tensor(R"("shape":[4294967296,4294967296],"data_offsets":[0,0])"), "overflows"},
      {with_header(R"({"__metadata__":{"quantd":"{\"version\":2}"}})"), "needs a later quantctl"}};
  for (const auto& [content, text] : cases) {
    WriteFile("in", content);
    EXPECT_TRUE(Run("quantize in out --scheme affine").With(1, text));
  }
  WriteFile("in", "GGUF and so on");
  EXPECT_TRUE(Run("quantize in out --scheme affine").With(2, "for GGUF files"));
  EXPECT_TRUE(Run("quantize in out --scheme q4_0").With(1, "its version is"));
  EXPECT_TRUE(Run("dequantize missing out").With(1, "cannot open 'missing'"));
  EXPECT_TRUE(Run("dequantize . out").With(1, "has no safetensors file"));
  EXPECT_TRUE(Run("dequantize model out").With(1, "holds no quantized tensor"));
}

TEST_F(QuantctlTest, ReadsOtherLibrariesFiles) {
  for (const std::string name : {"gptq_actorder_g32", "awq_gemm_g32", "ct_pack_asym_g64_f16",
                                 "bnb_nf4_nested_bs64_f32", "fp8_block_bf16"}) {
    CopyGolden(name);
    ASSERT_TRUE(Run("dequantize " + name + " back").With(0));
    const convert::SafetensorsFile back = Load("back");
    EXPECT_TRUE(SameBytes(back.Find("weight")->bytes, back.Find("dq")->bytes)) << name;
  }
  CopyGolden("int8_mm_dequant_bias");
  convert::SafetensorsFile product = Load("int8_mm_dequant_bias");
  const ByteView y = product.tensors.extract("y").mapped().bytes;
  Save("product", product.tensors);
  ASSERT_TRUE(Run("dequantize product back --scheme int8_product").With(0));
  EXPECT_TRUE(SameBytes(Load("back").Find("y")->bytes, y));
}

TEST_F(QuantctlTest, AsksForWhatAFileDoesNotRecord) {
  ASSERT_TRUE(Run("quantize model q --scheme affine:bits=8,group=32").With(0));
  const convert::SafetensorsFile recorded = Load("q");
  Save("mlx", recorded.tensors);
  EXPECT_TRUE(Run("dequantize mlx back").With(1, "--scheme affine:bits=B,group=G"));
  EXPECT_TRUE(Run("dequantize mlx back --scheme affine:bits=4,group=32")
                  .With(1, "should be u32 [200, 32]"));
  EXPECT_TRUE(Run("dequantize mlx back --scheme affine:bits=8,group=32").With(0));

  CopyGolden("gptq_sym_g64");
  EXPECT_TRUE(Run("dequantize gptq_sym_g64 v1").With(0, "read as GPTQ v1"));
  EXPECT_TRUE(Run("dequantize gptq_sym_g64 v2 --scheme gptq:version=2").With(0));
  WriteFile("config.json",
            "\xef\xbb\xbf{\"quantization_config\": {\"checkpoint_format\": \"gptq_v2\"}}\r\n");
  EXPECT_TRUE(Run("dequantize gptq_sym_g64 configured").With(0));
  EXPECT_TRUE(Shell("cmp v2 configured && ! cmp v1 v2").With(0));
}

TEST_F(QuantctlTest, MatmulQuantizesActivationsWhenAsked) {
  ASSERT_TRUE(Run("quantize model q --scheme fp8").With(0));
  const std::string matmul = "matmul q model y --weight fc.weight --input fc.weight --activations ";
  ASSERT_TRUE(Run(matmul + "fp8").With(0));
  const QuantizedTensor weights = Must(Reference().Quantize(weight_, Fp8{}));
  const Tensor y = Must(Reference().Matmul(weights, weight_, {.activations = DType::kF8E4M3}));
  EXPECT_TRUE(SameBytes(Load("y").Find("y")->bytes, y.data));
  EXPECT_FALSE(SameBytes(Must(Reference().Matmul(weights, weight_)).data, y.data));
  EXPECT_TRUE(Run(matmul + "int8").With(2, "fp8"));
}

TEST_F(QuantctlTest, MatmulNamesTheChoices) {
  ASSERT_TRUE(Run("quantize model q --scheme nf4").With(0));
  EXPECT_TRUE(Run("matmul q model y").With(1, "choose with --weight from fc.weight, étrange nom"));
  EXPECT_TRUE(Run("matmul q model y --weight fc.weight").With(1, "choose with --input"));
  EXPECT_TRUE(Run("matmul q model y --weight fc.weight --input fc.bias").With(1, "must be 256"));
  EXPECT_TRUE(Run("matmul q model y --weight fc.weight --input fc.bias --no-transpose")
                  .With(0, "bf16 [256]"));
}

TEST_F(QuantctlTest, OpensFilesOfRecordVersion1) {
  const convert::SafetensorsFile expected =
      Must(convert::SafetensorsFile::Open(DataPath("stored/v1_values.safetensors")));
  ASSERT_TRUE(Run("dequantize '" + DataPath("stored/v1_quantized.safetensors") + "' back").With(0));
  const convert::SafetensorsFile back = Load("back");
  ASSERT_EQ(KeysOf(back), KeysOf(expected));
  for (const auto& [key, tensor] : expected.tensors) {
    EXPECT_EQ(back.Find(key)->info(), tensor.info());
    EXPECT_TRUE(SameBytes(back.Find(key)->bytes, tensor.bytes)) << key;
  }
}

TEST_F(QuantctlTest, DrawsProgressOnlyOnATerminal) {
  const std::string command = Command("quantize model q --scheme affine");
  EXPECT_EQ(Shell(command).output.find('\r'), std::string::npos);
  EXPECT_TRUE(Shell("script -qec '" + command + "' /dev/null </dev/null").With(0, "% fc.weight"));
}

TEST_F(QuantctlTest, BenchTimesBothDirections) {
  EXPECT_TRUE(
      Run("bench --mib 1,40 --concurrency 2 --repeat 1").With(0, "dequantize  40.0 MiB        2"));
}

}  // namespace
}  // namespace quantd::test
