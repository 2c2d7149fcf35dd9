#include <absl/strings/str_format.h>
#include <re2/re2.h>

#include <iostream>
#include <list>
#include <set>

#include "client/cli/commands.h"
#include "client/cli/error_meter.h"
#include "client/cli/report.h"
#include "common/status.h"

namespace quantd::cli {
namespace {

// Longer than any quant_state.
constexpr int64_t kMaxStateBytes = 1024;

class Patterns {
 public:
  absl::Status Compile(const std::string& flag, const std::vector<std::string>& sources) {
    for (const std::string& source : sources) {
      const RE2& pattern = patterns_.emplace_back(source, RE2::Quiet);
      if (!pattern.ok()) return Invalid(flag, " is not a regular expression: ", pattern.error());
    }
    return absl::OkStatus();
  }

  bool Match(const std::string& name) const {
    return std::any_of(patterns_.begin(), patterns_.end(),
                       [&](const RE2& pattern) { return RE2::PartialMatch(name, pattern); });
  }

  // A pattern that matches nothing is most likely mistyped.
  absl::Status CheckUsed(const std::string& flag, const SafetensorsFile& file) const {
    for (const RE2& pattern : patterns_) {
      if (std::none_of(file.tensors.begin(), file.tensors.end(), [&](const auto& tensor) {
            return RE2::PartialMatch(tensor.first, pattern);
          })) {
        return Invalid(flag, " '", pattern.pattern(), "' matches no tensor of ", file.path);
      }
    }
    return absl::OkStatus();
  }

 private:
  std::list<RE2> patterns_;
};

struct Job {
  std::string name;
  TensorView original;
  QuantizeOp op;
  Signature signature;
  Keys keys;
};

struct Selection {
  std::vector<Job> jobs;
  // Name and reason.
  std::vector<Row> left;
};

absl::StatusOr<Job> MakeJob(const SafetensorsFile& file, const std::string& name,
                            const Scheme& scheme, bool any_rank) {
  const StoredTensor& tensor = *file.Find(name);
  const std::optional<TensorInfo> info = tensor.info();
  if (!info) return Invalid("dtype is ", tensor.dtype);
  if (!any_rank && info->shape.size() != 2) {
    return Invalid("shape ", ToString(info->shape), " is not a matrix");
  }
  const QuantizeOp op{{scheme, *info}};
  QUANTD_ASSIGN_OR_RETURN(Signature signature, Describe(op));
  return Job{name, {*info, tensor.bytes}, op, std::move(signature), KeysFor(name, op.info)};
}

absl::StatusOr<Selection> Select(const SafetensorsFile& file, const QuantizeArgs& args) {
  Patterns include;
  Patterns exclude;
  QUANTD_RETURN_IF_ERROR(include.Compile("--include", args.include));
  QUANTD_RETURN_IF_ERROR(exclude.Compile("--exclude", args.exclude));
  QUANTD_RETURN_IF_ERROR(include.CheckUsed("--include", file));
  // The scales of a tensor that is already quantized are float matrices too.
  QUANTD_ASSIGN_OR_RETURN(const QuantizedTensors quantized, FindQuantized(file, {}));
  std::set<std::string> taken;
  for (const auto& [name, stored] : quantized) {
    if (stored.ok()) {
      taken.insert(stored->keys.begin(), stored->keys.end());
    } else if (args.include.empty()) {
      return Annotate(stored.status(), "the input seems to be quantized already");
    }
  }

  Selection selection;
  for (const auto& [name, tensor] : file.tensors) {
    const bool named = include.Match(name);
    if (exclude.Match(name)) {
      selection.left.push_back({name, "matches --exclude"});
    } else if (!named && !args.include.empty()) {
      selection.left.push_back({name, "does not match --include"});
    } else if (auto job = taken.contains(name) ? Invalid("is part of a quantized tensor")
                                               : MakeJob(file, name, args.scheme, named);
               job.ok()) {
      selection.jobs.push_back(*std::move(job));
    } else if (named) {
      return Annotate(job.status(), name);
    } else {
      selection.left.push_back({name, std::string(job.status().message())});
    }
  }
  return selection;
}

absl::Status Declare(const Job& job, SafetensorsWriter& writer) {
  for (const Part& part : job.signature.outputs) {
    const auto key = job.keys.parts.find(part.name);
    if (key == job.keys.parts.end()) continue;
    QUANTD_RETURN_IF_ERROR(part.ragged
                               ? writer.DeclareRagged(key->second, part.tensor)
                               : writer.Declare(key->second, StoredTensor::Of(part.tensor)));
  }
  for (const auto& [key, tensor] : job.keys.constants) {
    QUANTD_RETURN_IF_ERROR(writer.Declare(key, StoredTensor::Of(tensor.info, tensor.data)));
  }
  if (job.keys.quant_state.empty()) return absl::OkStatus();
  return writer.DeclareRagged(job.keys.quant_state, {DType::kU8, {kMaxStateBytes}});
}

// A job's parts in the output file, to write and then to read back. The one part that can lack a
// key, `offset`, is kept here.
class StoredParts : public Sink, public Source {
 public:
  StoredParts(SafetensorsWriter& writer, const Keys& keys) : writer_(writer), keys_(keys.parts) {}

  std::optional<float> offset() const {
    return offset_.empty() ? std::nullopt
                           : std::optional(format::LoadAligned<float>(offset_.data()));
  }

  absl::Status Write(const Part& part, int64_t at, ByteView bytes) override {
    if (keys_.contains(part.name)) return writer_.Write(keys_.at(part.name), at, bytes);
    offset_.insert(offset_.end(), bytes.begin(), bytes.end());
    return absl::OkStatus();
  }

