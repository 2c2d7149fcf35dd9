// Names for the PTX instructions that every supported GPU has.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "quantd/format/numeric.h"

namespace quantd::cuda {

inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = 0xffffffffU;

__device__ __forceinline__ uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Keeps a value in a register. Left alone, the assembler works addresses out anew in every turn of
// a loop, and in these loops every instruction costs bandwidth. The whole warp must call it.
__device__ __forceinline__ uint32_t Keep(uint32_t value) {
  return __shfl_sync(kAllLanes, value, threadIdx.x % kWarp);
}

__device__ __forceinline__ void LoadShared(uint32_t (&out)[2], uint32_t address) {
  asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];"
               : "=r"(out[0]), "=r"(out[1])
               : "r"(address)
               : "memory");
}
__device__ __forceinline__ void LoadShared(uint32_t (&out)[4], uint32_t address) {
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(address)
               : "memory");
}

// As StoreAligned, to device memory. That may come out as one store for each 16-bit element.
template <class V>
__device__ __forceinline__ void StoreGlobal(void* address, const V& value) {
  if constexpr (sizeof(V) == 8) {
    const auto words = format::BitCast<uint2>(value);
    asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(address), "r"(words.x), "r"(words.y)
                 : "memory");
  } else if constexpr (sizeof(V) == 16) {
    const auto words = format::BitCast<uint4>(value);
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(words.x),
                 "r"(words.y), "r"(words.z), "r"(words.w)
                 : "memory");
  } else {
    format::StoreAligned(address, value);
  }
}

// Copies 16 bytes past the registers and L1, or writes 16 zeros if `wanted` is false.
__device__ __forceinline__ void CopyAsync(uint32_t shared, const void* global, bool wanted = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared), "l"(global),
               "r"(wanted ? 16 : 0)
               : "memory");
}
__device__ __forceinline__ void CopyFloatAsync(uint32_t shared, const float* global) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared), "l"(global) : "memory");
}
__device__ __forceinline__ void CommitCopies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}
template <int kPending>
__device__ __forceinline__ void AwaitCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// A kernel whose launch `overlaps` may start before the one ahead of it has ended. Until it has
// called this, it may only prefetch. The next kernel may then start likewise.
__device__ __forceinline__ void AwaitEarlierKernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\ngriddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Before that, it may after this call read what the kernel ahead of it has waited for.
__device__ __forceinline__ void SeeEndedKernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.acquire.gpu;" ::: "memory");
#endif
}

// A barrier for the first `threads` threads of the block, which tells whether any of them has
// `one`.
__device__ __forceinline__ bool AnyOfFirst(int threads, bool one) {
  uint32_t any = 0;
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.u32 p, %1, 0;\nbarrier.red.or.pred p, 3, %2, p;\nselp.u32 %0, 1, "
      "0, p;\n}"
      : "=r"(any)
      : "r"(one ? 1 : 0), "r"(threads)
      : "memory");
  // The vote tells the assembler that the warp stays together.
  return __any_sync(kAllLanes, any) != 0;
}

// Starts to bring a value into L2.
__device__ __forceinline__ void Prefetch(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// Starts to bring a value into L1.
__device__ __forceinline__ void PrefetchNear(const void* global) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(global));
}

// Loads four 8x8 matrices of 16-bit values. Lane i names row i % 8 of matrix i / 8.
__device__ __forceinline__ void LoadMatrices(uint32_t (&out)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(row)
               : "memory");
}
__device__ __forceinline__ void LoadMatricesTransposed(uint32_t (&out)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(row)
               : "memory");
}

// Transposes an 8x8 matrix of 16-bit values, of which lane i holds row i / 4, columns 2 (i % 4) on.
__device__ __forceinline__ uint32_t TransposeMatrix(uint32_t pair) {
  uint32_t out = 0;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(out) : "r"(pair));
  return out;
}

// sums[16x8] += a[16 rows of 32 bytes] * b[8 rows of 32 bytes]^T, on the tensor cores. The three
// element types lay their bytes out alike.
template <class T, class Sum>
__device__ __forceinline__ void Mma(Sum* sums, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define QUANTD_MMA(shape_and_types, sum)                                 \
  asm("mma.sync.aligned." shape_and_types                                \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : sum(sums[0]), sum(sums[1]), sum(sums[2]), sum(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, format::F16>) {
    QUANTD_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  } else if constexpr (std::is_same_v<T, format::BF16>) {
    QUANTD_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  } else {
    QUANTD_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
  }
#undef QUANTD_MMA
}

// (word & mask) | bits in one instruction. The compiler spends two when both are constants.
__device__ __forceinline__ uint32_t MaskOr(uint32_t word, uint32_t mask, uint32_t bits) {
  uint32_t out = 0;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(out) : "r"(word), "r"(mask), "r"(bits));
  return out;
}

// The bits of `b` where the mask has ones, and of `a` elsewhere.
__device__ __forceinline__ uint32_t Blend(uint32_t a, uint32_t b, uint32_t mask) {
  uint32_t out = 0;
  asm("lop3.b32 %0, %1, %2, %3, 0xd8;" : "=r"(out) : "r"(a), "r"(b), "r"(mask));
  return out;
}

// Four of the eight bytes, by the low nibbles of `selector`. With its fourth bit, a nibble fills
// the byte with its sign. __byte_perm would spend an instruction to clear those bits.
__device__ __forceinline__ uint32_t Permute(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t out = 0;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(out) : "r"(low), "r"(high), "r"(selector));
  return out;
}

// 1 / x, for x and a result that are normal. Unlike a division, it has no branch for the others.
__device__ __forceinline__ float Reciprocal(float x) {
  float estimate = 0;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(estimate) : "f"(x));
  return fmaf(fmaf(-x, estimate, 1), estimate, estimate);
}

// Unlike fminf and fmaxf, these keep a NaN.
__device__ __forceinline__ float MinOrNan(float a, float b) {
  float out = 0;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(out) : "f"(a), "f"(b));
  return out;
}
__device__ __forceinline__ float MaxOrNan(float a, float b) {
  float out = 0;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(out) : "f"(a), "f"(b));
  return out;
}

// CUDA's type for two values of T in one register.
template <class T>
using Pair = std::conditional_t<std::is_same_v<T, format::F16>, __half2, __nv_bfloat162>;

template <class T>
__device__ __forceinline__ Pair<T> AsPair(uint32_t word) {
  return *reinterpret_cast<const Pair<T>*>(&word);
}
template <class P>
__device__ __forceinline__ uint32_t AsWord(P pair) {
  return *reinterpret_cast<const uint32_t*>(&pair);
}

template <class T>
__device__ __forceinline__ uint32_t NarrowPair(float low, float high) {
  if constexpr (std::is_same_v<T, format::F16>) {
    return AsWord(__floats2half2_rn(low, high));
  } else {
    return AsWord(__floats2bfloat162_rn(low, high));
  }
}

}  // namespace quantd::cuda
