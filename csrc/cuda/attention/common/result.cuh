// What becomes of a piece's result: it is stored, or merged with the other pieces of its tile.
// A warp holds the same rows and columns in every piece, so the mma kernel's warps merge
// without each other. The Hopper kernel has its own way (sm90/merge.cuh).
#pragma once

#include "cuda/attention/common/softmax.cuh"
#include "cuda/ptx/grid.cuh"

namespace fd::cuda {

// In scratch a lane's values of kTiles accumulator tiles lie together, and a row is packs in the
// order of their first tile and then their lane.
template <int kValueDim, typename Element = float>
struct alignas(kValueDim % 64 ? 8 : 16) ScratchPack {
  static constexpr int kTiles = kValueDim % 64 ? 1 : 8 / sizeof(Element);
  static constexpr int kInRow = kValueDim / 2 / kTiles;
  using Words = std::conditional_t<kTiles == 1, float2, float4>;
  // Any row has room for float32.
  static constexpr int kRowWords = kValueDim * sizeof(float) / sizeof(Words);

  Element at[kTiles][2];

  __device__ static Words* row(const AttentionArgs& a, uint32_t scratch_row) {
    return reinterpret_cast<Words*>(a.view.partial_out) + uint64_t{scratch_row} * kRowWords;
  }
};

// Merges a row's results one at a time. The same results in the same order give the same bits,
// whoever merges them, and one without keys changes none.
struct Fold {
  float top = Softmax::kNothing, sum = 0.f;

  struct Weights {
    float earlier, next;

    __device__ float operator()(float total, float value) const {
      return fmaf(next, value, __fmul_rn(earlier, total));
    }
  };

  __device__ Weights add(float lse) {
    const float higher = fmaxf(top, lse);
    const Weights weights{fast_exp2(top - higher), fast_exp2(lse - higher)};
    top = higher;
    sum = weights(sum, 1.f);
    return weights;
  }

  __device__ float factor() const { return sum == 0.f ? 0.f : fast_reciprocal(sum); }
  __device__ float lse() const { return __fadd_rn(top, fast_log2(sum)); }
};

// One more logit in a row whose LSE is `lse`, without a value.
class Sink {
 public:
  __device__ Sink(float sink, float lse)
      : logit_(sink * kLog2E), lse_(lse), lead_(logit_ - fmaxf(lse, Softmax::kNothing)) {}

  // What it multiplies the row's output by.
  __device__ float kept() const { return fast_reciprocal(1.f + fast_exp2(lead_)); }
  __device__ float lse() const {
    return (logit_ > lse_ ? logit_ : lse_) + fast_log2(1.f + fast_exp2(-fabsf(lead_)));
  }

 private:
  float logit_, lse_, lead_;
};

__device__ inline float sink_of(const AttentionArgs& a, int head) {
  return a.sinks ? a.sinks[head] : -INFINITY;
}

// The sinks of a lane's two rows. A short kernel reads them before its keys.
struct Sinks {
  float of_half[2];

  __device__ Sinks(const AttentionArgs& a, const Piece& piece, int first_row) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Query query(a, piece, min(lane_row(first_row, half), piece.num_rows - 1));
      of_half[half] = sink_of(a, query.head);
    }
  }
};

// Two values of the output. Adding 0 turns -0 into 0, which a merge would do anyway.
template <typename T>
__device__ inline uint32_t output_pair(float low, float high, float kept) {
  return pack<T>(fmaf(low, kept, 0.f), fmaf(high, kept, 0.f));
}

// Without the branch that the compiler would put round the address's arithmetic.
__device__ inline void store_if(bool wanted, void* target, uint32_t word) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.u32 [%1], %2; }" ::"r"(+wanted),
               "l"(target), "r"(word)
               : "memory");
}

