// The consumers' softmax. It must fit beside another consumer's products, so after the first step
// it does not look for the largest logit. It tries the tops that it has, and starts again if that
// overflows.
#pragma once

#include "cuda/attention/common/softmax.cuh"
#include "cuda/ptx/mma.cuh"

namespace fd::cuda {

// Stands for the scales of a cache of 16 bits.
struct NoScales {};

// What a warp knows of its rows for a whole piece.
struct Rows {
  float factor[2];  // from a row's scores to its logits
  bool few;         // the last eight are not in use
  bool fused;       // the factors are 1, and the bits may depend on the batch
};

// One step, from `scores` to `probabilities` of type P. If a top moves, the earlier sums in
// `values` follow.
template <typename P, int kTiles, int kValueTiles>
class StepSoftmax {
 public:
  // `first` says that no top is set yet, so that there is no use in trying them.
  __device__ StepSoftmax(float (&scores)[kTiles][4], const Rows& rows, bool first, Softmax& softmax,
                         float (&values)[kValueTiles][4], uint4 (&probabilities)[kTiles / 2])
      : scores_(scores),
        rows_(rows),
        factor_{rows.factor[0], rows.factor[1]},
        first_(first),
        softmax_(softmax),
        values_(values),
        probabilities_(probabilities) {}

  __device__ void weigh(const Logits& logits, int key, NoScales) {
    if (!logits.plain(key, 8 * kTiles)) {
      logits.transform(scores_, factor_, key);
      logits.mask(scores_, key);
    }
    advance(Once{});
  }

  // Codes, as in `weigh_codes`. Mostly the producer has applied V's scales already.
  template <typename Scales>
  __device__ void weigh(const Logits& logits, int key, const Scales& scales) {
    const bool plain = logits.plain(key, 8 * kTiles);
    const bool usual = !first_ & plain & scales.values_are_scaled();
    if (__builtin_expect(usual && fits_by_key(scales), true)) return;
    __syncwarp();  // these keep the loads of scales apart, for want of registers
    for_each(scores_, [&](float& s, int, int column) { s = __fmul_rn(s, scales.key(column)); });
    if (scales.values_are_scaled() && !logits.biased()) {
      logits.mask(scores_, key);
      return advance(Once{});
    }
    if (!plain) logits.transform(scores_, factor_, key);
    __syncwarp();
    for_each(scores_, [&](float& s, int half, int column) {
      s = fmaf(s, factor_[half], scales.log_value(column));
    });
    factor_[0] = factor_[1] = 1.f;
    logits.mask(scores_, key);
    __syncwarp();
    advance([&](int column) { return scales.inverse_value(column); });
  }

 private:
  static constexpr float kMostTotal = 1 << int(Softmax::kLimit<P>);

  // A probability counts share(column) times in its row's sum, or else once.
  struct Once {};

  // `exact` gives the bits of the general way, since a factor is a power of two here.
  template <typename Scales>
  __device__ bool fits_by_key(const Scales& scales) {
    const auto fused = [&](float s, int half, int column) {
      return fmaf(s, scales.key(column), -softmax_.top[half]);
    };
    const auto exact = [&](float s, int half, int column) {
      return exponent(__fmul_rn(s, scales.key(column)), half);
    };
    if (__builtin_expect(rows_.fused, true)) {
      exponentiate(Once{}, fused);
    } else {
      rows_.few ? exponentiate<1>(Once{}, exact) : exponentiate(Once{}, exact);
    }
    return keep_if_it_fits();
  }

  template <typename Share>
  __device__ void advance(Share share) {
    const auto of_score = [&](float s, int half, int) { return exponent(s, half); };
    if (!first_) {
      exponentiate(share, of_score);
      if (__builtin_expect(keep_if_it_fits(), true)) return;
    }
    move_tops();
    __syncwarp();
    exponentiate(share, of_score);
    keep();
  }

  __device__ float exponent(float score, int half) const {
    return fmaf(score, factor_[half], -softmax_.top[half]);
  }

  template <int kHalves = 2, typename Share, typename Exponent>
  __device__ void exponentiate(Share share, Exponent exponent_of) {
    total_[0] = total_[1] = sum_[0] = sum_[1] = -0.f;
#pragma unroll
    for (int j = 0; j < kTiles; j += 2) {
      float two[2][4];
      memcpy(two, scores_ + j, sizeof two);
      for_each(two, [&](float& p, int half, int column) {
        p = half < kHalves ? fast_exp2(exponent_of(p, half, 8 * j + column)) : 0.f;
        if (half >= kHalves) return;
        total_[half] += p;
        if constexpr (std::is_same_v<Share, Once>) {
          sum_[half] = total_[half];
        } else {
          sum_[half] = fmaf(p, share(8 * j + column), sum_[half]);
        }
      });
      probabilities_[j / 2] = as_operand<P>(two[0], two[1]);
    }
  }

  __device__ bool keep_if_it_fits() {
    if (__any_sync(kAllLanes, fmaxf(total_[0], total_[1]) > kMostTotal)) return false;
    keep();
    return true;
  }

  __device__ void keep() { softmax_.sum[0] += sum_[0], softmax_.sum[1] += sum_[1]; }

  // Only of the rows that overflowed, so that a row's bits depend on that row alone.
  __device__ void move_tops() {
    float best[2], decay[2];
    Softmax::find_largest(scores_, best);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float top = softmax_.top[half];
      const float next = fmaxf(top, Softmax::top_for<P>(quad_max(best[half]), factor_[half]));
      decay[half] = softmax_.move_top(half, quad_max(total_[half]) > kMostTotal ? next : top);
    }
    if (!first_) rescale(values_, decay);
  }

  float (&scores_)[kTiles][4];
  const Rows& rows_;
  float factor_[2];
  bool first_;
  Softmax& softmax_;
  float (&values_)[kValueTiles][4];
  uint4 (&probabilities_)[kTiles / 2];
  // Of this lane's probabilities in this step: as they are, and as they count.
  float total_[2] = {INFINITY, INFINITY}, sum_[2];
};

}  // namespace fd::cuda
