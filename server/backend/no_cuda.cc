// Takes the place of cuda_driver.cc in a build without CUDA.
#include "server/backend/driver.h"

namespace quantd::server {

absl::StatusOr<Backend> OpenCudaBackend(const BackendOptions& /*options*/) {
  return absl::NotFoundError("no usable GPU: this quantd was built without CUDA");
}

}  // namespace quantd::server
