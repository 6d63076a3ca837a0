// The attention kernel for sm_80 and later: four warps around a ring of cp.async stages. A block
// first takes pieces from the queue, then runs its share of the narrow ones.
#pragma once

#include "cuda/attention/kernels.h"
#include "cuda/attention/result.cuh"
#include "cuda/attention/ring.cuh"
#include "cuda/attention/warp_attention.cuh"

namespace fd::cuda {

constexpr int kMmaThreads = 32 * kLoadingWarps;

template <typename T, int kHeadDim, bool kFp8>
class MmaBlock {
 public:
  static constexpr bool kMla = kHeadDim == kMlaHeadDim;
  static constexpr int kValueDim = kMla ? kMlaValueDim : kHeadDim;
  static constexpr int kStep = mma_step_keys(kHeadDim, kFp8);
  using Stage = cuda::Stage<kHeadDim, kFp8, kStep>;
  static constexpr int kScoreBytes = kMla ? kMmaThreads * kStep * 2 : 0;
  static constexpr int kStages = (kMmaSharedBytes - kScoreBytes) / Stage::kBytes;
  static constexpr int kSharedBytes = kStages * Stage::kBytes + kScoreBytes;
  static_assert(kStages >= 3 && kSegmentTokens % kStep == 0);

  __device__ MmaBlock(const AttentionArgs& a, char* ring) : a_(a), ring_(ring), warp_(warp_id()) {}

  // Asks L2 for the first step of the block's share while the previous kernel still runs. That
  // kernel may be writing the plan or the table, so nothing read here is trusted.
  __device__ void prefetch() const {
    const Piece piece = Coming<Piece, true>(a_.view.narrow, blockIdx.x).get();
    const FdSequences& seqs = a_.sequences;
    const uint32_t key = (piece.kv_begin & -16) + threadIdx.x * 16;
    if (threadIdx.x * 16 >= kStep || piece.num_rows <= 0 || key >= piece.kv_end ||
        uint32_t(piece.seq) >= seqs.num_seqs || uint32_t(piece.kv_head) >= a_.cache.num_kv_heads ||
        key >> a_.block_shift >= seqs.table_width) {
      return;
    }
    const int block = __ldcg(table_row(a_, piece.seq) + (key >> a_.block_shift));
    if (uint32_t(block) >= a_.cache.num_blocks) return;
    const int64_t byte = int64_t{cache_row(a_, block, piece.kv_head, key)} * Stage::kRowBytes;
    prefetch_to_l2(static_cast<const char*>(a_.cache.k) + byte, 16 * Stage::kRowBytes);
    if (!kMla) prefetch_to_l2(static_cast<const char*>(a_.cache.v) + byte, 16 * Stage::kRowBytes);
  }

  // A block leaves the queue only when it is empty. So every piece of a shared prefix is with a
  // running block by then, and waiting for it cannot deadlock.
  __device__ void run_queue(int num_pieces) {
    PlanHeader* header = a_.view.header;
    int claimed = 0;
    const auto claim = [&] {
      if (threadIdx.x == 0) claimed = atomicInc(&header->mma_cursor, num_pieces + gridDim.x - 1);
    };
    for (claim();;) {
      int* taken = reinterpret_cast<int*>(ring_);
      if (threadIdx.x == 0) *taken = claimed;
      __syncthreads();
      const int index = uniform(*taken);
      __syncthreads();
      if (index >= num_pieces) return;
      const Piece piece = Coming(a_.view.queue, index).get();
      constexpr bool kWgmmaFits = kHasWgmma && !kFp8 && (kHeadDim == 64 || kHeadDim == 128);
      kWgmmaFits&& a_.schedule.hopper ? run_wide<kWgmmaFits>(piece, claim)
                                      : run_wide<false>(piece, claim);
      __syncthreads();
      if (piece.is_shared_prefix() && threadIdx.x == kMmaThreads - 1)
        arrive(&header->shared_done, UINT32_MAX);
    }
  }

  __device__ void run_share(Piece piece, const PlanHeader& header) {
    if (piece.num_rows == 0) return;
    NarrowRing ring(a_, ring_, piece, warp_);
    while (piece.num_rows > 0) {
      const Coming following(a_.view.narrow, piece.next);
      // Deterministic attention takes the piece apart into segments.
      const int kv_end = piece.kv_end;
      do {
        const int segment_end = (piece.kv_begin & -kSegmentTokens) + kSegmentTokens;
        piece.kv_end = a_.deterministic ? min(kv_end, segment_end) : kv_end;
        run_narrow(ring, piece, header);
        piece.kv_begin = piece.kv_end;
        ++piece.index;
      } while (piece.kv_begin < kv_end);
      piece = following.get();
    }
  }

