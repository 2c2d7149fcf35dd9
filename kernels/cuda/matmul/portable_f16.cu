// One file for each type of weights, so that they compile side by side.
#include "kernels/cuda/matmul/portable.cuh"

namespace quantd::cuda {

template void LaunchPortable<format::F16>(const Multiplication&, const format::Matrix&,
                                          const MatmulPlan&, Launcher&);

}  // namespace quantd::cuda
