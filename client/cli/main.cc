// quantctl's arguments.
#include <absl/strings/ascii.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <csignal>
#include <functional>
#include <iostream>

#include "client/cli/commands.h"
#include "client/cli/report.h"
#include "common/process.h"
#include "common/status.h"

namespace quantd::cli {
namespace {

// Enough to keep a GPU's bus busy. Each region takes the server some milliseconds to pin.
constexpr int64_t kStagingBytes = 256 << 20;

// What `parse` gives, with any FormatError as the flag's.
template <class Parser>
auto Parsed(const std::string& flag, const Parser& parse) {
  try {
    return parse();
  } catch (const FormatError& error) {
    throw CLI::ValidationError(flag, Printable(error.what()));
  }
}

// An option that the format layer parses.
template <class Target, class Parser>
CLI::Option* AddParsed(CLI::App& command, const std::string& flag, Target& target, Parser parse,
                       const std::string& help) {
  const auto assign = [&target, flag, parse](const std::string& text) {
    target = Parsed(flag, [&] { return parse(absl::AsciiStrToLower(text)); });
  };
  return command.add_option_function<std::string>(flag, assign, help);
}

// Calls `add` each time that it is given, once the options that were added before it are known.
CLI::Option* AddRepeated(CLI::App& command, const std::string& flag,
                         const std::function<void(const std::string&)>& add,
                         const std::string& help) {
  const auto add_all = [flag, add](const std::vector<std::string>& texts) {
    for (const std::string& text : texts) Parsed(flag, [&] { add(text); });
  };
  return command.add_option_function<std::vector<std::string>>(flag, add_all, help)
      ->allow_extra_args(false);
}

// For an input that is no GGUF file.
Scheme SchemeFor(const std::string& in, const std::string& spec) {
  const bool mix = Checked([&] { return convert::Mix::Named(spec); }).ok();
  Require(!mix || ParseScheme(spec).ok(), spec, " is for a GGUF file, and ", in,
          " is none; llama.cpp's convert_hf_to_gguf.py makes one");
  return format::ParseSpec(spec);
}

// Refuses the option unless the input is a GGUF file, or with `gguf` false unless it is none.
void RestrictTo(bool gguf, const std::string& in, CLI::Option* option) {
  option->check([gguf, &in](const std::string& /*text*/) -> std::string {
    if (convert::IsGguf(in) == gguf) return "";
    return gguf ? "it is only for a GGUF file" : "it is not for a GGUF file";
  });
}

void AddImatrix(CLI::App& command, const std::string& in, std::string& path) {
  RestrictTo(true, in,
             command.add_option("--imatrix", path, "For GGUF: importance from llama-imatrix")
                 ->type_name("FILE"));
}

template <class Target>
CLI::Option* AddScheme(CLI::App& command, Target& target, const std::string& help) {
  return AddParsed(command, "--scheme", target, format::ParseSpec, help)->type_name("SPEC");
}

void AddDType(CLI::App& command, std::optional<DType>& target, const std::string& help) {
  AddParsed(command, "--dtype", target, DTypeNamed, help)->type_name("TYPE");
}

constexpr const char* kHintHelp = "What a file from another library does not record";

void AddFilters(CLI::App& command, convert::Filters& filters) {
  command.add_option("--include", filters.include, "Quantize these tensors only")
      ->type_name("REGEX")
      ->allow_extra_args(false);
  command.add_option("--exclude", filters.exclude, "Leave these tensors as they are")
      ->type_name("REGEX")
      ->allow_extra_args(false);
}

Method MethodNamed(const std::string& name) {
  Require(name != GptqMethod::kName, "gptq needs activations; use python -m quantd calibrate");
  Require(name == NearestMethod::kName || name == SearchMethod::kName, "'", name,
          "' is not nearest or search");
  return name == SearchMethod::kName ? Method(SearchMethod()) : Method();
}

// `methods` gives those that --method has named. Options are applied in the order of their adding.
void AddSignedScales(CLI::App& command, const std::function<std::span<Method>()>& methods) {
  const auto allow = [methods](int64_t count) {
    bool searched = false;
    for (Method& method : methods()) {
      if (auto* search = std::get_if<SearchMethod>(&method)) {
        search->signed_scales = count > 0;
        searched = true;
      }
    }
    if (!searched) throw CLI::ValidationError("--signed-scales", "it needs --method search");
  };
  command.add_flag_function("--signed-scales,!--no-signed-scales", allow,
                            "Whether symmetric int4 may have negative scales; by default it may");
}

void AddJobs(CLI::App& command, int& jobs) {
  command.add_option("--jobs", jobs, "Tensors at a time")
      ->check(CLI::Range(1, 256))
      ->capture_default_str();
}

void AddOutput(CLI::App& command, const std::string& in, convert::OutputOptions& output) {
  command.add_option("OUT", output.path, "The file or the directory to write")->required();
  command.add_flag("--dry-run", output.dry_run, "Show the plan and the size; needs no server");
  command.add_option("--shard-mib", output.shard_mib, "A directory's shards are cut at this size")
      ->check(CLI::Range(1, 1 << 24))
      ->capture_default_str();
  RestrictTo(true, in,
             command.add_flag("--keep-split", output.keep_split,
                              "For GGUF: as many files as the input has"));
  AddJobs(command, output.jobs);
}

constexpr const char* kInputHelp =
    "A safetensors or GGUF file, a Hugging Face model's directory, or its id";

void Define(CLI::App& command, QuantizeArgs& args) {
  command.add_option("IN", args.in, kInputHelp)->required();
  AddOutput(command, args.in, args.output);
  convert::Recipe& recipe = args.recipe;
  const auto set_scheme = [&args](const std::string& spec) {
    if (convert::IsGguf(args.in)) {
      args.gguf.mix = Parsed("--scheme", [&] { return convert::Mix::Named(spec); });
    } else {
      args.recipe.scheme = Parsed("--scheme", [&] { return SchemeFor(args.in, spec); });
    }
  };
  command
      .add_option_function<std::string>(
          "--scheme", set_scheme, "Such as affine:bits=4,group=64 or nf4; for GGUF, such as Q4_K_M")
      ->type_name("SPEC")
      ->required();
  AddParsed(command, "--method", recipe.method, MethodNamed,
            "How codes are chosen: nearest, the default, or search")
      ->type_name("METHOD");
  AddSignedScales(command, [&recipe] { return std::span(&recipe.method, 1); });
  const auto add_rule = [&args](const std::string& text) {
    convert::IsGguf(args.in) ? args.gguf.rules.push_back(convert::GgufRule::Parse(text))
                             : args.recipe.rules.push_back(convert::Rule::Parse(text));
  };
  AddRepeated(command, "--rule", add_rule, "Another scheme for these tensors")
      ->type_name("REGEX=SPEC");
  AddImatrix(command, args.in, args.gguf.imatrix);
  RestrictTo(
      true, args.in,
      command.add_flag("--pure", args.gguf.pure, "For GGUF: one type for all tensors, and no mix"));
  const auto set_dynamic = [&recipe](const std::string& /*text*/) {
    recipe.dynamic_activations = true;
  };
  RestrictTo(false, args.in,
             command
                 .add_option_function<std::string>(
                     "--activations", set_dynamic,
                     "Have the engine quantize them too: W8A8, with fp8 or int8")
                 ->check(CLI::IsMember({"dynamic"}, CLI::ignore_case)));
  AddFilters(command, recipe.filters);
  command.add_flag("--skip-error", args.skip_error, "Do not measure the error");
  command.add_option("--calibration", args.calibration, "Used by python -m quantd calibrate")
      ->type_name("FOLDER");
  command.add_flag("--force", args.force, "Write a model that no engine is known to load");
}

void Define(CLI::App& command, CompareArgs& args) {
  command.add_option("IN", args.in, kInputHelp)->required();
  const auto add_scheme = [&args](const std::string& spec) {
    convert::IsGguf(args.in) ? args.mixes.push_back(convert::Mix::Named(spec))
                             : args.schemes.push_back(SchemeFor(args.in, spec));
  };
  AddRepeated(command, "--scheme", add_scheme, "Give it once for each scheme")
      ->type_name("SPEC")
      ->required();
  AddImatrix(command, args.in, args.imatrix);
  const auto add_method = [&args](const std::string& name) {
    return args.methods.emplace_back(MethodNamed(name));
  };
  AddParsed(command, "--method", std::ignore, add_method,
            "nearest, the default, or search; or both")
      ->type_name("METHOD")
      ->trigger_on_parse();
  AddSignedScales(command, [&args] { return std::span(args.methods); });
  AddFilters(command, args.filters);
  AddJobs(command, args.jobs);
  command.add_option("--worst", args.worst, "Layers to show for each scheme")
      ->check(CLI::NonNegativeNumber)
      ->capture_default_str();
  command.add_flag("--json", args.json, "Print JSON, with every layer");
}

void Define(CLI::App& command, DequantizeArgs& args) {
  command.add_option("IN", args.in, kInputHelp)->required();
  AddOutput(command, args.in, args.output);
  RestrictTo(false, args.in, AddScheme(command, args.hints.scheme, kHintHelp));
  AddDType(command, args.hints.dtype,
           "f32, f16 or bf16; by default the type that they had, or for GGUF f32");
}

void Define(CLI::App& command, LayersArgs& args) {
  command.add_option("IN", args.in, "A quantized model's directory, or its id on the hub")
      ->required();
}

void Define(CLI::App& command, MatmulArgs& args) {
  command.add_option("WEIGHTS", args.weights, "A safetensors file with quantized weights")
      ->required();
  command.add_option("X", args.x, "A safetensors file with the activations")->required();
  command.add_option("OUT", args.out, "The file to write, with one tensor, y")->required();
  command.add_option("--weight", args.weight, "The weights' name, if there are several");
  command.add_option("--input", args.input, "The activations' name, if there are several");
  command.add_option("--bias", args.bias, "A tensor of WEIGHTS to add to each row");
  command.add_option("--input-stats", args.input_stats,
                     "For i8 activations, their statistics in X");
  command.add_flag("--transpose,!--no-transpose", args.transpose,
                   "Weights are [N, K] (the default), or [K, N]");
  command.add_option_function<float>(
      "--threshold", [&args](float value) { args.threshold = value; },
      "With int8 weights, the activations' outlier threshold");
  AddScheme(command, args.scheme, kHintHelp);
  AddDType(command, args.dtype, "The type of y");
  command
      .add_option_function<std::string>(
          "--activations",
          [&args](const std::string& /*text*/) { args.activations = DType::kF8E4M3; },
          "Quantize each row of X first")
      ->check(CLI::IsMember({"fp8"}, CLI::ignore_case));
}

void Define(CLI::App& command, BenchArgs& args) {
  AddScheme(command, args.scheme, "By default affine:bits=4,group=64");
  command.add_option("--mib", args.sizes_mib, "Tensor sizes")
      ->delimiter(',')
      ->check(CLI::Range(1, 1 << 20))
      ->capture_default_str();
  command.add_option("--concurrency", args.concurrency, "Numbers of callers")
      ->delimiter(',')
      ->check(CLI::Range(1, 1024))
      ->capture_default_str();
  command.add_option("--repeat", args.repeat, "Bulk calls by each caller")
      ->check(CLI::Range(1, 1 << 20))
      ->capture_default_str();
  command.add_option("--rows", args.rows, "Rows of x, for matmuls on resident 4096x4096 weights")
      ->delimiter(',')
      ->check(CLI::Range(1, 4096))
      ->capture_default_str();
  command.add_option("--seconds", args.seconds, "For each matmul's measurement; 0 leaves them out")
      ->check(CLI::NonNegativeNumber)
      ->capture_default_str();
}

void DefineConnection(CLI::App& app, ClientOptions& options) {
  app.add_option("--server", options.address)->type_name("ADDR[,ADDR...]")->capture_default_str();
  const auto tls = [&options]() -> TlsOptions& {
    return options.tls ? *options.tls : options.tls.emplace();
  };
  const auto add_tls = [&](const char* flag, std::string TlsOptions::* field, const char* help) {
    const auto set = [tls, field](const std::string& value) { tls().*field = value; };
    app.add_option_function<std::string>(flag, set, help);
  };
  app.add_flag_callback("--tls", tls, "Use TLS; every --tls-* option implies it");
  add_tls("--tls-ca", &TlsOptions::ca_file, "A PEM file of authorities; by default the system's");
  add_tls("--tls-cert", &TlsOptions::cert_file, "A PEM file with a certificate, for mutual TLS");
  add_tls("--tls-key", &TlsOptions::key_file, "A PEM file with its private key");
  add_tls("--tls-server-name", &TlsOptions::server_name, "The name in the server's certificate");
  app.add_option("--token-file", options.token_file,
                 "A file with a bearer token; or set QUANTD_TOKEN");
  app.add_option("--connections", options.connections,
                 "To each server; by default 2 to 4, by the cores")
      ->check(CLI::Range(1, 256));
  app.add_option_function<double>(
         "--retry-timeout",
         [&options](double seconds) { options.retry_timeout = absl::Seconds(seconds); },
         "Seconds for which a failed call is tried again; by default 5")
      ->check(CLI::NonNegativeNumber);
}

int Fail(const std::string& message) {
  std::cout.flush();
  std::cerr << "quantctl: " << Printable(message) << '\n';
  return 1;
}

int Main(int argc, char** argv) {
  CLI::App app(
      "Quantizes, dequantizes and multiplies safetensors files and models on a quantd server.",
      "quantctl");
  app.set_version_flag("--version", "quantctl " QUANTD_VERSION);
  app.require_subcommand(1)->fallthrough();
  ClientOptions options{.staging_bytes = kStagingBytes};
  DefineConnection(app, options);
  double timeout = 0;
  app.add_option("--timeout", timeout, "Seconds for each call; by default there is no limit")
      ->check(CLI::PositiveNumber);

  std::function<absl::Status(const Server&)> chosen = Info;
  const auto add = [&]<class Args>(const char* name, const char* help,
                                   absl::Status (*run)(const Server&, const Args&)) {
    auto args = std::make_shared<Args>();
    CLI::App& command = *app.add_subcommand(name, help);
    Define(command, *args);
    command.callback([&chosen, args, run] {
      chosen = [args, run](const Server& server) { return run(server, *args); };
    });
  };
  app.add_subcommand("info", "Show the server's devices, schemes and limits");
  add("quantize", "Quantize a file's matrices, or a model", Quantize);
  add("dequantize", "Restore a quantized file or model", Dequantize);
  add("compare", "Show the size and the error of several schemes", Compare);
  add("layers", "Say in JSON where a quantized model's tensors lie", Layers);
  add("matmul", "Multiply activations by quantized weights", Matmul);
  add("bench", "Measure a server's throughput and latency", Bench);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }

