// The indexer's scores of one query: KernelSet's score.
//
// Each lane holds one key and runs the same operations, so equal keys get equal scores.
#pragma once

#include "cpu/kernels/cache_formats.h"
#include "cpu/kernels/logits.h"

namespace fd::cpu::FD_ISA {

template <typename Operands, typename Cache>
class Scorer {
 public:
  Scorer(const FdSelectTokensParams& p, const IndexQuery& query, Workspace& workspace)
      : cache_(p.cache),
        query_(query),
        workspace_(workspace),
        q_(Matrix::of_heads(workspace.queries, p.num_heads, cache_.head_dim,
                            Operands::query_floats(cache_.head_dim) + kLineFloats)) {
    for (int head = 0; head < q_.rows; ++head) {
      read_floats(p.dtype, head_address(p.q, p.dtype, query.token, head), q_.columns, 1,
                  q_.row(head));
      to_strip_order<Format>(q_.row(head), q_.columns);
      Operands::to_query(q_.row(head), q_.columns, 1);
    }
    const int bytes = element_bytes(p.weights_dtype);
    char padded[sizeof weights_] = {};
    __builtin_memcpy(padded,
                     static_cast<const char*>(p.weights) + query.token * p.weights_stride * bytes,
                     q_.rows * bytes);
    read_floats(p.weights_dtype, padded, kMaxIndexHeads, 1, weights_);
  }

  // Scores the kStepKeys keys from `origin`.
  void score_step(int64_t origin, float* scores) const {
    Prefetcher next(runs_in(cache_.k, origin + kStepKeys), q_.columns * Cache::kBits / 8);
    next.spread_over(kStepKeys / kStrip * ceil_div(q_.rows, kProductRows));
    const Runs keys = Cache::readable(runs_in(cache_.k, origin), q_.columns, workspace_);
    float* panel = workspace_.unpacked;
    for (int key = 0; key < kStepKeys; key += kStrip) {
      transpose_keys<Operands, Format>(keys.row(key), keys.stride, q_, panel);
      transpose_keys<Operands, Format>(keys.row(key + kLanes), keys.stride, q_, panel + kLanes);
      store(scores + key, score_panel(panel, next));
    }
    // A scale is never negative, so it can be applied after the ReLU.
    float scales[kStepKeys];
    constexpr bool kScaled = Cache::kScaleFactor != 0;
    if (kScaled) {
      read_scales(runs_in(cache_.k_scale, origin), cache_.scale_dtype, Cache::kScaleFactor, scales);
    }
    update_vectors(scores, kStepKeys, [&](Floats score, int key) {
      if (kScaled) score *= load(scales + key);
      return score == score ? score : splat(-kInfinity);
    });
  }

 private:
  using Format = typename Cache::Element;

  // A run beyond the query's keys borrows the last that has any.
  Runs runs_in(const FdPaged& tensor, int64_t origin) const {
    Runs runs{{}, tensor.token_stride};
    const uint32_t block_size = cache_.block_size;
    for (int i = 0; i < kStepRuns; ++i) {
      const uint32_t key = lesser<int64_t>(origin + i * kRunKeys, query_.num_keys - 1) & -kRunKeys;
      runs.run[i] = row_address(tensor, query_.blocks[key / block_size], 0, key % block_size);
    }
    return runs;
  }

  Pair score_panel(const float* panel, Prefetcher& next) const {
    Pair scores{};
    for_row_blocks<kProductRows>(q_.rows, [&](int first, auto rows) {
      next.fetch_slice();
      Pair dots[rows.value] = {};
      accumulate<Operands>(dots, q_.row(first), q_.stride, reinterpret_cast<const char*>(panel),
                           sizeof(Pair), q_.columns / Operands::kPerLane);
      FD_UNROLL
      for (int r = 0; r < rows.value; ++r) {
        const Floats weight = splat(weights_[first + r]);
        scores.first = fma(weight, max(Floats{}, dots[r].first), scores.first);
        scores.second = fma(weight, max(Floats{}, dots[r].second), scores.second);
      }
    });
    return scores;
  }

  const FdCache& cache_;
  const IndexQuery& query_;
  Workspace& workspace_;
  const Matrix q_;
  float weights_[kMaxIndexHeads];
};

template <typename Operands>
void score(const FdSelectTokensParams& p, const IndexQuery& query, Range keys, Workspace& workspace,
           float* scores) {
  with_cache_format(p.cache, [&](auto format) {
    using Cache = decltype(format);
    with_operands<Operands, Cache>(p.dtype == FD_BFLOAT16, [&](auto operands) {
      const Scorer<decltype(operands), Cache> scorer(p, query, workspace);
      for (int64_t origin = keys.begin; origin < keys.end; origin += kStepKeys) {
        scorer.score_step(origin, scores + origin);
      }
    });
  });
}

}  // namespace fd::cpu::FD_ISA