  absl::Status Read(const Part& part, int64_t at, MutableByteView out) override {
    if (keys_.contains(part.name)) return writer_.Read(keys_.at(part.name), at, out);
    std::copy_n(offset_.begin() + at, out.size(), out.begin());
    return absl::OkStatus();
  }

 private:
  SafetensorsWriter& writer_;
  const std::map<std::string, std::string>& keys_;
  std::vector<uint8_t> offset_;
};

struct Outcome {
  int64_t elements = 0;
  int64_t before = 0;
  int64_t after = 0;
  int64_t outlier_cols = 0;
  Error error = {};
  absl::Duration time = {};

  void Add(const Outcome& other) {
    elements += other.elements;
    before += other.before;
    after += other.after;
    error.Add(other.error);
    time += other.time;
  }

  Row ToRow(const std::string& name, const std::string& shape, bool with_error) const {
    const double bits =
        8 * static_cast<double>(after) / static_cast<double>(std::max<int64_t>(elements, 1));
    const auto figure = [&](double x) { return with_error ? absl::StrFormat("%.3g", x) : "-"; };
    return {name,
            shape,
            FormatBytes(before),
            FormatBytes(after),
            absl::StrFormat("%.2f", bits),
            figure(error.relative()),
            figure(error.largest),
            FormatRate(before, time)};
  }
};

absl::StatusOr<Outcome> RunJob(const Server& server, const Job& job, bool with_error,
                               SafetensorsWriter& writer, ProgressBar& bar) {
  Outcome outcome{Elements(job.original.info.shape), Bytes(job.original.info)};
  MemorySource source({{"values", job.original.data}});
  StoredParts parts(writer, job.keys);
  const absl::Time start = absl::Now();
  QUANTD_ASSIGN_OR_RETURN(
      const Summary summary,
      server.client.Run(job.op, source, parts, bar.Track(server.Call(), job.name, outcome.before)));
  outcome.time = absl::Now() - start;
  for (const auto& [part, bytes] : summary.part_bytes) {
    outcome.after += bytes;
    if (part == "outlier_cols") outcome.outlier_cols = bytes / 8;
  }
  if (!job.keys.quant_state.empty()) {
    const std::string state = QuantState(job.op.info, parts.offset());
    QUANTD_RETURN_IF_ERROR(writer.Write(job.keys.quant_state, 0, AsBytes(state)));
  }
  if (with_error) {
    ErrorMeter meter(job.original);
    const CallOptions call = bar.Track(server.Call(), job.name, outcome.before);
    QUANTD_RETURN_IF_ERROR(
        server.client.Run(DequantizeOp{job.op.info}, parts, meter, call).status());
    outcome.error = meter.error();
  }
  return outcome;
}

// Returns the closing table.
absl::StatusOr<std::vector<Row>> RunJobs(const Server& server, const std::vector<Job>& jobs,
                                         bool with_error, SafetensorsWriter& writer) {
  int64_t work = 0;
  for (const Job& job : jobs) work += Bytes(job.original.info) * (with_error ? 2 : 1);
  ProgressBar bar(work);
  std::vector<Row> table = {
      {"tensor", "shape", "before", "after", "bits", "rel. error", "max error", "throughput"}};
  Outcome total;
  for (const Job& job : jobs) {
    const absl::StatusOr<Outcome> outcome = RunJob(server, job, with_error, writer, bar);
    QUANTD_RETURN_IF_ERROR(Annotate(outcome.status(), job.name));
    table.push_back(outcome->ToRow(job.name, FormatTensor(job.original.info), with_error));
    if (outcome->outlier_cols > 0) {
      table.back().push_back(absl::StrCat(outcome->outlier_cols, " outlier columns are zero"));
    }
    total.Add(*outcome);
  }
  table.push_back(total.ToRow("total", absl::StrCat(jobs.size(), " quantized"), with_error));
  return table;
}

}  // namespace

absl::Status Quantize(const Server& server, const QuantizeArgs& args) {
  QUANTD_ASSIGN_OR_RETURN(const SafetensorsFile file, SafetensorsFile::Open(args.in));
  QUANTD_ASSIGN_OR_RETURN(Record record, ReadRecord(file));
  QUANTD_ASSIGN_OR_RETURN(const Selection selection, Select(file, args));
  if (!selection.left.empty()) {
    std::vector<Row> table = {{"left as it is", "why"}};
    table.insert(table.end(), selection.left.begin(), selection.left.end());
    PrintTable("ll", table);
    std::cout << '\n' << std::flush;
  }
  if (selection.jobs.empty()) {
    return Invalid("no tensor of ", args.in, " can be quantized as ",
                   std::string(Name(args.scheme)));
  }

  SafetensorsWriter writer(args.out);
  for (const Row& left : selection.left) {
    QUANTD_RETURN_IF_ERROR(writer.Declare(left[0], *file.Find(left[0])));
  }
  for (const Job& job : selection.jobs) {
    QUANTD_RETURN_IF_ERROR(Annotate(Declare(job, writer), job.name));
    record.emplace(job.name, job.op.info);
  }
  QUANTD_RETURN_IF_ERROR(writer.Begin(WithRecord(file.metadata, record)));
  QUANTD_ASSIGN_OR_RETURN(const auto table,
                          RunJobs(server, selection.jobs, !args.skip_error, writer));
  QUANTD_RETURN_IF_ERROR(writer.Commit());
  PrintTable("llrrrrrrl", table);
  return absl::OkStatus();
}

}  // namespace quantd::cli
