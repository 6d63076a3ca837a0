// From a warp's raw scores to probabilities, a step at a time. Logits are kept in base 2.
#pragma once

#include "cuda/attention/piece.cuh"

namespace fd::cuda {

// Calls visit(value, half, column) on each value that this lane holds of accumulator tiles.
template <int kTiles, typename Visit>
__device__ inline void for_each(float (&tiles)[kTiles][4], Visit visit) {
#pragma unroll
  for (int j = 0; j < kTiles; ++j) {
#pragma unroll
    for (int i = 0; i < 4; ++i) visit(tiles[j][i], i / 2, 8 * j + i % 2);
  }
}

// The key of a lane's column 0, in a step that starts at `key`.
__device__ inline int lane_key(int key) { return key + lane_id() % 4 * 2; }

// Softcap, ALiBi and the masks, for the 16 rows of a piece that a warp holds.
class Logits {
 public:
  __device__ Logits(const AttentionArgs& a, const Piece& piece, int first_row)
      : a_(a), piece_(piece), first_row_(first_row) {
    const auto position_of = [&](int row) {
      return piece.seq_len - piece.q_len + int(uint32_t(piece.row_begin + clamped(row)) / a.group);
    };
    position_[0] = position_of(lane_row(first_row, 0));
    position_[1] = position_of(lane_row(first_row, 1));
    clear_begin_ = begin_for(__shfl_sync(kAllLanes, position_[1], 31));
    clear_end_ = end_for(__shfl_sync(kAllLanes, position_[0], 0));
    if (a.tree_mask) clear_end_ = min(clear_end_, piece.seq_len - piece.q_len);
  }

  // The logits are scores * factor before and after; factor is positive.
  template <int kTiles>
  __device__ void transform(float (&scores)[kTiles][4], float (&factor)[2], int key) const {
    if (a_.softcap > 0.f) {
      const float cap = a_.softcap * kLog2E, inverse = fast_reciprocal(cap);
      for_each(scores,
               [&](float& s, int half, int) { s = fast_tanh(s * (factor[half] * inverse)); });
      factor[0] = factor[1] = cap;
    }
    if (a_.alibi_slopes) {
      const float slope[2] = {a_.alibi_slopes[query(0).head] * kLog2E,
                              a_.alibi_slopes[query(1).head] * kLog2E};
      const float ahead[2] = {float(position_[0] - lane_key(key)),
                              float(position_[1] - lane_key(key))};
      for_each(scores, [&](float& s, int half, int column) {
        const float distance = fabsf(ahead[half] - column);
        s = fmaf(s, factor[half],
                 -slope[half] * (a_.use_sqrt_alibi ? fast_sqrt(distance) : distance));
      });
      factor[0] = factor[1] = 1.f;
    }
  }

  template <int kTiles>
  __device__ void mask(float (&scores)[kTiles][4], int key) const {
    if (key >= clear_begin_ && key + 8 * kTiles <= clear_end_) return;
    key = lane_key(key);
    const int begin[2] = {begin_for(position_[0]) - key, begin_for(position_[1]) - key};
    const int end[2] = {end_for(position_[0]) - key, end_for(position_[1]) - key};
    for_each(scores, [&](float& s, int half, int column) {
      if (column < begin[half] || column >= end[half]) s = -INFINITY;
    });
    if (!a_.tree_mask) return;
    const uint64_t hidden[2] = {~uint64_t(a_.tree_mask[query(0).token]),
                                ~uint64_t(a_.tree_mask[query(1).token])};
    const int first_bit = key - (piece_.seq_len - piece_.q_len);
    for_each(scores, [&](float& s, int half, int column) {
      const uint32_t bit = first_bit + column;
      if (bit < 64 && (hidden[half] >> bit & 1)) s = -INFINITY;
    });
  }

 private:
  // Rows past the tile's end repeat its last one, and are never stored.
  __device__ int clamped(int row) const { return min(row, piece_.num_rows - 1); }
  __device__ Query query(int half) const {
    return Query(a_, piece_, clamped(lane_row(first_row_, half)));
  }
  __device__ int begin_for(int position) const {
    return a_.window_left < 0 ? piece_.kv_begin : max(piece_.kv_begin, position - a_.window_left);
  }
  __device__ int end_for(int position) const {
    return a_.window_right < 0 ? piece_.kv_end : min(piece_.kv_end, position + a_.window_right + 1);
  }

  const AttentionArgs& a_;
  const Piece& piece_;
  int first_row_;
  int position_[2];
  int clear_begin_, clear_end_;  // every row of the warp sees these keys
};

// The running softmax of a lane's two rows. A step in which a row sees nothing leaves its bits
// unchanged, which deterministic attention relies on.
struct alignas(16) Softmax {
  // Stands for the maximum of no logits; finite, so that differences stay numbers.
  static constexpr float kNothing = -3e38f;

  float top[2] = {kNothing, kNothing};  // probabilities are 2^(logit - top)
  float sum[2] = {0.f, 0.f};            // of this lane's columns

  // Turns scores into probabilities of type P. Earlier sums of values must be multiplied by
  // `decay`; the caller adds the new probabilities to `sum`.
  template <typename P, int kTiles>
  __device__ void advance(float (&scores)[kTiles][4], const float (&factor)[2], float (&decay)[2]) {
    // float16 has little room below 1, so its probabilities go up to 256.
    constexpr float kHeadroom = std::is_same_v<P, fp16> ? 8.f : 0.f;
    float best[2] = {-INFINITY, -INFINITY};
    for_each(scores, [&](float& s, int half, int) { best[half] = fmaxf(best[half], s); });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // Rounded up, so that no exponent is positive however large the logits are.
      const float next =
          fmaxf(top[half], __fmaf_ru(quad_max(best[half]), factor[half], -kHeadroom));
      decay[half] = fast_exp2(top[half] - next);
      top[half] = next;
      sum[half] = __fmul_rn(sum[half], decay[half]);
    }
    for_each(scores,
             [&](float& s, int half, int) { s = fast_exp2(fmaf(s, factor[half], -top[half])); });
  }

  template <int kTiles>
  __device__ void add(float (&probabilities)[kTiles][4]) {
    for_each(probabilities, [&](float& p, int half, int) { sum[half] += p; });
  }
};

// After the first few steps the maxima seldom move.
template <int kTiles>
__device__ inline void rescale(float (&values)[kTiles][4], const float (&decay)[2]) {
  if (__all_sync(kAllLanes, decay[0] == 1.f && decay[1] == 1.f)) return;
  for_each(values, [&](float& value, int half, int) { value *= decay[half]; });
}

}  // namespace fd::cuda
