// The outlier columns of the LLM.int8 layer, before and after the integer product.
#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/matmul/scratch.h"

namespace quantd::cuda {

// Flags the columns of x that have an outlier, and clears their codes in `grid`.
void SetOutliersAside(const format::F16* x, const format::SpanGrid& grid, float threshold,
                      OutlierFlags* flags, Launcher& launcher);

// Adds their products to y.
void AddOutliers(const ops::Int8Layer& layer, const OutlierFlags* flags, Launcher& launcher);

}  // namespace quantd::cuda
