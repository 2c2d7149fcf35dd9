// Names for the PTX instructions that need sm_90a: barriers in memory, TMA and wgmma.
#pragma once

#include <cuda.h>

#include "kernels/cuda/ptx.cuh"

namespace quantd::cuda {

// An mbarrier, by its shared address. A phase ends when all its arrivals, and all the bytes
// announced, have come.
struct Barrier {
  uint32_t address;

  __device__ __forceinline__ void Init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals)
                 : "memory");
  }
  // Makes Init visible to the copy engine.
  __device__ __forceinline__ static void Publish() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }
  __device__ __forceinline__ void Arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }
  __device__ __forceinline__ void ArriveExpecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }
  // Waits for the end of the phase whose number has this parity.
  __device__ __forceinline__ void Await(uint32_t parity) const {
    asm volatile(
        "{\n.reg .pred done;\nagain:\n"
        "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again;\n}" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

// A position in a ring of stages, with the parity of the lap.
struct RingCursor {
  int stage = 0;
  uint32_t lap = 0;

  __device__ __forceinline__ void Advance(int stages, int by) {
    stage += by;
    if (stage >= stages) {
      stage -= stages;
      lap ^= 1;
    }
  }
};

__device__ __forceinline__ void CopyBulk(uint32_t shared, const void* global, int bytes,
                                         Barrier done) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared),
      "l"(global), "r"(bytes), "r"(done.address)
      : "memory");
}

// Copies one box of a matrix. What lies outside the matrix arrives as zeros.
__device__ __forceinline__ void CopyBox(uint32_t shared, const CUtensorMap& map, int row, int col,
                                        Barrier done) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3}], [%4];" ::"r"(shared),
      "l"(&map), "r"(col), "r"(row), "r"(done.address)
      : "memory");
}

// Starts to fetch a map, which the first copy would otherwise wait for.
__device__ __forceinline__ void Prefetch(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Starts to bring bytes into L2.
__device__ __forceinline__ void PrefetchBulk(const void* global, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes) : "memory");
}

// True in one lane of a whole warp. After any other test, the assembler wraps each copy in a loop
// over the lanes.
__device__ __forceinline__ bool Elected() {
  uint32_t elected = 0;
  asm volatile("{\n.reg .pred one;\nelect.sync _|one, 0xffffffff;\nselp.u32 %0, 1, 0, one;\n}"
               : "=r"(elected));
  return elected != 0;
}

// Describes a row-major matrix for CopyBox, in boxes of `box_rows` by 128 bytes, swizzled.
cudaError_t MapMatrix(const void* values, int element_bytes, int64_t rows, int64_t cols,
                      int box_rows, CUtensorMap& map);

// A barrier for the first kThreads threads of the block only. Each count has a barrier of its own.
template <int kThreads>
__device__ __forceinline__ void SyncFirst() {
  static_assert(kThreads % 256 == 0);
  asm volatile("bar.sync %0, %1;" ::"n"(kThreads / 256), "n"(kThreads) : "memory");
}

// A barrier for the cluster that orders no memory, so it does not wait for stores to land.
__device__ __forceinline__ void ClusterFarewell() {
  __syncwarp();
  asm volatile("barrier.cluster.arrive.relaxed.aligned;\nbarrier.cluster.wait.aligned;" ::
                   : "memory");
}

// Hands registers from one warpgroup of a block to another. All four warps must call it.
template <int kRegisters>
__device__ __forceinline__ void ShrinkRegisters() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
__device__ __forceinline__ void GrowRegisters() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// wgmma's view of rows of 128 swizzled bytes. Adding 2 moves it 32 bytes along the rows.
__device__ __forceinline__ uint64_t SwizzledOperand(uint32_t shared) {
  constexpr uint64_t kEightRows = uint64_t{8 * 128 / 16} << 32;
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  return (shared & 0x3ffff) / 16 | uint64_t{1} << 16 | kEightRows | kSwizzle128;
}

__device__ __forceinline__ void BeginWgmma() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
__device__ __forceinline__ void CommitWgmma() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
template <int kPending>
__device__ __forceinline__ void AwaitWgmma() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving a use of the sums across the point where wgmma has written them.
template <class Sum, int kCount>
__device__ __forceinline__ void Pin(Sum (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if constexpr (std::is_same_v<Sum, float>) {
      asm volatile("" : "+f"(sums[i])::"memory");
    } else {
      asm volatile("" : "+r"(sums[i])::"memory");
    }
  }
}

