// Names for wgmma, which needs sm_90a.
#pragma once

#include "kernels/cuda/ptx.cuh"

namespace quantd::cuda {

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

// wgmma names each of its registers, so these spell the lists out, eight sums at a time.
// clang-format off
#define QUANTD_NAMES_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define QUANTD_NAMES_16 QUANTD_NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define QUANTD_NAMES_24 QUANTD_NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define QUANTD_NAMES_32 QUANTD_NAMES_24 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define QUANTD_NAMES_40 QUANTD_NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define QUANTD_NAMES_48 QUANTD_NAMES_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define QUANTD_NAMES_56 QUANTD_NAMES_48 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define QUANTD_NAMES_64 QUANTD_NAMES_56 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define QUANTD_NAMES_72 QUANTD_NAMES_64 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define QUANTD_NAMES_80 QUANTD_NAMES_72 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define QUANTD_NAMES_88 QUANTD_NAMES_80 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define QUANTD_NAMES_96 QUANTD_NAMES_88 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define QUANTD_NAMES_104 QUANTD_NAMES_96 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define QUANTD_NAMES_112 QUANTD_NAMES_104 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define QUANTD_NAMES_120 QUANTD_NAMES_112 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define QUANTD_NAMES_128 QUANTD_NAMES_120 ", %120, %121, %122, %123, %124, %125, %126, %127"
#define QUANTD_EIGHT(c, i) c(sums[(i)]), c(sums[(i) + 1]), c(sums[(i) + 2]), c(sums[(i) + 3]), \
  c(sums[(i) + 4]), c(sums[(i) + 5]), c(sums[(i) + 6]), c(sums[(i) + 7])
#define QUANTD_SUMS_8(c) QUANTD_EIGHT(c, 0)
#define QUANTD_SUMS_16(c) QUANTD_SUMS_8(c), QUANTD_EIGHT(c, 8)
#define QUANTD_SUMS_24(c) QUANTD_SUMS_16(c), QUANTD_EIGHT(c, 16)
#define QUANTD_SUMS_32(c) QUANTD_SUMS_24(c), QUANTD_EIGHT(c, 24)
#define QUANTD_SUMS_40(c) QUANTD_SUMS_32(c), QUANTD_EIGHT(c, 32)
#define QUANTD_SUMS_48(c) QUANTD_SUMS_40(c), QUANTD_EIGHT(c, 40)
#define QUANTD_SUMS_56(c) QUANTD_SUMS_48(c), QUANTD_EIGHT(c, 48)
#define QUANTD_SUMS_64(c) QUANTD_SUMS_56(c), QUANTD_EIGHT(c, 56)
#define QUANTD_SUMS_72(c) QUANTD_SUMS_64(c), QUANTD_EIGHT(c, 64)
#define QUANTD_SUMS_80(c) QUANTD_SUMS_72(c), QUANTD_EIGHT(c, 72)
#define QUANTD_SUMS_88(c) QUANTD_SUMS_80(c), QUANTD_EIGHT(c, 80)
#define QUANTD_SUMS_96(c) QUANTD_SUMS_88(c), QUANTD_EIGHT(c, 88)
#define QUANTD_SUMS_104(c) QUANTD_SUMS_96(c), QUANTD_EIGHT(c, 96)
#define QUANTD_SUMS_112(c) QUANTD_SUMS_104(c), QUANTD_EIGHT(c, 104)
#define QUANTD_SUMS_120(c) QUANTD_SUMS_112(c), QUANTD_EIGHT(c, 112)
#define QUANTD_SUMS_128(c) QUANTD_SUMS_120(c), QUANTD_EIGHT(c, 120)

// Expands `f(tokens, count, ...)` for the width that has kCount sums, with the names of the six
// operands that follow them.
#define QUANTD_IF(f, tokens, count, ...) if constexpr (kCount == (count)) { f(tokens, count, __VA_ARGS__); }
#define QUANTD_FOR_WIDTH(f) \
  QUANTD_IF(f, 16, 8, "%8", "%9", "%10", "%11", "%12", "%13") \
  QUANTD_IF(f, 32, 16, "%16", "%17", "%18", "%19", "%20", "%21") \
  QUANTD_IF(f, 48, 24, "%24", "%25", "%26", "%27", "%28", "%29") \
  QUANTD_IF(f, 64, 32, "%32", "%33", "%34", "%35", "%36", "%37") \
  QUANTD_IF(f, 96, 48, "%48", "%49", "%50", "%51", "%52", "%53") \
  QUANTD_IF(f, 128, 64, "%64", "%65", "%66", "%67", "%68", "%69") \
  QUANTD_IF(f, 144, 72, "%72", "%73", "%74", "%75", "%76", "%77") \
  QUANTD_IF(f, 176, 88, "%88", "%89", "%90", "%91", "%92", "%93") \
  QUANTD_IF(f, 208, 104, "%104", "%105", "%106", "%107", "%108", "%109") \
  QUANTD_IF(f, 256, 128, "%128", "%129", "%130", "%131", "%132", "%133")

#define QUANTD_WGMMA_16(type, tokens, count, a0, a1, a2, a3, b_name, unused)                   \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #tokens "k16.f32." type "." type            \
               " {" QUANTD_NAMES_##count "}, {" a0 ", " a1 ", " a2 ", " a3 "}, " b_name        \
               ", 1, 1, 1, 0;"                                                                 \
               : QUANTD_SUMS_##count("+f")                                                     \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
#define QUANTD_WGMMA_F16(...) QUANTD_WGMMA_16("f16", __VA_ARGS__)
#define QUANTD_WGMMA_BF16(...) QUANTD_WGMMA_16("bf16", __VA_ARGS__)
#define QUANTD_WGMMA_FP8(tokens, count, a0, a1, a2, a3, b_name, adds_name)                     \
  asm volatile("{\n.reg .pred adds;\nsetp.ne.b32 adds, " adds_name ", 0;\n"                    \
               "wgmma.mma_async.sync.aligned.m64n" #tokens "k32.f32.e4m3.e4m3"                 \
               " {" QUANTD_NAMES_##count "}, {" a0 ", " a1 ", " a2 ", " a3 "}, " b_name        \
               ", adds, 1, 1;\n}"                                                              \
               : QUANTD_SUMS_##count("+f")                                                     \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(adds ? 1 : 0))
#define QUANTD_WGMMA_INT8(tokens, count, a_name, b_name, ...)                                  \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #tokens "k32.s32.s8.s8"                     \
               " {" QUANTD_NAMES_##count "}, " a_name ", " b_name ", 1;"                       \
               : QUANTD_SUMS_##count("+r")                                                     \
               : "l"(a), "l"(b))

// Starts sums[64 x tokens] += a[64 x 16] * b[tokens x 16]^T, for four warps. `a` must stay as it is
// until AwaitWgmma has seen the instruction end.
template <class T, int kCount>
__device__ __forceinline__ void Wgmma(float (&sums)[kCount], const uint32_t (&a)[4], uint64_t b) {
  if constexpr (std::is_same_v<T, format::F16>) {
    QUANTD_FOR_WIDTH(QUANTD_WGMMA_F16)
  } else {
    QUANTD_FOR_WIDTH(QUANTD_WGMMA_BF16)
  }
}

// The same for 32 e4m3 values of K. Unless it `adds`, it overwrites the sums.
template <int kCount>
__device__ __forceinline__ void WgmmaFp8(float (&sums)[kCount], const uint32_t (&a)[4], uint64_t b, bool adds) {
  QUANTD_FOR_WIDTH(QUANTD_WGMMA_FP8)
}

// The same for 32 int8 values, with both operands in shared memory.
template <int kCount>
__device__ __forceinline__ void WgmmaInt8(int32_t (&sums)[kCount], uint64_t a, uint64_t b) {
  QUANTD_FOR_WIDTH(QUANTD_WGMMA_INT8)
}
// clang-format on

}  // namespace quantd::cuda
