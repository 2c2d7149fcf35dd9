// One file for each type of weights, so that they compile side by side.
#include "kernels/cuda/matmul/hopper.cuh"

namespace quantd::cuda {

template void LaunchHopper<format::F16>(const Multiplication&, const format::Matrix&,
                                        const MatmulPlan&, Launcher&);

}  // namespace quantd::cuda