// wgmma names each of its registers, so these spell the lists out for 8 to 128 sums.
// clang-format off
#define QUANTD_NAMES_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define QUANTD_NAMES_16 QUANTD_NAMES_8 ", " "%8, %9, %10, %11, %12, %13, %14, %15"
#define QUANTD_NAMES_32 QUANTD_NAMES_16 ", " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define QUANTD_NAMES_64 QUANTD_NAMES_32 ", " \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define QUANTD_NAMES_96 QUANTD_NAMES_64 ", " \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define QUANTD_NAMES_128 QUANTD_NAMES_96 ", " \
  "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
  "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define QUANTD_SUMS_8(c, i) c(sums[(i)]), c(sums[(i) + 1]), c(sums[(i) + 2]), c(sums[(i) + 3]), \
  c(sums[(i) + 4]), c(sums[(i) + 5]), c(sums[(i) + 6]), c(sums[(i) + 7])
#define QUANTD_SUMS_16(c, i) QUANTD_SUMS_8(c, i), QUANTD_SUMS_8(c, (i) + 8)
#define QUANTD_SUMS_32(c, i) QUANTD_SUMS_16(c, i), QUANTD_SUMS_16(c, (i) + 16)
#define QUANTD_SUMS_64(c, i) QUANTD_SUMS_32(c, i), QUANTD_SUMS_32(c, (i) + 32)
#define QUANTD_SUMS_96(c, i) QUANTD_SUMS_64(c, i), QUANTD_SUMS_32(c, (i) + 64)
#define QUANTD_SUMS_128(c, i) QUANTD_SUMS_64(c, i), QUANTD_SUMS_64(c, (i) + 64)

#define QUANTD_WGMMA_OF(type, tokens, count, operands)                                     \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #tokens "k16.f32." type "." type        \
               " {" QUANTD_NAMES_##count "}, " operands ", 1, 1, 1, 0;"                    \
               : QUANTD_SUMS_##count("+f", 0)                                              \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
#define QUANTD_WGMMA(tokens, count, operands)                                              \
  if constexpr (kCount == (count)) {                                                       \
    if constexpr (std::is_same_v<T, format::F16>) {                                        \
      QUANTD_WGMMA_OF("f16", tokens, count, operands);                                     \
    } else {                                                                               \
      QUANTD_WGMMA_OF("bf16", tokens, count, operands);                                    \
    }                                                                                      \
  }

// Starts sums[64 x tokens] += a[64 x 16] * b[tokens x 16]^T, for four warps. `a` must stay as it is
// until AwaitWgmma has seen the instruction end.
template <class T, int kCount>
__device__ __forceinline__ void Wgmma(float (&sums)[kCount], const uint32_t (&a)[4], uint64_t b) {
  QUANTD_WGMMA(16, 8, "{%8, %9, %10, %11}, %12")
  QUANTD_WGMMA(32, 16, "{%16, %17, %18, %19}, %20")
  QUANTD_WGMMA(64, 32, "{%32, %33, %34, %35}, %36")
  QUANTD_WGMMA(128, 64, "{%64, %65, %66, %67}, %68")
  QUANTD_WGMMA(192, 96, "{%96, %97, %98, %99}, %100")
  QUANTD_WGMMA(256, 128, "{%128, %129, %130, %131}, %132")
}

#define QUANTD_WGMMA_INT8(tokens, count, operands)                                         \
  if constexpr (kCount == (count)) {                                                       \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #tokens "k32.s32.s8.s8"               \
                 " {" QUANTD_NAMES_##count "}, " operands ", 1;"                           \
                 : QUANTD_SUMS_##count("+r", 0)                                            \
                 : "l"(a), "l"(b));                                                        \
  }

// The same for 32 int8 values of K, with both operands in shared memory.
template <int kCount>
__device__ __forceinline__ void WgmmaInt8(int32_t (&sums)[kCount], uint64_t a, uint64_t b) {
  QUANTD_WGMMA_INT8(16, 8, "%8, %9")
  QUANTD_WGMMA_INT8(32, 16, "%16, %17")
  QUANTD_WGMMA_INT8(64, 32, "%32, %33")
  QUANTD_WGMMA_INT8(128, 64, "%64, %65")
  QUANTD_WGMMA_INT8(192, 96, "%96, %97")
  QUANTD_WGMMA_INT8(256, 128, "%128, %129")
}
// clang-format on

}  // namespace quantd::cuda
