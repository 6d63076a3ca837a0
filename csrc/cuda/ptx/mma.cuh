// One warp's tensor-core instructions (sm_80).
//
// An accumulator tile is 16 rows by 8 columns. Lane 4g + t holds columns 2t and 2t + 1 of row g in
// elements 0 and 1, and of row g + 8 in elements 2 and 3. wgmma uses the same layout.
#pragma once

#include "cuda/numeric.cuh"

namespace fd::cuda {

// Four 8 x 8 matrices of 16-bit values; lane 8i + r gives the address of row r of matrix i.
__device__ inline uint4 load_matrices(uint32_t address) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(address)
               : "memory");
  return m;
}

__device__ inline uint4 load_matrices_transposed(uint32_t address) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(address)
               : "memory");
  return m;
}

// The other way (sm_90).
__device__ inline void store_matrices(uint32_t address, const uint4& m) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(m.x), "r"(m.y), "r"(m.z), "r"(m.w)
               : "memory");
}

// sum[16 x 8] += a[16 x 16] * b[16 x 8]
template <typename T>
__device__ inline void mma(float (&sum)[4], const uint4& a, uint32_t b_low, uint32_t b_high) {
#define FD_MMA(type)                                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])               \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_low), "r"(b_high))
  if constexpr (std::is_same_v<T, fp16>) {
    FD_MMA("f16");
  } else {
    FD_MMA("bf16");
  }
#undef FD_MMA
}

// From sm_90 on.
__device__ inline uint32_t to_tf32(float x) {
  uint32_t rounded;
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(x));
  return rounded;
}

// product[16 x 8] = tile[16 x 8] * b[8 x 8], in tf32. Lane 4g + t gives rows 2t and 2t + 1 of b's
// column g.
__device__ inline void multiply_tile(float (&product)[4], const float (&tile)[4], uint32_t b_even,
                                     uint32_t b_odd) {
  const uint4 a = {to_tf32(tile[0]), to_tf32(tile[2]), to_tf32(tile[1]), to_tf32(tile[3])};
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7},"
      "{%8, %9}, {%10, %10, %10, %10};"
      : "=f"(product[0]), "=f"(product[1]), "=f"(product[2]), "=f"(product[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_even), "r"(b_odd), "f"(0.f));
}

// A left operand whose last eight rows nobody needs. Left undefined they cost no instruction, while
// zeros are written anew for most products.
__device__ inline uint4 first_rows(uint4 a) {
  asm volatile("" : "=r"(a.y), "=r"(a.w));
  return a;
}

// Two neighbouring accumulator tiles as the left operand of the next product.
template <typename T>
__device__ inline uint4 as_operand(const float (&left)[4], const float (&right)[4]) {
  return {pack<T>(left[0], left[1]), pack<T>(left[2], left[3]), pack<T>(right[0], right[1]),
          pack<T>(right[2], right[3])};
}

template <typename T, int kTiles>
__device__ inline void to_operands(const float (&tiles)[kTiles][4], uint4 (&operands)[kTiles / 2]) {
#pragma unroll
  for (int k = 0; k < kTiles / 2; ++k) operands[k] = as_operand<T>(tiles[2 * k], tiles[2 * k + 1]);
}

__device__ inline void add_to(float (&tile)[4], const float4& part) {
  tile[0] += part.x, tile[1] += part.y, tile[2] += part.z, tile[3] += part.w;
}

}  // namespace fd::cuda
