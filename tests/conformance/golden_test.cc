// Every vector of tests/golden, through a server.
#include "tests/support/golden.h"

#include "client/convert/conventions/checkpoint.h"
#include "tests/support/servers.h"

namespace quantd::test {
namespace {

using KeyMap = std::map<std::string, std::string>;

class GoldenTest : public Conformance {
 protected:
  // Quantizes `input`, and expects these parts with the file's types and shapes.
  QuantizedView ExpectQuantizes(const Golden& golden, const std::string& input,
                                const Scheme& scheme, const KeyMap& keys) {
    const QuantizedView expected = golden.Parts(scheme, golden[input].info, keys);
    EXPECT_TRUE(SameParts(Must(client().Quantize(golden[input], scheme)), expected));
    for (const Part& part : Must(Describe(QuantizeOp{expected.info})).outputs) {
      if (!part.ragged) {
        EXPECT_EQ(part.tensor, golden[keys.at(part.name)].info) << part.name;
      }
    }
    return expected;
  }

  // To the type of the expected tensor.
  void ExpectDequantizes(const Golden& golden, QuantizedView view, const std::string& key = "dq") {
    view.info.tensor.dtype = golden[key].info.dtype;
    EXPECT_TRUE(golden.Matches(Must(client().Dequantize(view)), key));
  }

  void ExpectMultiplies(const Golden& golden, const QuantizedView& weights, bool transpose = true) {
    MatmulOptions options{transpose};
    if (golden.Has("bias")) options.bias = golden["bias"];
    const Tensor y = Must(client().Matmul(weights, golden["x"], options));
    EXPECT_EQ(y.info.dtype, golden["x"].info.dtype);
    EXPECT_TRUE(golden.Matches(y, "y"));
  }

  // `keys` are those of plain scales; nested ones add to them.
  template <class S>
  void ExpectBlockwise(const Golden& golden, const std::string& input, KeyMap keys,
                       const std::string& nested_key) {
    S scheme{golden.Param<int>("blocksize"), golden.Param<bool>("nested")};
    if (scheme.nested) {
      keys.insert({{"nested_absmax", nested_key}, {"offset", "offset"}});
      const QuantizedTensor own = Must(client().Quantize(golden[input], scheme));
      EXPECT_TRUE(golden.Matches({{DType::kF32, {1}}, own.parts.at("offset")}, "offset"));
      scheme.offset = ValuesOf(golden["offset"])[0];
    }
    const QuantizedView expected = golden.Parts(scheme, golden[input].info, keys);
    EXPECT_TRUE(SameParts(Must(client().Quantize(golden[input], scheme)), expected));
    ExpectDequantizes(golden, expected);
    if constexpr (S::kBits == 4) {
      convert::LooseParts loose;
      if (scheme.nested) loose["offset"] = ElementsOf<uint8_t>(golden["offset"].data);
      const std::string state = convert::BitsandbytesConvention().State(expected.info, loose);
      const std::string key = convert::KeysFor("weight", expected.info).state;
      EXPECT_TRUE(SameBytes(AsBytes(state), golden[key].data)) << state;
      EXPECT_TRUE(SameBytes(AsBytes(scheme.table()), golden["weight.quant_map"].data));
    }
  }

  // The one quantized tensor that quantctl finds in the file.
  static convert::StoredQuantized Recognized(const Golden& golden) {
    return Must(Must(convert::FindQuantized(golden.file(), {})).at("weight"));
  }

