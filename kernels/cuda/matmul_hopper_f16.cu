// One file for each type, so that the two compile side by side.
#include "kernels/cuda/matmul_hopper.cuh"

namespace quantd::cuda {

template void LaunchHopper<format::F16>(const format::MatmulTask&, const MatmulPlan&, Launcher&);

}  // namespace quantd::cuda
