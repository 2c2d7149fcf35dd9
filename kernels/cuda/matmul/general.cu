// The general matmul over quantized weights, decoded on their way to shared memory.
#include "kernels/cuda/matmul/general.cuh"
#include "kernels/cuda/octet.cuh"

namespace quantd::cuda {
namespace {

template <class T, class Decoder>
struct DecodingSource {
  Decoder decoder;
  int64_t rows;
  int64_t cols;

  __device__ __forceinline__ uint4 operator()(int64_t row, int64_t col) const {
    return format::BitCast<uint4>(DecodeOctet<T>(decoder, rows, cols, row, col));
  }
};

}  // namespace

void LaunchGeneral(const ops::MatmulTask& task, const MatmulPlan& plan, Launcher& launcher) {
  const ops::Dense& dense = task.dense;
  const format::Storage& storage = task.weights.storage;
  const FloatSink sink(dense, dense, plan, launcher);
  format::VisitDecoder(task.weights, [&]<class Decoder, class T>(const Decoder& decoder, T) {
    if constexpr (sizeof(T) == 2) {
      LaunchGeneralKernel(DenseSource<T>{static_cast<const T*>(dense.x), dense.m, dense.k},
                          DecodingSource<T, Decoder>{decoder, storage.rows, storage.cols},
                          !task.transpose, sink, launcher);
    }
  });
}

}  // namespace quantd::cuda