  void ExpectInt4Checkpoint(const Golden& golden, const Scheme& scheme, const KeyMap& keys) {
    const QuantizedView view = golden.Parts(scheme, golden["dq"].info, keys);
    ExpectDequantizes(golden, view);
    ExpectDequantizes(golden, Recognized(golden).view);
    const Tensor x = Gaussian(view.info.tensor.dtype, {5, view.info.tensor.shape[1]}, random_);
    EXPECT_TRUE(IsProduct(Must(client().Matmul(view, x)), x, golden["dq"]));
    if (!golden.Has("codes")) return;
    // With scales of 1, a value is its code less its zero point.
    QuantizedView unscaled = view;
    const Tensor ones = Filled(DType::kF16, golden["scales"].info.shape, 1);
    unscaled.parts["scales"] = ones.data;
    const std::vector<float> values = ValuesOf(Must(client().Dequantize(unscaled)));
    const int64_t k = view.info.tensor.shape[1];
    const int group = golden.Param<int>("group_size");
    const auto order =
        golden.Has("g_idx") ? ElementsOf<int32_t>(golden["g_idx"].data) : std::vector<int32_t>();
    const ByteView codes = golden["codes"].data;
    const ByteView zeros = golden["zeros"].data;
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      const int64_t g = order.empty() ? i % k / group : order[i % k];
      ASSERT_EQ(values[i], codes[i] - zeros[i / k * (k / group) + g]) << i;
    }
  }
};
QUANTD_ON_BACKENDS(GoldenTest, "cpu", "cuda", "cuda_portable");

Affine AffineOf(const Golden& golden, Affine::Recipe recipe = Affine::Recipe::kMlx) {
  return {golden.Param<int>("bits"), golden.Param<int>("group_size"), recipe};
}

KeyMap AffineKeys() { return {{"codes", "wq"}, {"scales", "scales"}, {"biases", "biases"}}; }

TEST_P(GoldenTest, Affine) {
  Golden::ForEach("mlx_affine", 18, [&](const Golden& golden) {
    ExpectDequantizes(golden, ExpectQuantizes(golden, "w", AffineOf(golden), AffineKeys()));
  });
  Golden::ForEach("minmax", 9, [&](const Golden& golden) {
    const Affine scheme = AffineOf(golden, Affine::Recipe::kMinMax);
    ExpectDequantizes(golden, ExpectQuantizes(golden, "w", scheme, AffineKeys()));
  });
}

TEST_P(GoldenTest, AffineMatmul) {
  Golden::ForEach("mlx_matmul", 18, [&](const Golden& golden) {
    const Affine scheme = AffineOf(golden);
    const Shape groups = golden["scales"].info.shape;
    const TensorInfo weights{golden.dtype(), {groups[0], groups[1] * scheme.group}};
    ExpectMultiplies(golden, golden.Parts(scheme, weights, AffineKeys()),
                     golden.Param<bool>("transpose"));
  });
}

TEST_P(GoldenTest, Rowwise) {
  using Placement = Rowwise::Placement;
  Golden::ForEach("rowwise", 12, [&](const Golden& golden) {
    const std::map<Placement, KeyMap> layouts = {
        {Placement::kInline, {{"codes", "inline"}}},
        {Placement::kSeparate, {{"codes", "codes"}, {"scales", "scale"}, {"shifts", "shift"}}},
        {Placement::kTrailer, {{"codes", "trailer"}}}};
    for (const auto& [layout, keys] : layouts) {
      if (!golden.Has(keys.at("codes"))) continue;
      const Rowwise scheme{golden.Param<int>("bits"), layout};
      if (golden.Has("x")) ExpectQuantizes(golden, "x", scheme, keys);
      for (const char* key : {"dq_f32", "dq_f16"}) {
        ExpectDequantizes(golden, golden.Parts(scheme, golden[key].info, keys), key);
      }
    }
  });
  Golden::ForEach("rowwise_fbgemm8", 1, [&](const Golden& golden) {
    const Rowwise scheme{8, Placement::kTrailerF32};
    ExpectDequantizes(golden, ExpectQuantizes(golden, "x", scheme, {{"codes", "trailer"}}),
                      "dq_f32");
  });
}

TEST_P(GoldenTest, Uint4) {
  Golden::ForEach("uint4", 4, [&](const Golden& golden) {
    const Scheme scheme = Spec("uint4:order=" + golden.Param<std::string>("order"));
    ExpectDequantizes(golden, ExpectQuantizes(golden, "values", scheme, {{"codes", "packed"}}),
                      "values");
  });
}

TEST_P(GoldenTest, BuiltInTables) {
  Golden::ForEach("bnb_tables", 1, [&](const Golden& golden) {
    // Every code once, with a scale of 1, decodes to the table.
    std::vector<uint8_t> bytes(256);
    std::iota(bytes.begin(), bytes.end(), 0);
    const std::vector<uint8_t> nibbles = {0x01, 0x23, 0x45, 0x67, 0x89, 0xab, 0xcd, 0xef};
    const std::vector<float> one = {1};
    for (const std::string key : {"dynamic", "nf4", "fp4"}) {
      const bool wide = key == "dynamic";
      ExpectDequantizes(golden,
                        {{Spec(wide ? "blockwise8" : key), golden[key].info},
                         {{"codes", wide ? bytes : nibbles}, {"absmax", AsBytes(one)}}},
                        key);
    }
  });
}

TEST_P(GoldenTest, Blockwise8) {
  Golden::ForEach("bnb_blockwise8", 10, [&](const Golden& golden) {
    ExpectBlockwise<Blockwise8>(golden, "x", {{"codes", "q"}, {"absmax", "absmax"}},
                                "nested_absmax");
  });
}

TEST_P(GoldenTest, Nf4AndFp4) {
  Golden::ForEach("bnb_4bit", 18, [&](const Golden& golden) {
    const KeyMap keys = {{"codes", "weight"}, {"absmax", "weight.absmax"}};
    if (golden.Param<std::string>("quant_type") == "nf4") {
      ExpectBlockwise<Nf4>(golden, "w", keys, "weight.nested_absmax");
    } else {
      ExpectBlockwise<Fp4>(golden, "w", keys, "weight.nested_absmax");
    }
    ExpectDequantizes(golden, Recognized(golden).view);
  });
  Golden::ForEach("bnb_4bit_matmul", 6,
                  [&](const Golden& golden) { ExpectMultiplies(golden, Recognized(golden).view); });
}

TEST_P(GoldenTest, Int8) {
  Golden::ForEach("int8_quant", 6, [&](const Golden& golden) {
    KeyMap keys = {{"codes", "q"}, {"stats", "stats"}};
    if (golden.Has("outlier_cols")) keys["outlier_cols"] = "outlier_cols";
    ExpectDequantizes(golden,
                      ExpectQuantizes(golden, "x", Int8{golden.Param<float>("threshold")}, keys));
  });
  Golden::ForEach("int8_linear", 5, [&](const Golden& golden) {
    QuantizedView weights = Recognized(golden).view;
    weights.info.scheme = Int8{golden.Param<float>("threshold")};
    ExpectMultiplies(golden, weights);
  });
}

TEST_P(GoldenTest, Int8Product) {
  Golden::ForEach("int8_mm_dequant", 2, [&](const Golden& golden) {
    const QuantizedView weights = golden.Parts(Int8{}, {DType::kF16, golden["b"].info.shape},
                                               {{"codes", "b"}, {"stats", "col_stats"}});
    MatmulOptions options{.output = DType::kI32, .x_stats = golden["row_stats"].data};
    EXPECT_TRUE(golden.Matches(Must(client().Matmul(weights, golden["a"], options)), "acc"));

    Int8Product scheme;
    KeyMap keys = {{"codes", "acc"}, {"row_stats", "row_stats"}, {"col_stats", "col_stats"}};
    if (golden.Has("bias")) {
      options.bias = golden["bias"];
      scheme.bias = golden["bias"].info.dtype;
      keys["bias"] = "bias";
    }
    options.output.reset();
    EXPECT_TRUE(golden.Matches(Must(client().Matmul(weights, golden["a"], options)), "y"));
    ExpectDequantizes(golden, golden.Parts(scheme, golden["y"].info, keys), "y");
  });
}

TEST_P(GoldenTest, Fp8) {
  Golden::ForEach("fp8", 7, [&](const Golden& golden) {
    const Scheme scheme = Spec("fp8:scale=" + golden.Param<std::string>("strategy"));
    const KeyMap keys = {{"codes", "weight"}, {"scales", "weight_scale"}};
    ExpectDequantizes(golden, ExpectQuantizes(golden, "w", scheme, keys));
    ExpectDequantizes(golden, Recognized(golden).view);
  });
}

TEST_P(GoldenTest, ReadsInt4Checkpoints) {
  const KeyMap packed = {{"codes", "qweight"}, {"scales", "scales"}, {"zeros", "qzeros"}};
  Golden::ForEach("awq", 2, [&](const Golden& golden) {
    ExpectInt4Checkpoint(golden, Awq{golden.Param<int>("group_size")}, packed);
  });
  Golden::ForEach("gptq", 3, [&](const Golden& golden) {
    KeyMap keys = packed;
    keys["g_idx"] = "g_idx";
    ExpectInt4Checkpoint(golden, Gptq{golden.Param<int>("group_size"), 1, true}, keys);
  });
  Golden::ForEach("ct_pack", 3, [&](const Golden& golden) {
    const Int4 scheme{golden.Param<int>("group_size"), golden.Param<bool>("symmetric"),
                      golden.Has("weight_g_idx")};
    KeyMap keys = {{"codes", "weight_packed"}, {"scales", "weight_scale"}};
    if (!scheme.symmetric) keys["zeros"] = "weight_zero_point";
    if (scheme.g_idx) keys["g_idx"] = "weight_g_idx";
    ExpectInt4Checkpoint(golden, scheme, keys);
  });
}

TEST_P(GoldenTest, W8) {
  Golden::ForEach("ct_int8", 3, [&](const Golden& golden) {
    const KeyMap keys = {{"codes", "weight"}, {"scales", "weight_scale"}};
    ExpectDequantizes(golden, ExpectQuantizes(golden, "w", W8{}, keys));
    ExpectDequantizes(golden, Recognized(golden).view);
  });
}

TEST_P(GoldenTest, Gptq8) {
  Golden::ForEach("gptq8", 2, [&](const Golden& golden) {
    ExpectDequantizes(golden, Recognized(golden).view);
  });
}

TEST_P(GoldenTest, WritesCompressedTensors) {
  for (const DType dtype : kFloatTypes) {
    const nlohmann::json entry = {
        {"file", "ct_quantize_g32_" + std::string(Name(dtype)) + ".safetensors"}};
    SCOPED_TRACE(entry.dump());
    const Golden golden(entry);
    ExpectQuantizes(golden, "w", Int4{32, true},
                    {{"codes", "symmetric.codes"}, {"scales", "symmetric.scales"}});
    ExpectQuantizes(golden, "w", Int4{32, false},
                    {{"codes", "asymmetric.codes"},
                     {"scales", "asymmetric.scales"},
                     {"zeros", "asymmetric.zeros"}});
  }
}

using BlockGoldenTest = GoldenTest;
QUANTD_ON_BACKENDS(BlockGoldenTest, "cpu", "cuda");

TEST_P(BlockGoldenTest, Ggml) {
  Golden::ForEach("gguf", 13, [&](const Golden& golden) {
    const auto name = golden.Param<std::string>("type");
    const Scheme scheme = Spec(name == "MXFP4" ? "mxfp4:recipe=ggml" : name);
    ExpectDequantizes(golden, ExpectQuantizes(golden, "x", scheme, {{"codes", "blocks"}}));
    if (!golden.Has("importance")) return;
    const TensorView importance = golden["importance"];
    const QuantizedTensor weighted = Must(client().QuantizeWith(
        golden["x"], scheme, {NearestMethod{importance.info}, importance.data}));
    EXPECT_TRUE(SameBytes(weighted.parts.at("codes"), golden["blocks_imatrix"].data));
    ExpectDequantizes(golden, weighted, "dq_imatrix");
  });
}

TEST_P(BlockGoldenTest, CompressedTensors) {
  Golden::ForEach("ct_microscaled", 11, [&](const Golden& golden) {
    KeyMap keys = {{"codes", golden.Has("weight") ? "weight" : "weight_packed"},
                   {"scales", "weight_scale"}};
    if (golden.Has("weight_global_scale")) keys["global_scale"] = "weight_global_scale";
    const Scheme scheme = Spec(golden.Param<std::string>("mode"));
    ExpectDequantizes(golden, ExpectQuantizes(golden, "w", scheme, keys));
    ExpectDequantizes(golden, Recognized(golden).view);
  });
}

TEST_P(BlockGoldenTest, Mlx) {
  const KeyMap keys = {{"codes", "wq"}, {"scales", "scales"}};
  const auto scheme_of = [](const Golden& golden) {
    return Spec(golden.Param<std::string>("mode") + ":recipe=mlx");
  };
  Golden::ForEach("mlx_fp", 9, [&](const Golden& golden) {
    ExpectDequantizes(golden, ExpectQuantizes(golden, "w", scheme_of(golden), keys));
  });
  Golden::ForEach("mlx_fp_matmul", 6, [&](const Golden& golden) {
    const Shape groups = golden["scales"].info.shape;
    const TensorInfo weights{golden.dtype(),
                             {groups[0], groups[1] * golden.Param<int>("group_size")}};
    ExpectMultiplies(golden, golden.Parts(scheme_of(golden), weights, keys),
                     golden.Param<bool>("transpose"));
  });
}

}  // namespace
}  // namespace quantd::test
