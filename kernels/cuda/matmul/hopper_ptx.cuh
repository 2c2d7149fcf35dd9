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
  // Makes Init visible to the copy engine, and to the cluster.
  __device__ __forceinline__ static void Publish() {
    asm volatile("fence.mbarrier_init.release.cluster;\nfence.proxy.async.shared::cta;" ::
                     : "memory");
  }
  // It has no branch, around which the assembler would serialize every wgmma.
  __device__ __forceinline__ void ArriveIf(bool wanted) const {
    asm volatile(
        "{\n.reg .pred wanted;\nsetp.ne.s32 wanted, %1, 0;\n"
        "@wanted mbarrier.arrive.shared::cta.b64 _, [%0];\n}" ::"r"(address),
        "r"(wanted ? 1 : 0)
        : "memory");
  }
  __device__ __forceinline__ void ArriveExpecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }
  // As Await, for the first phase of bytes that other blocks Send.
  __device__ __forceinline__ void AwaitSent() const {
    asm volatile(
        "{\n.reg .pred done;\nagain:\n"
        "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%0], 0;\n"
        "@!done bra again;\n}" ::"r"(address)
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

// Bytes that are read `once` leave L2 first, so that they do not push out what is needed again.
__device__ __forceinline__ void CopyBulk(uint32_t shared, const void* global, int bytes,
                                         Barrier done, bool once) {
  uint64_t first = 0;
  uint64_t normal = 0;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(shared),
      "l"(global), "r"(bytes), "r"(done.address), "l"(once ? first : normal)
      : "memory");
}

// Copies one box of a matrix. What lies outside the matrix arrives as zeros.
__device__ __forceinline__ void CopyBox(uint32_t shared, const CUtensorMap& map, int row, int col,
                                        Barrier done) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];" ::"r"(shared),
      "l"(&map), "r"(col), "r"(row), "r"(done.address)
      : "memory");
}

// The same shared address in another block of the cluster.
__device__ __forceinline__ uint32_t InBlock(int rank, uint32_t address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}
// Writes to another block, where the bytes count towards `done`. Both addresses are from InBlock.
__device__ __forceinline__ void Send(uint32_t address, uint4 words, uint32_t done) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, "
      "[%5];" ::"r"(address),
      "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w), "r"(done)
      : "memory");
}

// Starts to fetch a map, which the first copy would otherwise wait for.
__device__ __forceinline__ void Prefetch(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// These start to bring bytes into L2.
__device__ __forceinline__ void PrefetchBox(const CUtensorMap& map, int row, int col) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map), "r"(col),
               "r"(row)
               : "memory");
}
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
__device__ __forceinline__ void SyncCluster() {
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

}  // namespace quantd::cuda
