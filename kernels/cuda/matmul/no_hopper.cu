// Takes the place of the Hopper kernels in a build without sm_90a. QueryGpu keeps plans from them.
#include "kernels/cuda/matmul/common.cuh"

namespace quantd::cuda {

template <class T>
void LaunchHopper(const Multiplication& /*job*/, const format::Matrix& /*weights*/,
                  const MatmulPlan& /*plan*/, Launcher& launcher) {
  launcher.Note(cudaErrorNoKernelImageForDevice);
}
template void LaunchHopper<format::F16>(const Multiplication&, const format::Matrix&,
                                        const MatmulPlan&, Launcher&);
template void LaunchHopper<format::BF16>(const Multiplication&, const format::Matrix&,
                                         const MatmulPlan&, Launcher&);
template void LaunchHopper<float>(const Multiplication&, const format::Matrix&, const MatmulPlan&,
                                  Launcher&);

void LaunchHopperFp8(const Multiplication& /*job*/, DType /*scales*/, const MatmulPlan& /*plan*/,
                     Launcher& launcher) {
  launcher.Note(cudaErrorNoKernelImageForDevice);
}

void LaunchHopperInt8(const Multiplication& /*job*/, const MatmulPlan& /*plan*/,
                      Launcher& launcher) {
  launcher.Note(cudaErrorNoKernelImageForDevice);
}

}  // namespace quantd::cuda
