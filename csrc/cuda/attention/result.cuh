// What becomes of a piece's result: it is stored, or merged with the other pieces of its tile.
// A warp holds the same rows and columns in every piece, so warps merge without each other.
#pragma once

#include "cuda/attention/softmax.cuh"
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

  // Merges `count` results in scratch into this one, in order. Empty ones change no bit.
  __device__ void absorb(int partial, int stride, int count) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (first_row_ + 8 * half >= piece_.num_rows) break;
      absorb_half(half, partial + min(row(half), piece_.num_rows - 1), stride, count);
    }
  }

  // `warp` tells apart the warps that hold parts of the tile.
  __device__ void finish(int warp) {
    if (piece_.count == 1 && !piece_.is_shared_prefix()) return store_output();
    store_partial();
    if (piece_.is_shared_prefix()) return;
    __syncwarp();
    uint32_t* counter = a_.view.counters + piece_.partial * kCountersPerTile + warp;
    const uint32_t earlier = lane_id() == 0 ? arrive(counter, piece_.count) : 0;
    __syncwarp();
    if (__shfl_sync(kAllLanes, earlier, 0) != piece_.count - 1) return;
    lse_[0] = lse_[1] = -INFINITY;
    for_each(values_, [](float& value, int, int) { value = 0.f; });
    absorb(piece_.partial, piece_.partial_stride, piece_.count);
    store_output();
  }

 private:
  // Results in flight at once, within about 100 registers.
  static constexpr int kBatch = kTiles <= 4 ? 12 : kTiles <= 8 ? 6 : kTiles <= 16 ? 2 : 1;

  __device__ int row(int half) const { return lane_row(first_row_, half); }

  __device__ int column(int tile) const {
    const int j = first_tile_ + tile, t = lane_id() % 4;
    return kPaired ? j / 2 * 16 + 4 * t + j % 2 * 2 : 8 * j + 2 * t;
  }

  __device__ float2* partial_at(int scratch_row, int tile) const {
    return reinterpret_cast<float2*>(a_.view.partial_out + int64_t{scratch_row} * kValueDim +
                                     column(tile));
  }

  __device__ void absorb_half(int half, int first, int stride, int count) {
    const auto lse_of = [&](int i) {
      return i < count ? __ldcg(a_.view.partial_lse + first + i * stride) : -INFINITY;
    };
    float top = fmaxf(lse_[half], Softmax::kNothing);
    for (int i = lane_id() % 4; i < count; i += 4 * 12) {
#pragma unroll
      for (int k = 0; k < 12; ++k) top = fmaxf(top, lse_of(i + 4 * k));
    }
    top = quad_max(top);

    float sum = fast_exp2(lse_[half] - top);
    scale_half(half, sum);
    for (int i = 0; i < count; i += kBatch) {
      float lse[kBatch];
      float2 others[kBatch][kTiles];
#pragma unroll
      for (int k = 0; k < kBatch; ++k) {
        lse[k] = lse_of(i + k);
#pragma unroll
        for (int j = 0; j < kTiles; ++j) {
          others[k][j] = i + k < count ? __ldcg(partial_at(first + (i + k) * stride, j)) : float2{};
        }
      }
#pragma unroll
      for (int k = 0; k < kBatch; ++k) {
        const float weight = fast_exp2(lse[k] - top);
        sum += weight;
#pragma unroll
        for (int j = 0; j < kTiles; ++j) {
          values_[j][2 * half] = fmaf(weight, others[k][j].x, values_[j][2 * half]);
          values_[j][2 * half + 1] = fmaf(weight, others[k][j].y, values_[j][2 * half + 1]);
        }
      }
    }
    scale_half(half, sum == 0.f ? 0.f : fast_reciprocal(sum));
    lse_[half] = __fadd_rn(top, fast_log2(sum));
  }

  __device__ void scale_half(int half, float factor) {
    for_each(values_, [&](float& value, int of, int) { value *= of == half ? factor : 1.f; });
  }

  __device__ void store_partial() const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (row(half) >= piece_.num_rows) continue;
      const int scratch_row = piece_.partial + piece_.index * piece_.partial_stride + row(half);
      // Warps that share a row all store the same LSE.
      if (lane_id() % 4 == 0) __stcg(a_.view.partial_lse + scratch_row, lse_[half]);
#pragma unroll
      for (int j = 0; j < kTiles; ++j) {
        __stcg(partial_at(scratch_row, j), float2{values_[j][2 * half], values_[j][2 * half + 1]});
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
