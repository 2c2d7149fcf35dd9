// Takes the place of the Hopper kernels in a build without sm_90a. QueryGpu keeps plans from them.
#include "kernels/cuda/matmul/common.cuh"

namespace quantd::cuda {

template <class T>
void LaunchHopper(const ops::MatmulTask& /*task*/, const MatmulPlan& /*plan*/, Launcher& launcher) {
  launcher.Note(cudaErrorNoKernelImageForDevice);
}
template void LaunchHopper<format::F16>(const ops::MatmulTask&, const MatmulPlan&, Launcher&);
template void LaunchHopper<format::BF16>(const ops::MatmulTask&, const MatmulPlan&, Launcher&);

void LaunchHopperInt8(const ops::Int8Layer& /*layer*/, const MatmulPlan& /*plan*/,
                      Launcher& launcher) {
  launcher.Note(cudaErrorNoKernelImageForDevice);
}

}  // namespace quantd::cuda
