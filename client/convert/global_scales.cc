#include "client/convert/global_scales.h"

#include "common/parallel.h"
#include "common/status.h"

namespace quantd::convert {
namespace {

// The bits of magnitudes order as integers do. A file's tensors can lie at any address.
template <class T, class Bits>
float GreatestMagnitude(ByteView bytes) {
  Bits most = 0;
  for (size_t at = 0; at < bytes.size(); at += sizeof(Bits)) {
    most = std::max<Bits>(
        most, format::LoadAligned<Bits>(bytes.data() + at) & std::numeric_limits<Bits>::max());
  }
  return format::Widen(format::BitCast<T>(most));
}

}  // namespace

absl::Status ShareGlobalScales(const Server& server, std::vector<Job>& jobs, int at_once) {
  std::vector<Job*> fused;
  for (Job& job : jobs) {
    if (!job.group.empty() && job.op.info.scheme == Scheme(Nvfp4{})) fused.push_back(&job);
  }
  std::vector<float> own(fused.size());
  QUANTD_RETURN_IF_ERROR(InParallel(fused.size(), at_once, [&](size_t i) -> absl::Status {
    const Job& job = *fused[i];
    QUANTD_ASSIGN_OR_RETURN(const Loaded values,
                            job.values.Load([&](int64_t /*bytes*/) { return server.Call(); }));
    format::VisitFloat(job.op.info.tensor.dtype, [&]<class T>(T /*tag*/) {
      own[i] =
          GreatestMagnitude<T, std::conditional_t<sizeof(T) == 2, int16_t, int32_t>>(values.bytes);
    });
    Forget(job.values.tensor.bytes);
    return absl::OkStatus();
  }));
  std::map<std::string, float> shared;
  for (size_t i = 0; i < fused.size(); ++i) {
    // The server will say where a value is not finite.
    if (format::IsFinite(own[i]))
      shared[fused[i]->group] = std::max(shared[fused[i]->group], own[i]);
  }
  for (Job* job : fused) {
    if (const float amax = shared[job->group]; amax > 0) job->op.info.scheme = Nvfp4{.amax = amax};
  }
  return absl::OkStatus();
}

}  // namespace quantd::convert
