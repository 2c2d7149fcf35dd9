// One file for each type, so that the two compile side by side.
#include "kernels/cuda/matmul/hopper.cuh"

namespace quantd::cuda {

template void LaunchHopper<format::F16>(const ops::MatmulTask&, const MatmulPlan&, Launcher&);

}  // namespace quantd::cuda
