// What becomes of a piece's result: it is stored, or merged with the other pieces of its tile.
// A warp holds the same rows and columns in every piece, so warps merge without each other.
#pragma once

#include "cuda/attention/common/softmax.cuh"
#include "cuda/ptx/grid.cuh"

namespace fd::cuda {

// Accumulator tiles from `first_tile` on, of the 16 rows from `first_row` on. With kPaired, two
// tiles share 16 columns, of which a lane holds four in a row.
template <typename T, int kValueDim, int kTiles, bool kPaired = false>
class Result {
 public:
  // `values` are sums weighted by the probabilities of `softmax`.
  __device__ Result(const AttentionArgs& a, const Piece& piece, int first_row, int first_tile,
                    float (&values)[kTiles][4], const Softmax& softmax)
      : a_(a), piece_(piece), first_row_(first_row), first_tile_(first_tile), values_(values) {
    float factor[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = quad_sum(softmax.sum[half]);
      factor[half] = sum == 0.f ? 0.f : fast_reciprocal(sum);
      lse_[half] = __fadd_rn(softmax.top[half], fast_log2(sum));
    }
    for_each(values_, [&](float& value, int half, int) { value *= factor[half]; });
  }

  // A result without keys.
  __device__ Result(const AttentionArgs& a, const Piece& piece, int first_row, int first_tile,
                    float (&values)[kTiles][4])
      : a_(a), piece_(piece), first_row_(first_row), first_tile_(first_tile), values_(values) {
    clear();
  }

  // Merges `count` results in scratch into this one, in order.
  __device__ void absorb(int partial, int stride, int count) {
    // Deterministic attention needs the same batches whichever segment its tile starts at. Results
    // without keys change no bit.
    const int skew =
        a_.deterministic ? (piece_.kv_begin / kSegmentTokens - piece_.index) % kBatch : 0;
    // Four rows leave the upper lanes idle, so these take every other result.
    const bool split =
        kTiles <= 4 && !a_.deterministic && piece_.num_rows <= 4 && count > kSmallBatch;
    const bool upper = split && lane_id() >= 16;
    const int most = (count + split) >> split, own = upper ? count / 2 : most;
    partial += upper ? stride : 0;
    stride <<= split;
    if (upper) clear();
    // The two halves take turns in the first one's registers, which halves the code.
    const int halves = first_row_ + 8 < piece_.num_rows ? 2 : 1;
#pragma unroll 1
    for (int half = 0; half < halves; ++half) {
      const int first = partial + min(row(half) - 4 * upper, piece_.num_rows - 1);
      float top = fmaxf(lse_[0], Softmax::kNothing), sum = lse_[0] == -INFINITY ? 0.f : 1.f;
#pragma unroll 1
      for (int i = -skew; i < most; i += kBatch) {
        most - i <= kSmallBatch ? absorb_batch<kSmallBatch>(first, stride, i, own, top, sum)
                                : absorb_batch<kBatch>(first, stride, i, own, top, sum);
      }
      if (split) absorb_upper_lanes(top, sum);
      scale_first_half(sum == 0.f ? 0.f : fast_reciprocal(sum));
      lse_[0] = __fadd_rn(top, fast_log2(sum));
      if (halves == 2) swap_halves();
    }
  }

  // Stores the result, and returns whether it is a part that awaits `merge_if_last`.
  __device__ bool store() const {
    const bool whole = piece_.count == 1 && !piece_.is_shared_prefix();
    whole ? store_output() : store_partial();
    return piece_.count > 1 && !piece_.is_shared_prefix();
  }

  // Counts a stored part. The last one merges them all. `warp` tells apart the warps of a tile.
  __device__ static void merge_if_last(const AttentionArgs& a, const Piece& piece, int first_row,
                                       int first_tile, int warp) {
    __syncwarp();
    uint32_t* counter = a.view.counters + piece.partial * kCountersPerTile + warp;
    const uint32_t earlier = lane_id() == 0 ? arrive(counter, piece.count) : 0;
    __syncwarp();
    if (__shfl_sync(kAllLanes, earlier, 0) != piece.count - 1) return;
    float values[kTiles][4];
    Result merged(a, piece, first_row, first_tile, values);
    merged.absorb(piece.partial, piece.partial_stride, piece.count);
    merged.store_output();
  }

 private:
  // In scratch a lane's values of kPack tiles lie together.
  static constexpr int kPack = kValueDim % 64 ? 1 : 2, kPacks = kTiles / kPack;
  struct alignas(8 * kPack) Pack {
    float at[kPack][2];
  };
  using Words = std::conditional_t<kPack == 1, float2, float4>;
  // Results in flight at once, within about 150 registers, and a shorter form for a few.
  static constexpr int kBatch = kTiles <= 4 ? 16 : kTiles <= 8 ? 6 : kTiles <= 16 ? 3 : 1;
  static constexpr int kSmallBatch = kTiles <= 4 ? 4 : kBatch;

