// From a warp's raw scores to probabilities, a step at a time. Logits are kept in base 2.
#pragma once

#include "cuda/attention/common/piece.cuh"
#include "cuda/attention/common/reach.cuh"

namespace fd::cuda {

// Calls visit(value, half, column) on each value that this lane holds of accumulator tiles: four
// of each, or two where only their first eight rows are kept.
template <int kTiles, int kValues, typename Visit>
__device__ inline void for_each(float (&tiles)[kTiles][kValues], Visit visit) {
#pragma unroll
  for (int j = 0; j < kTiles; ++j) {
#pragma unroll
    for (int i = 0; i < kValues; ++i) visit(tiles[j][i], i / 2, 8 * j + i % 2);
  }
}

// The key of a lane's column 0, in a step that starts at `key`.
__device__ inline int lane_key(int key) { return key + lane_id() % 4 * 2; }

// Softcap, ALiBi and the masks, for the 16 rows of a piece that a warp holds.
class Logits {
 public:
  // `usual` is a constant, which promises that there is neither a tree nor a bias.
  __device__ Logits(const AttentionArgs& a, const Piece& piece, int first_row, bool usual = false)
      : a_(a), piece_(piece), first_row_(first_row), usual_(usual) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      begin_[half] = max(piece.kv_begin, reach_begin(a, position(half)));
      end_[half] = min(piece.kv_end, reach_end(a, position(half)));
    }
    int clear_end = end_[0];
    if (__builtin_expect(has_tree(), false)) {
      begin_[0] = begin_in_tree(0), begin_[1] = begin_in_tree(1);
      end_[0] = end_[1] = piece.kv_end;
      clear_end = min(piece.kv_end, older());
    }
    clear_begin_ = __reduce_max_sync(kAllLanes, max(begin_[0], begin_[1]));
    clear_end_ = __reduce_min_sync(kAllLanes, clear_end);
  }

  // Whether `transform` and `mask` have nothing to do for these keys. The common case then runs
  // without a branch, and the compiler can overlap its parts.
  __device__ bool plain(int key, int keys) const {
    return __builtin_expect(clear(key, keys) && !biased(), true);
  }

  __device__ bool biased() const { return !usual_ && a_.biased; }

  // The logits are scores * factor before and after; factor is positive.
  template <int kTiles, int kValues>
  __device__ void transform(float (&scores)[kTiles][kValues], float (&factor)[2], int key) const {
    if (usual_) return;
    if (a_.softcap > 0.f) {
      const float cap = a_.softcap * kLog2E, inverse = fast_reciprocal(cap);
      for_each(scores,
               [&](float& s, int half, int) { s = fast_tanh(s * (factor[half] * inverse)); });
      factor[0] = factor[1] = cap;
    }
    if (a_.alibi_slopes) {
      const float slope[2] = {a_.alibi_slopes[query(0).head] * kLog2E,
                              a_.alibi_slopes[query(1).head] * kLog2E};
      const float ahead[2] = {float(position(0) - lane_key(key)),
                              float(position(1) - lane_key(key))};
      for_each(scores, [&](float& s, int half, int column) {
        const float distance = fabsf(ahead[half] - column);
        s = fmaf(s, factor[half],
                 -slope[half] * (a_.use_sqrt_alibi ? fast_sqrt(distance) : distance));
      });
      factor[0] = factor[1] = 1.f;
    }
  }

  template <int kTiles, int kValues>
  __device__ void mask(float (&scores)[kTiles][kValues], int key) const {
    if (clear(key, 8 * kTiles)) return;
#pragma unroll
    for (int half = 0; half < kValues / 2; ++half) {
      const uint64_t off_tree = has_tree() ? ~path(half) : 0;
#pragma unroll
      for (int first = 0; first < kTiles; first += 4) {
        const uint32_t seen = visible(half, off_tree, lane_key(key) + 8 * first);
#pragma unroll
        for (int n = 0; n < 2 * (kTiles < 4 ? kTiles : 4); ++n) {
          if (!(seen & 1u << (n / 2 * 8 + n % 2)))
            scores[first + n / 2][2 * half + n % 2] = -INFINITY;
        }
      }
    }
  }

 private:
  __device__ bool has_tree() const { return !usual_ && a_.tree_mask; }
  __device__ int older() const { return piece_.seq_len - piece_.q_len; }
  __device__ int position(int half) const {
    return older() + (piece_.row_begin + clamped(lane_row(first_row_, half))) / a_.by_group;
  }
  __device__ uint64_t path(int half) const { return a_.tree_mask[query(half).token]; }

  // Windows and chunks count along the query's path (attention.h), and may lose its first nodes.
  __device__ int begin_in_tree(int half) const {
    uint64_t nodes = path(half) & (~0ull >> (64 - piece_.q_len & 63));
    int first = reach_begin(a_, older() + max(__popcll(nodes) - 1, 0));
    if (first > max(older(), 0)) {
#pragma unroll 1
      for (int lost = first - older(); lost > 0; --lost) nodes &= nodes - 1;
      first = older() + __ffsll(nodes) - 1;
    }
    return max(piece_.kv_begin, first);
  }

  __device__ bool clear(int key, int keys) const {
    return key >= clear_begin_ && key + keys <= clear_end_;
  }
  // A bit for each of the 32 keys from `key` on that the query sees.
  __device__ uint32_t visible(int half, uint64_t off_tree, int key) const {
    const auto below = [&](int end) { return __funnelshift_lc(~0u, 0, max(end - key, 0)); };
    const int node = key - older();
    const uint32_t hidden = node >= 64 || node <= -32 ? 0
                            : node >= 0               ? off_tree >> node
                                                      : off_tree << -node;
    return below(end_[half]) & ~below(begin_[half]) & ~hidden;
  }

  // Rows past the tile's end repeat its last one, and are never stored.
  __device__ int clamped(int row) const { return min(row, piece_.num_rows - 1); }
  __device__ Query query(int half) const {
    return Query(a_, piece_, clamped(lane_row(first_row_, half)));
  }

  const AttentionArgs& a_;
  const Piece& piece_;
  int first_row_;
  bool usual_;
  int begin_[2], end_[2];        // the keys that this lane's rows see, but for those off their path
  int clear_begin_, clear_end_;  // every row of the warp sees these keys
};

