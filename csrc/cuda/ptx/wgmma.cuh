// A warpgroup's asynchronous tensor-core instructions (sm_90a). Each of its four warps holds 16 of
// the 64 rows, as accumulator tiles in the layout of mma.cuh.
#pragma once

#include "cuda/numeric.cuh"

namespace fd::cuda {

// A matrix in shared memory, as panels of 128-byte rows with the 128-byte swizzle.
class Descriptor {
 public:
  __device__ Descriptor(uint32_t address, uint32_t panel_bytes)
      : low_((address & 0x3ffff) >> 4 | panel_bytes >> 4 << 16), panel_bytes_(panel_bytes) {}

  // The same for `slice`, which ignores the bit that `turn` sets. The compiler then works the
  // slices out in each turn of a loop, where it would keep them all and spill them.
  __device__ Descriptor anew(uint32_t turn) const {
    Descriptor copy = *this;
    copy.low_ += turn % 2 << 16;
    return copy;
  }

  // The i-th 16 columns of every row.
  __device__ uint64_t slice(int i) const { return at(i / 4 * panel_bytes_ + i % 4 * 32); }
  // The i-th 16 rows, from `panel` on.
  __device__ uint64_t rows(int i, int panel) const {
    return at(i * 16 * 128 + panel * panel_bytes_);
  }

 private:
  __device__ uint64_t at(uint32_t bytes) const {
    constexpr uint64_t kEightRows = 1024 >> 4, kSwizzle128 = 1 << 30;
    return (kEightRows | kSwizzle128) << 32 | (low_ + (bytes >> 4));
  }

  uint32_t low_, panel_bytes_;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kHasWgmma = true;
#else
constexpr bool kHasWgmma = false;
#endif

__device__ inline void begin_wgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void commit_wgmma() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Keeps the compiler from moving uses of `tiles` across this point.
template <int kTiles>
__device__ inline void pin(float (&tiles)[kTiles][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kTiles; ++i) asm volatile("" : "+f"(tiles[i / 4][i % 4])::"memory");
}

// Waits for every group that is under way; `ready` is a sum that is then complete.
template <int kTiles>
__device__ inline void wait_for_wgmma(float (&ready)[kTiles][4]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  pin(ready);
}

template <int kRegisters>
__device__ inline void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ inline void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// clang-format off
#define FD_TILE(j) "+f"(sum[j][0]), "+f"(sum[j][1]), "+f"(sum[j][2]), "+f"(sum[j][3])
#define FD_TILES_4(j) FD_TILE(j), FD_TILE(j + 1), FD_TILE(j + 2), FD_TILE(j + 3)
#define FD_TILES_8(j) FD_TILES_4(j), FD_TILES_4(j + 4)
#define FD_SUM_64 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
                  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define FD_SUM_96 FD_SUM_64 ", " \
                  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define FD_SUM_128 FD_SUM_96 ", " \
                  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define FD_WGMMA(n, operands, ...)                                                            \
  if constexpr (std::is_same_v<T, fp16>) {                                                    \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.f16.f16 {" FD_SUM_##n "}, "  \
                 operands ";" : __VA_ARGS__);                                                 \
  } else {                                                                                    \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 {" FD_SUM_##n "}, " \
                 operands ";" : __VA_ARGS__);                                                 \
  }

// sum = (kAdd ? sum : 0) + a[64 x 16] * b[8 kTiles x 16]^T, both in shared memory.
template <typename T, bool kAdd, int kTiles>
__device__ inline void wgmma_transposed(float (&sum)[kTiles][4], uint64_t a, uint64_t b) {
  static_assert(kTiles == 8 || kTiles == 16);
  if constexpr (kTiles == 8) {
    FD_WGMMA(64, "%32, %33, %34, 1, 1, 0, 0", FD_TILES_8(0) : "l"(a), "l"(b), "n"(int{kAdd}))
  } else {
    FD_WGMMA(128, "%64, %65, %66, 1, 1, 0, 0",
             FD_TILES_8(0), FD_TILES_8(8) : "l"(a), "l"(b), "n"(int{kAdd}))
  }
}

// kTiles tiles of sum, from kFirst on, += a[64 x 16] * b[16 x 8 kTiles], with a in registers.
// kTransposed: b is stored as its transpose. Without kAdd the sum starts from 0.
template <typename T, int kFirst, int kTiles, bool kTransposed = false, bool kAdd = true, int kAll>
__device__ inline void wgmma(float (&sum)[kAll][4], const uint4& a, uint64_t b) {
  static_assert(kTiles == 8 || kTiles == 12 || kTiles == 16);
  if constexpr (kTiles == 8) {
    FD_WGMMA(64, "{%32, %33, %34, %35}, %36, %38, 1, 1, %37",
             FD_TILES_8(kFirst) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "n"(int{!kTransposed}), "n"(int{kAdd}))
  } else if constexpr (kTiles == 12) {
    FD_WGMMA(96, "{%48, %49, %50, %51}, %52, %54, 1, 1, %53",
             FD_TILES_8(kFirst), FD_TILES_4(kFirst + 8)
             : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "n"(int{!kTransposed}), "n"(int{kAdd}))
  } else {
    FD_WGMMA(128, "{%64, %65, %66, %67}, %68, %70, 1, 1, %69",
             FD_TILES_8(kFirst), FD_TILES_8(kFirst + 8)
             : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "n"(int{!kTransposed}), "n"(int{kAdd}))
  }
}

#undef FD_WGMMA
#undef FD_SUM_128
#undef FD_SUM_96
#undef FD_SUM_64
#undef FD_TILES_8
#undef FD_TILES_4
#undef FD_TILE
// clang-format on

// Starts sum += a * b, as one group.
template <typename T, int kTiles, int kSteps>
__device__ inline void issue_product(float (&sum)[kTiles][4], const uint4 (&a)[kSteps],
                                     const Descriptor& b) {
  pin(sum);
  begin_wgmma();
#pragma unroll
  for (int k = 0; k < kSteps; ++k) {
    wgmma < T, 0, kTiles<16 ? kTiles : 16>(sum, a[k], b.rows(k, 0));
    if constexpr (kTiles == 32) wgmma<T, 16, 16>(sum, a[k], b.rows(k, 2));
  }
  commit_wgmma();
}

}  // namespace fd::cuda