  __device__ int row(int half) const { return lane_row(first_row_, half); }

  __device__ int column(int tile) const {
    const int j = first_tile_ + tile, t = lane_id() % 4;
    return kPaired ? j / 2 * 16 + 4 * t + j % 2 * 2 : 8 * j + 2 * t;
  }

  // The lane's packs are four apart.
  __device__ Words* packs_in(uint32_t scratch_row) const {
    return reinterpret_cast<Words*>(a_.view.partial_out + first_tile_ * 8) + lane_id() % 4 +
           uint64_t{scratch_row} * (kValueDim / 2 / kPack);
  }

  // Takes in those of results i to i + kSize - 1 that exist.
  template <int kSize>
  __device__ void absorb_batch(int first, int stride, int i, uint32_t count, float& top,
                               float& sum) {
    float lse[kSize], next = top;
    Pack others[kSize][kPacks];
#pragma unroll
    for (int k = 0; k < kSize; ++k) {
      const uint32_t index = i + k, scratch_row = first + min(index, count - 1) * stride;
      lse[k] = __ldcg(a_.view.partial_lse + scratch_row);
#pragma unroll
      for (int p = 0; p < kPacks; ++p)
        others[k][p] = bits_as<Pack>(__ldcg(packs_in(scratch_row) + 4 * p));
      if (index >= count) lse[k] = -INFINITY;
      next = fmaxf(next, lse[k]);
    }
    const float decay = fast_exp2(top - next);
    top = next;
    sum = __fmul_rn(sum, decay);
    scale_first_half(decay);
#pragma unroll
    for (int k = 0; k < kSize; ++k) {
      const float weight = fast_exp2(lse[k] - top);
      sum += weight;
#pragma unroll
      for (int n = 0; n < 2 * kTiles; ++n) {
        float& value = values_[n / 2][n % 2];
        value = fmaf(weight, others[k][n / 2 / kPack].at[n / 2 % kPack][n % 2], value);
      }
    }
  }

  __device__ void absorb_upper_lanes(float& top, float& sum) {
    const auto upper = [](float x) { return __shfl_xor_sync(kAllLanes, x, 16); };
    const float next = fmaxf(top, upper(top)), decay = fast_exp2(top - next);
    top = next;
    sum *= decay;
    sum += upper(sum);
    scale_first_half(decay);
#pragma unroll
    for (int n = 0; n < 2 * kTiles; ++n) values_[n / 2][n % 2] += upper(values_[n / 2][n % 2]);
  }

  __device__ void clear() {
    lse_[0] = lse_[1] = -INFINITY;
    for_each(values_, [](float& value, int, int) { value = 0.f; });
  }

  __device__ void scale_first_half(float factor) {
    for_each(values_, [&](float& value, int half, int) { value *= half ? 1.f : factor; });
  }

  __device__ void swap_halves() {
    swap(lse_[0], lse_[1]);
#pragma unroll
    for (int n = 0; n < 2 * kTiles; ++n) swap(values_[n / 2][n % 2], values_[n / 2][2 + n % 2]);
  }

  __device__ void store_partial() const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (row(half) >= piece_.num_rows) continue;
      const int scratch_row = piece_.partial + piece_.index * piece_.partial_stride + row(half);
      // Warps that share a row all store the same LSE.
      if (lane_id() % 4 == 0) __stcg(a_.view.partial_lse + scratch_row, lse_[half]);
#pragma unroll
      for (int p = 0; p < kPacks; ++p) {
        Pack pack;
#pragma unroll
        for (int n = 0; n < 2 * kPack; ++n)
          pack.at[n / 2][n % 2] = values_[p * kPack + n / 2][2 * half + n % 2];
        __stcg(packs_in(scratch_row) + 4 * p, bits_as<Words>(pack));
      }
    }
  }

  __device__ void store_output() const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (row(half) >= piece_.num_rows) continue;
      const Query query(a_, piece_, row(half));
      T* out = query.in<T>(a_.out);
#pragma unroll
      for (int j = 0; j < kTiles; ++j) {
        // Adding 0 turns -0 into 0, as a merge does.
        *reinterpret_cast<uint32_t*>(out + column(j)) =
            pack<T>(values_[j][2 * half] + 0.f, values_[j][2 * half + 1] + 0.f);
      }
      if (a_.lse && column(0) == 0) {
        a_.lse[int64_t{query.token} * a_.num_heads + query.head] = lse_[half] * kLn2;
      }
    }
  }

  const AttentionArgs& a_;
  const Piece& piece_;
  int first_row_, first_tile_;
  float (&values_)[kTiles][4];
  float lse_[2];  // base 2
};

}  // namespace fd::cuda