 private:
  static constexpr int kValueTiles = kValueDim / 8;
  // On a narrow tile the warps divide the keys, and the columns of V where these would not fit in
  // one warp's registers.
  static constexpr int kColumnWarps = kValueDim <= 128 ? 1 : kValueDim / 128;
  static constexpr int kKeyWarps = kLoadingWarps / kColumnWarps;
  static constexpr int kWarpTiles = kValueTiles / kColumnWarps;
  static constexpr int kOwnTiles = kWarpTiles / kKeyWarps;
  using NarrowRing = Ring<Stage, kStages, Reuse::kOnce,
                          kColumnWarps == 1 ? Readers::kOwnWarp : Readers::kAllWarps>;
  using Narrow = WarpAttention<T, kHeadDim, kFp8, Stage, kWarpTiles>;
  using NarrowResult = Result<T, kValueDim, kOwnTiles, kFp8>;
  using Wide = WarpAttention<T, kHeadDim, kFp8, Stage, kValueTiles>;

  // Each warp takes 16 rows and every key. kTogether is for Hopper, where only shared prefixes come
  // here, and the few blocks that read one do so at the same time.
  // Calls claim() for the next piece while the result is stored.
  template <bool kTogether, typename Claim>
  __device__ void run_wide(const Piece& piece, Claim claim) {
    constexpr int kKeys = kHeadDim == 256 ? 16 : kFp8 ? 32 : 64;
    constexpr Readers kReaders = kTogether ? Readers::kWarpgroup : Readers::kAllWarps;
    const int first_row = 16 * warp_;
    const bool has_rows = first_row < piece.num_rows;
    const Steps<kStep> steps(piece);
    Ring<Stage, kStages, kTogether ? Reuse::kOnce : Reuse::kShared, kReaders> ring(a_, ring_, piece,
                                                                                   warp_);
    Wide wide(a_, piece, first_row, 0);
    for (int step = 0; step < steps.count; ++step) {
      const char* stage = ring.next();
      if constexpr (kTogether) {
        wide.attend_together(stage, steps.key(step));
      } else {
#pragma unroll 1
        for (int first = 0; has_rows && first < kStep; first += kKeys) {
          wide.template attend<kKeys>(stage, first, steps.key(step) + first);
        }
      }
    }
    claim();
    if (!has_rows) return;
    wide.conclude();
    using WideResult = Result<T, kValueDim, kValueTiles, kFp8>;
    if (WideResult(a_, piece, first_row, 0, wide.values, wide.softmax).store()) {
      WideResult::merge_if_last(a_, piece, first_row, 0, warp_);
    }
  }

  __device__ void run_narrow(NarrowRing& ring, const Piece& piece, const PlanHeader& header) {
    constexpr int kKeys = kStep / kKeyWarps;
    const int first = warp_ % kKeyWarps * kKeys;
    const Steps<kStep> steps(piece);
    using SharedScores = typename Narrow::SharedScores;
    static_assert(!kMla || sizeof(SharedScores) == kScoreBytes);
    Narrow narrow(a_, piece, 0, warp_ / kKeyWarps * kWarpTiles,
                  reinterpret_cast<SharedScores*>(ring_ + kStages * Stage::kBytes));
    char* stage = nullptr;
    for (int step = 0; step < steps.count; ++step) {
      stage = ring.next();
      narrow.template attend<kKeys>(stage, first, steps.key(step) + first);
    }
    narrow.conclude();

    float values[kOwnTiles][4] = {};
    const Softmax softmax = exchange(narrow, stage, values);
    NarrowResult result(a_, piece, 0, warp_ * kOwnTiles, values, softmax);
    if (__builtin_expect(!kMla && piece.prefix_count > 0, false)) {
      while (__any_sync(kAllLanes, load_acquire(&a_.view.header->shared_done) < header.num_shared))
        __nanosleep(100);
      result.absorb(piece.prefix_partial, header.prefix_stride, piece.prefix_count);
    }
    if (result.store()) NarrowResult::merge_if_last(a_, piece, 0, warp_ * kOwnTiles, warp_);
  }