// Accumulator tiles from `first_tile` on, of the 16 rows from `first_row` on. A lane holds
// neighbouring columns in kAdjacent tiles.
template <typename T, int kValueDim, int kTiles, int kAdjacent = 1>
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
    for_each(values_, [&](float& value, int half, int) { value = __fmul_rn(value, factor[half]); });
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
  __device__ bool store(const Sinks& sinks) const {
    const bool whole = piece_.count == 1 && !piece_.is_shared_prefix();
    whole ? store_output(sinks)
          : store_partial(piece_.partial + piece_.index * piece_.partial_stride);
    return piece_.count > 1 && !piece_.is_shared_prefix();
  }

  // Takes in the earlier segments of the piece, whose total waits in the scratch rows from `first`
  // on. Then it waits there itself, or is the piece's result. Only this warp reads the total, so it
  // lies as the registers do.
  __device__ void fold(Fold (&folds)[2], int first, bool any_earlier, bool any_later) {
    float4* total = reinterpret_cast<float4*>(Pack::row(a_, first + first_row_)) +
                    32 * first_tile_ + fresh_lane_id();
    const bool live = row(0) < piece_.num_rows;
    const Fold::Weights weights[] = {folds[0].add(lse_[0]), folds[1].add(lse_[1])};
#pragma unroll
    for (int j = 0; j < kTiles; ++j) {
      const float4 earlier = any_earlier && live ? __ldcg(total + 32 * j) : float4{};
      float (&own)[4] = values_[j];
      own[0] = weights[0](earlier.x, own[0]), own[1] = weights[0](earlier.y, own[1]);
      own[2] = weights[1](earlier.z, own[2]), own[3] = weights[1](earlier.w, own[3]);
    }
    if (any_later) {
#pragma unroll
      for (int j = 0; j < kTiles; ++j)
        if (live) __stcg(total + 32 * j, bits_as<float4>(values_[j]));
      return;
    }
    for_each(values_,
             [&](float& value, int half, int) { value = __fmul_rn(value, folds[half].factor()); });
    lse_[0] = folds[0].lse(), lse_[1] = folds[1].lse();
  }

  // Counts a stored part. The last one merges them all. `warp` tells apart the warps of a tile.
  __device__ static void merge_if_last(const AttentionArgs& a, const Piece& piece, int first_row,
                                       int first_tile, int warp, const Sinks& sinks) {
    __syncwarp();
    uint32_t* counter = a.view.counters + piece.partial * kCountersPerTile + warp;
    const uint32_t earlier = lane_id() == 0 ? arrive(counter, piece.count) : 0;
    __syncwarp();
    if (__shfl_sync(kAllLanes, earlier, 0) != piece.count - 1) return;
    float values[kTiles][4];
    Result merged(a, piece, first_row, first_tile, values);
    merged.absorb(piece.partial, piece.partial_stride, piece.count);
    merged.store_output(sinks);
  }

  template <typename Element = float>
  __device__ void store_partial(int first) const {
    using Stored = ScratchPack<kValueDim, Element>;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (row(half) >= piece_.num_rows) continue;
      const int scratch_row = first + row(half);
      // Warps that share a row all store the same LSE.
      if (lane_id() % 4 == 0) __stcg(a_.view.partial_lse + scratch_row, lse_[half]);
#pragma unroll
      for (int p = 0; p < kTiles / Stored::kTiles; ++p) {
        Stored pack;
#pragma unroll
        for (int n = 0; n < 2 * Stored::kTiles; ++n)
          pack.at[n / 2][n % 2] = Element(values_[p * Stored::kTiles + n / 2][2 * half + n % 2]);
        __stcg(packs_in<Stored>(scratch_row) + 4 * p, bits_as<Words>(pack));
      }
    }
  }

  __device__ void store_output(const Sinks& sinks) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (first_row_ + 8 * half >= piece_.num_rows) break;
      const bool live = row(half) < piece_.num_rows;
      const Query query(a_, piece_, min(row(half), piece_.num_rows - 1));
      const Sink sink(sinks.of_half[half], lse_[half]);
      const float kept = sink.kept();
      uint32_t pairs[kTiles];
#pragma unroll
      for (int j = 0; j < kTiles; ++j)
        pairs[j] = output_pair<T>(values_[j][2 * half], values_[j][2 * half + 1], kept);
      if constexpr (kAdjacent == 1 && kTiles >= 8) {
        store_tiles(query.in<T>(a_.out), pairs, live ? a_.v_head_dim : 0);
      } else {
        store_pairs(query.in<T>(a_.out), pairs, live ? a_.v_head_dim : 0);
      }
      if (a_.lse && live && column(0) == 0)
        a_.lse[int64_t{query.token} * a_.num_heads + query.head] = sink.lse() * kLn2;
    }
  }

 private:
  using Pack = ScratchPack<kValueDim>;
  using Words = typename Pack::Words;
  static constexpr int kPack = Pack::kTiles, kPacks = kTiles / kPack;
  // Results in flight at once, within about 150 registers, and a shorter form for a few.
  static constexpr int kBatch = kTiles <= 4 ? 16 : kTiles <= 8 ? 6 : kTiles <= 16 ? 3 : 1;
  static constexpr int kSmallBatch = kTiles <= 4 ? 4 : kBatch;

  __device__ void store_pairs(T* out, const uint32_t (&pairs)[kTiles], int columns) const {
#pragma unroll
    for (int j = 0; j < kTiles; ++j) store_if(column(j) < columns, out + column(j), pairs[j]);
  }

  // The four lanes of a row trade their pairs of four tiles, so that each stores a whole tile's.
  // The output is to leave L2 before the keys and queries that are yet to be read.
  __device__ void store_tiles(T* out, uint32_t (&pairs)[kTiles], int columns) const {
    const int first = 8 * (first_tile_ + lane_id() % 4);
#pragma unroll
    for (int j = 0; j < kTiles; j += 4) {
#pragma unroll
      for (int bit = 1; bit <= 2; bit *= 2) {
        const bool upper = lane_id() & bit;
#pragma unroll
        for (int i = j; i < j + 4; ++i) {
          if (i & bit) continue;
          const uint32_t got = __shfl_xor_sync(kAllLanes, upper ? pairs[i] : pairs[i + bit], bit);
          pairs[i] = upper ? got : pairs[i];
          pairs[i + bit] = upper ? pairs[i + bit] : got;
        }
      }
      if (8 * j < columns - first) {
        __stcs(reinterpret_cast<uint4*>(out + first + 8 * j),
               uint4{pairs[j], pairs[j + 1], pairs[j + 2], pairs[j + 3]});
      }
    }
  }

  __device__ int row(int half) const { return lane_row(first_row_, half); }

  __device__ int column(int tile) const {
    const int j = first_tile_ + tile, t = lane_id() % 4;
    return j / kAdjacent * (8 * kAdjacent) + 2 * kAdjacent * t + j % kAdjacent * 2;
  }

  // The lane's packs are four apart.
  template <typename Stored = Pack>
  __device__ Words* packs_in(uint32_t scratch_row) const {
    return Stored::row(a_, scratch_row) + uint32_t(first_tile_) / Stored::kTiles * 4 +
           lane_id() % 4;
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

  const AttentionArgs& a_;
  const Piece& piece_;
  int first_row_, first_tile_;
  float (&values_)[kTiles][4];
  float lse_[2];  // base 2
};

}  // namespace fd::cuda
