// Attention over a rotated cache. A rotation keeps dot products and passes through sums, so no key
// is rotated back: a piece rotates its queries alike, and its sums of values back.
#pragma once

#include "cuda/attention/common/softmax.cuh"
#include "cuda/hadamard.cuh"

namespace fd::cuda {

// A quad's lanes hold a query of type T, kOwn columns at a time. It becomes float16, in multiples
// of the unit that is returned. Eight columns are paired as Int4Codes::widen_across does.
template <typename T, int kOwn, int kPairs>
__device__ inline float rotate_query(const AttentionArgs& a, uint32_t (&pairs)[kPairs]) {
  constexpr bool kAcross = kOwn == 8;
  float x[2 * kPairs], largest = 0.f;
#pragma unroll
  for (int i = 0; i < kPairs; ++i) {
    const float2 pair = unpack<T>(pairs[i]);
    x[2 * i] = pair.x, x[2 * i + 1] = pair.y;
  }
  Hadamard<4, kOwn>(a.cache.head_dim).rotate(x);
#pragma unroll
  for (float value : x) largest = fmaxf(largest, fabsf(value));
  const float unit = float16_unit_or_one(quad_max(largest)), inverse = fast_reciprocal(unit);
#pragma unroll
  for (int i = 0; i < kPairs; ++i) {
    const int low = kAcross ? i / 4 * 8 + i % 4 : 2 * i, high = low + (kAcross ? 4 : 1);
    pairs[i] = pack<fp16>(x[low] * inverse, x[high] * inverse);
  }
  return unit;
}

// The codes' errors can carry a value past T's range. Sums of values stay far below 2^80, because
// large scales go into the tops instead.
template <typename T, int kHalves, int kTiles>
__device__ inline void saturate(float (&values)[kTiles][4], const Softmax& softmax) {
  float most[2] = {INFINITY, INFINITY};
#pragma unroll
  for (int half = 0; half < kHalves; ++half)
    most[half] = quad_sum(softmax.sum[half]) * kLargestOf<T>;
  if (std::is_same_v<T, bf16> && __all_sync(kAllLanes, fminf(most[0], most[1]) > 0x1p80f)) return;
  for_each(values, [&](float& value, int half, int) {
    if (half < kHalves) value = max_or_nan(min_or_nan(value, most[half]), -most[half]);
  });
}

// `values` are sums of values that count in `unit`, weighted by the probabilities of `softmax`, of
// which a lane holds neighbouring columns in kAdjacent tiles. Only the first kHalves * 8 rows are
// in use.
template <typename T, int kAdjacent, int kHalves = 2, int kTiles>
__device__ inline void restore_values(const AttentionArgs& a, float (&values)[kTiles][4],
                                      const Softmax& softmax, float unit) {
#pragma unroll
  for (int half = 0; half < kHalves; ++half) {
    float x[2 * kTiles];
#pragma unroll
    for (int n = 0; n < 2 * kTiles; ++n) x[n] = values[n / 2][2 * half + n % 2] * unit;
    Hadamard<4, 2 * kAdjacent>(a.v_head_dim).restore(x);
#pragma unroll
    for (int n = 0; n < 2 * kTiles; ++n) values[n / 2][2 * half + n % 2] = x[n];
  }
  saturate<T, kHalves>(values, softmax);
}

}  // namespace fd::cuda
