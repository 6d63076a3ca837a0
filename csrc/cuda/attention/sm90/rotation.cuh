// The rotation of the integer formats (common/rotated.cuh) for a warp's 16 whole rows. The tensor
// cores mix the columns that lie in different lanes, in a third of the instructions that shuffles
// take.
#pragma once

#include "cuda/attention/common/rotated.cuh"
#include "cuda/codes.cuh"
#include "cuda/ptx/mma.cuh"

namespace fd::cuda {

constexpr int kMixedTiles = kLongestRun / 8;

// The butterflies between accumulator tiles, for strides from kFirstStride columns up to `run`.
template <int kFirstStride>
__device__ inline void mix_tiles(float (&tiles)[kMixedTiles][4], int run) {
#pragma unroll
  for (int stride = kFirstStride; stride < kLongestRun; stride *= 2) {
    if (stride >= kShortestRun && stride >= run) break;
#pragma unroll
    for (int n = 0; n < 4 * kMixedTiles; ++n) {
      if (n / 4 & stride / 8) continue;
      // In place, or registers would have to be moved where the ways for shorter runs join.
      float &low = tiles[n / 4][n % 4], &high = tiles[n / 4 + stride / 8][n % 4];
      low += high;
      high = fmaf(-2.f, high, low);
    }
  }
}

// In bit 0, whether the Hadamard matrix is negative there.
__device__ inline uint32_t hadamard_sign(uint32_t row, uint32_t column) {
  return __popc(row & column);
}

// 64 columns of queries of type T become float16, each row in multiples of its unit. They take the
// order of keys that were widened from kBits.
template <typename T, int kBits>
__device__ inline void rotate_queries(const AttentionArgs& a, uint4 (&slices)[kMixedTiles / 2],
                                      const float (&units)[2]) {
  const uint32_t lane = fresh_lane_id();
  const int run = run_length(a.cache.head_dim);
  const float factor[] = {fast_reciprocal(units[0]) * (8.f / root_of_run(run)),
                          fast_reciprocal(units[1]) * (8.f / root_of_run(run))};
  const uint64_t negated = kNegatedChannels >> lane % 4 * 2;
  const uint32_t row = lane % 4 * 2, column = column_of_eight<kBits>(lane / 4);
  const uint32_t plain = pack<T>(0.125f, 0.125f) ^ (hadamard_sign(row, column) & 1) << 15 ^
                         hadamard_sign(row + 1, column) << 31;
  // The lane's two rows of the matrix, among the eight from `first` on.
  const auto matrix = [&](int first) {
    const uint32_t signs = negated >> first;
    return plain ^ ((signs & 3) * 0x40008000 & 0x80008000);
  };
  float tiles[kMixedTiles][4] = {};
#pragma unroll
  for (int j = 0; j < kMixedTiles; ++j) {
    mma<T>(tiles[j], slices[j / 2], matrix(j / 2 * 16),
           matrix(j / 2 * 16 + 8) ^ (j % 2 ? 0x80008000 : 0));
  }
  mix_tiles<16>(tiles, run);
  if (__any_sync(kAllLanes, factor[0] != 1.f || factor[1] != 1.f)) rescale(tiles, factor);
  to_operands<fp16>(tiles, slices);
}

// `values` are sums of values that count in `unit`, weighted by the probabilities of `softmax`.
// They are rounded to the 11 bits that the probabilities have.
template <typename T, int kBits, int kTiles>
__device__ inline void restore_rows(const AttentionArgs& a, float (&values)[kTiles][4],
                                    const Softmax& softmax, float unit) {
  const uint32_t lane = fresh_lane_id();
  const int run = run_length(a.v_head_dim);
  const uint32_t negated = kNegatedChannels >> lane / 4;
  const uint32_t negated_later = kNegatedChannels >> (32 + lane / 4);
  const uint32_t size = to_tf32(unit / root_of_run(run));
  const uint32_t even = size ^ hadamard_sign(column_of_eight<kBits>(lane % 4 * 2), lane / 4) << 31;
  const uint32_t odd = size ^ hadamard_sign(column_of_eight<kBits>(lane % 4 * 2 + 1), lane / 4)
                                  << 31;
#pragma unroll
  for (int first = 0; first < kTiles; first += kMixedTiles) {
    float tiles[kMixedTiles][4];
    memcpy(tiles, values + first, sizeof tiles);
    mix_tiles<8>(tiles, run);
#pragma unroll
    for (int j = 0; j < kMixedTiles; ++j) {
      const uint32_t sign = (j < 4 ? negated : negated_later) >> j % 4 * 8 << 31;
      multiply_tile(values[first + j], tiles[j], even ^ sign, odd ^ sign);
    }
  }
  saturate<T, 2>(values, softmax);
}

}  // namespace fd::cuda