// The running softmax of a lane's two rows. A step in which a row sees nothing leaves its bits
// unchanged, which deterministic attention relies on.
struct alignas(16) Softmax {
  // Stands for the maximum of no logits; finite, so that differences stay numbers.
  static constexpr float kNothing = -3e38f;

  float top[2] = {kNothing, kNothing};  // probabilities are 2^(logit - top)
  float sum[2] = {0.f, 0.f};            // of this lane's columns

  // Turns scores into probabilities of type P, which the caller adds to `sum`. A row's top moves
  // only when a probability would be too large, so most steps need no shuffle and no scaling. When
  // it does, decayed(decay) must multiply the earlier sums of values.
  template <typename P, int kTiles, int kValues, typename Decayed>
  __device__ void advance(float (&scores)[kTiles][kValues], const float (&factor)[2],
                          Decayed decayed) {
    constexpr int kHalves = kValues / 2;
    float best[2];
    find_largest(scores, best);
    const auto too_large = [&](int half) {
      return half < kHalves && fmaf(best[half], factor[half], -top[half]) > kLimit<P>;
    };
    if (__builtin_expect(__any_sync(kAllLanes, too_large(0) || too_large(1)), false)) {
      float decay[2] = {1.f, 1.f};
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        best[half] = quad_max(best[half]);
        const float next = top_for<P>(best[half], factor[half]);
        decay[half] = move_top(half, too_large(half) ? next : top[half]);
      }
      decayed(decay);
    }
    for_each(scores,
             [&](float& s, int half, int) { s = fast_exp2(fmaf(s, factor[half], -top[half])); });
  }

  template <int kTiles>
  __device__ void add(float (&probabilities)[kTiles][4]) {
    for_each(probabilities, [&](float& p, int half, int) { sum[half] += p; });
  }

  // A moved top puts the largest probability at 2^kRoom: float16 has little room below 1.
  template <typename P>
  static constexpr float kRoom = std::is_same_v<P, fp16> ? 8.f : 0.f;
  template <typename P>
  static constexpr float kLimit = kRoom<P> + 7.f;

  // Rounded up, so that no exponent passes kRoom however large the logits are.
  template <typename P>
  __device__ static float top_for(float score, float factor) {
    return __fmaf_ru(score, factor, -kRoom<P>);
  }

  template <int kTiles, int kValues>
  __device__ static void find_largest(float (&scores)[kTiles][kValues], float (&largest)[2]) {
    float chains[2][2] = {};  // two for each row, which do not wait for each other
    for_each(scores, [&](float& s, int half, int column) {
      float& chain = chains[half][column % 2];
      chain = column < 2 ? s : fmaxf(chain, s);
    });
    for (int half : {0, 1}) largest[half] = fmaxf(chains[half][0], chains[half][1]);
  }

  // Returns the decay.
  __device__ float move_top(int half, float next) {
    const float decay = fast_exp2(top[half] - next);
    top[half] = next;
    sum[half] = __fmul_rn(sum[half], decay);
    return decay;
  }
};