  // The warps that divided the keys add up their sums, and divide the columns instead. They pass
  // the parts that they give up through the stage that they have just used.
  __device__ Softmax exchange(const Narrow& narrow, char* stage,
                              float (&values)[kOwnTiles][4]) const {
    struct Mail {
      Softmax softmax[kKeyWarps][32];
      float4 values[kKeyWarps][kKeyWarps > 1 ? kKeyWarps - 1 : 1][kOwnTiles][32];  // [to][from]
    };
    static_assert(kKeyWarps == 1 || kColumnWarps * sizeof(Mail) <= Stage::kBytes);
    if constexpr (kKeyWarps == 1) {
      __syncthreads();  // no warp still reads the scratch of the piece before
      memcpy(values, narrow.values, sizeof values);
      return narrow.softmax;
    }
    Mail& mail = reinterpret_cast<Mail*>(stage)[warp_ / kKeyWarps];
    const int lane = lane_id(), self = warp_ % kKeyWarps;
    __syncthreads();
    mail.softmax[self][lane] = narrow.softmax;
    __syncthreads();

    Softmax total;
#pragma unroll
    for (int w = 0; w < kKeyWarps; ++w) {
      total.top[0] = fmaxf(total.top[0], mail.softmax[w][lane].top[0]);
      total.top[1] = fmaxf(total.top[1], mail.softmax[w][lane].top[1]);
    }
#pragma unroll
    for (int w = 0; w < kKeyWarps; ++w) {
      const Softmax part = mail.softmax[w][lane];
      total.sum[0] = fmaf(fast_exp2(part.top[0] - total.top[0]), part.sum[0], total.sum[0]);
      total.sum[1] = fmaf(fast_exp2(part.top[1] - total.top[1]), part.sum[1], total.sum[1]);
    }
    const float upper = fast_exp2(narrow.softmax.top[0] - total.top[0]);
    const float lower = fast_exp2(narrow.softmax.top[1] - total.top[1]);
#pragma unroll
    for (int j = 0; j < kWarpTiles; ++j) {
      const float (&v)[4] = narrow.values[j];
      const float4 part{v[0] * upper, v[1] * upper, v[2] * lower, v[3] * lower};
      const int to = j / kOwnTiles;
      if (to == self) {
        memcpy(values[j % kOwnTiles], &part, sizeof part);
      } else {
        mail.values[to][self - (self > to)][j % kOwnTiles][lane] = part;
      }
    }
    __syncthreads();
#pragma unroll
    for (int from = 0; from < kKeyWarps - 1; ++from) {
#pragma unroll
      for (int j = 0; j < kOwnTiles; ++j) {
        add_to(values[j], mail.values[self][from][j][lane]);
      }
    }
    __syncthreads();
    return total;
  }

  const AttentionArgs& a_;
  char* ring_;
  int warp_;
};

template <typename T, int kHeadDim, bool kFp8>
__global__ void __launch_bounds__(kMmaThreads, 2)
    mma_kernel(const __grid_constant__ AttentionArgs a) {
  extern __shared__ __align__(1024) char shared[];
  MmaBlock<T, kHeadDim, kFp8> block(a, shared);
#if __CUDA_ARCH__ >= 900
  block.prefetch();
#endif
  wait_for_predecessor();
  let_successor_start();  // only now: the Hopper kernel counts on the wait above

  const Coming first(a.view.narrow, blockIdx.x);
  const PlanHeader header = Coming(a.view.header, 0).get();
  if (!accept_plan(a, header)) return;
  if constexpr (kHeadDim != kMlaHeadDim) {
    const int queued = header.num_shared + (a.schedule.hopper ? 0 : header.num_wide);
    if (__builtin_expect(queued > 0, false)) block.run_queue(queued);
    __syncthreads();
  }
  block.run_share(first.get(), header);
  if (header.num_shared == 0) return;
  __syncthreads();
  if (threadIdx.x == 0 && arrive(&a.view.header->blocks_done, gridDim.x) == gridDim.x - 1) {
    a.view.header->shared_done = 0;
  }
}

template <typename T, int kHeadDim, bool kFp8>
void launch_mma(const AttentionArgs& a) {
  launch<mma_kernel<T, kHeadDim, kFp8>, MmaBlock<T, kHeadDim, kFp8>::kSharedBytes>(
      a.queue, a.schedule.mma_blocks, kMmaThreads, a);
}

}  // namespace fd::cuda
