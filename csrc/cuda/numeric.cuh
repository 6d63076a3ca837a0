// Conversions between float32 and packed 16-bit values, and small arithmetic.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace fd::cuda {

using bf16 = __nv_bfloat16;
using fp16 = __half;

constexpr unsigned kAllLanes = 0xffffffff;
constexpr float kLog2E = 1.4426950408889634f;
constexpr float kLn2 = 0.6931471805599453f;
template <typename T>
constexpr float kLargestOf = std::is_same_v<T, fp16> ? 65504.f : 0x1.fep127f;

template <typename A, typename B>
__host__ __device__ constexpr A ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

template <typename To, typename From>
__device__ inline To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <typename T>
__device__ inline uint32_t pack(float low, float high) {
  if constexpr (std::is_same_v<T, fp16>) {
    return bits_as<uint32_t>(__floats2half2_rn(low, high));
  } else {
    return bits_as<uint32_t>(__floats2bfloat162_rn(low, high));
  }
}

template <typename T>
__device__ inline float2 unpack(uint32_t pair) {
  if constexpr (std::is_same_v<T, fp16>) {
    return __half22float2(bits_as<half2>(pair));
  } else {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  }
}

__device__ inline void swap(float& a, float& b) {
  const float old_a = a;
  a = b;
  b = old_a;
}

__device__ inline float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

__device__ inline float min_or_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float fast_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float fast_sqrt(float x) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// tanh.approx has 11 good bits, too few once a softcap multiplies it. Near 0, where a large cap
// puts every logit, the exponential form cancels and the series takes over.
__device__ inline float fast_tanh(float x) {
  const float far = 1.f - 2.f * fast_reciprocal(fast_exp2(2.f * kLog2E * x) + 1.f);
  return fabsf(x) < 0x1p-4f ? x * fmaf(x * x, -1.f / 3, 1.f) : far;
}

// The power of two u with magnitude / u in [2^(kBits - 1), 2^kBits), kept within 2^-60 to 2^120.
template <int kBits>
__device__ inline float unit_for(float magnitude) {
  const int exponent = (__float_as_int(magnitude) >> 23) + 1 - kBits;
  return __int_as_float(min(max(exponent, 127 - 60), 127 + 120) << 23);
}

// The four lanes that share a row of a tensor-core fragment.
__device__ inline float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, 1));
  return fmaxf(x, __shfl_xor_sync(kAllLanes, x, 2));
}

__device__ inline float quad_sum(float x) {
  x += __shfl_xor_sync(kAllLanes, x, 1);
  return x + __shfl_xor_sync(kAllLanes, x, 2);
}

// Codes widen to float16 only, so bfloat16 queries follow them there, each row in a unit of
// its own: gather its largest magnitudes pair by pair, take the quad's unit, and convert.
__device__ inline uint32_t larger_magnitudes(uint32_t largest, uint32_t pair) {
  return __vmaxu2(largest, pair & 0x7fff7fff);
}

template <typename T = bf16>
__device__ inline float row_magnitude(uint32_t largest) {
  const float2 pair = unpack<T>(largest);
  return quad_max(fmaxf(pair.x, pair.y));
}

__device__ inline float float16_unit(float magnitude) { return unit_for<14>(magnitude); }

// Most rows lose nothing without a unit. There is room for them to grow by kGrowth bits.
template <int kGrowth = 0>
__device__ inline float float16_unit_or_one(float magnitude) {
  const bool fits =
      magnitude == 0.f || (magnitude >= 0x1p-6f && magnitude < 0x1p15f / (1 << kGrowth));
  return fits ? 1.f : unit_for<14 - kGrowth>(magnitude);
}

__device__ inline uint32_t to_float16(uint32_t pair, float unit) {
  const float2 x = unpack<bf16>(pair);
  return pack<fp16>(x.x * fast_reciprocal(unit), x.y * fast_reciprocal(unit));
}

// All three steps, for a row that a quad holds. Returns the unit.
template <int kPairs>
__device__ inline float convert_to_float16(uint32_t (&pairs)[kPairs]) {
  uint32_t largest = 0;
#pragma unroll
  for (uint32_t pair : pairs) largest = larger_magnitudes(largest, pair);
  const float unit = float16_unit_or_one(row_magnitude(largest));
#pragma unroll
  for (uint32_t& pair : pairs) pair = to_float16(pair, unit);
  return unit;
}

__device__ inline int lane_id() { return threadIdx.x % 32; }

// The same, but what a rare path derives from it stays in that path, out of a loop's registers.
__device__ inline uint32_t fresh_lane_id() {
  uint32_t lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

__device__ inline uint32_t fresh_thread_id() {
  uint32_t thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

// The shuffle tells the compiler that the value is the same across the warp.
__device__ inline int warp_id() { return __shfl_sync(kAllLanes, threadIdx.x / 32, 0); }

}  // namespace fd::cuda