// One step over a 16-bit cache, from scores to probabilities of type P.
template <typename P, int kTiles, typename Decayed>
__device__ inline void weigh(float (&scores)[kTiles][4], const float (&query_factor)[2],
                             const Logits& logits, int key, Softmax& softmax, Decayed decayed) {
  float factor[2] = {query_factor[0], query_factor[1]};
  if (!logits.plain(key, 8 * kTiles)) {
    logits.transform(scores, factor, key);
    logits.mask(scores, key);
  }
  softmax.advance<P>(scores, factor, decayed);
  softmax.add(scores);
}

// V's scale as `weigh_codes` takes it. A zero scale becomes one that is too small to matter.
struct ValueScale {
  static constexpr float kFloor = 0x1p-90f;

  float log, inverse;

  template <typename Format>
  __device__ static ValueScale of(float scale) {
    const float floored = fmaxf(scale, kFloor);
    if constexpr (!Format::kRotated) return {fast_log2(floored), fast_reciprocal(floored)};
    // No integer is NaN, so the logarithm passes that on, where the mask can still hide it. And a
    // scale may be above 2^126, whose inverse fast_reciprocal would flush to zero.
    return {fast_log2(max_or_nan(scale, kFloor)), fast_reciprocal(floored / 4) / 4};
  }
};

// One step over codes, which the tensor cores multiply unscaled. K's scale multiplies the
// score. V's joins the logit, so that probability * scale peaks at the top of float16's range
// whatever the scales are, and the sum of probabilities divides it out again. `scales` gives
// those of this lane's columns.
template <int kTiles, int kValues, typename Scales, typename Decayed>
__device__ inline void weigh_codes(float (&scores)[kTiles][kValues], const float (&query_factor)[2],
                                   const Logits& logits, int key, Softmax& softmax,
                                   const Scales& scales, Decayed decayed) {
  float factor[2] = {query_factor[0], query_factor[1]};
  const auto to_logits = [&](auto transform) {
    for_each(scores, [&](float& s, int, int column) { s = __fmul_rn(s, scales.key(column)); });
    transform();
    for_each(scores, [&](float& s, int half, int column) {
      s = fmaf(s, factor[half], scales.log_value(column));
    });
  };
  if (logits.plain(key, 8 * kTiles)) {
    to_logits([] {});
  } else {
    to_logits([&] { logits.transform(scores, factor, key); });
    logits.mask(scores, key);
  }
  softmax.advance<fp16>(scores, {1.f, 1.f}, decayed);
  for_each(scores, [&](float& p, int half, int column) {
    softmax.sum[half] = fmaf(p, scales.inverse_value(column), softmax.sum[half]);
  });
}

template <int kTiles>
__device__ inline void rescale(float (&values)[kTiles][4], const float (&decay)[2]) {
  for_each(values, [&](float& value, int half, int) { value *= decay[half]; });
}

}  // namespace fd::cuda