  // There is no flag for it, since anyone on the host can read a command line.
  const char* token = std::getenv("QUANTD_TOKEN");
  if (token != nullptr && options.token_file.empty()) {
    options.token = std::string(absl::StripAsciiWhitespace(token));
  }
  const absl::StatusOr<Client> client = Client::Create(options);
  const absl::Status status =
      client.ok()
          ? chosen({*client, timeout > 0 ? absl::Seconds(timeout) : absl::InfiniteDuration()})
          : client.status();
  if (!status.ok()) return Fail(std::string(status.message()));
  return std::cout.flush() ? 0 : Fail("cannot write the report to standard output");
}

// A page of a mapped file that is gone.
void OnBusError(int /*signal*/) {
  constexpr std::string_view kText =
      "quantctl: an input file was truncated, or could not be read, while it was in use\n";
  std::ignore = write(STDERR_FILENO, kText.data(), kText.size());
  _exit(1);
}

}  // namespace
}  // namespace quantd::cli

int main(int argc, char** argv) {
  quantd::TuneProcess();
  // A file size limit is then an error with a message, as a full disk is.
  std::signal(SIGXFSZ, SIG_IGN);
  std::signal(SIGBUS, quantd::cli::OnBusError);
  try {
    return quantd::cli::Main(argc, argv);
  } catch (const std::exception& error) {
    return quantd::cli::Fail(error.what());
  }
}
