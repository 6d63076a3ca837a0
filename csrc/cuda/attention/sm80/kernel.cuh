// The attention kernel for sm_80 and later: four warps around a ring of cp.async stages. A block
// first takes pieces from the queue, then runs its share of the narrow ones.
#pragma once

#include "cuda/attention/common/kernels.h"
#include "cuda/attention/common/prefetch.cuh"
#include "cuda/attention/common/result.cuh"
#include "cuda/attention/sm80/exchange.cuh"
#include "cuda/attention/sm80/ring.cuh"
#include "cuda/attention/sm80/warp_attention.cuh"

namespace fd::cuda {

constexpr int kMmaThreads = 32 * kLoadingWarps;

// kUsual leaves out the code for trees, biases and padded rows.
template <typename T, int kHeadDim, typename Format, bool kUsual>
class MmaBlock {
 public:
  static constexpr bool kQuantized = Format::kQuantized;
  static constexpr bool kHuge = is_huge(kHeadDim);
  static constexpr int kValueDim = value_dim(kHeadDim);
  static constexpr int kStep = mma_step_keys(kHeadDim, Format::Key::kBits);
  using Stage = cuda::Stage<kHeadDim, Format, kStep>;
  static constexpr int kScoreBytes = kHuge ? kMmaThreads * kStep * 2 : 0;
  static constexpr int kStages = (kMmaSharedBytes - kScoreBytes) / Stage::kBytes;
  static constexpr int kSharedBytes = kStages * Stage::kBytes + kScoreBytes;
  static_assert(kStages >= 2 && kSegmentTokens % kStep == 0);

  __device__ MmaBlock(const AttentionArgs& a, char* ring) : a_(a), ring_(ring), warp_(warp_id()) {}

  // A block leaves the queue only when it is empty. So every piece of a shared prefix is with a
  // running block by then, and waiting for it cannot deadlock.
  __device__ void run_queue(int num_pieces) {
    Progress& progress = *a_.view.progress;
    int claimed = 0;
    const auto claim = [&] {
      if (threadIdx.x == 0) claimed = atomicInc(&progress.mma_cursor, num_pieces + gridDim.x - 1);
    };
    for (claim();;) {
      int* taken = reinterpret_cast<int*>(ring_);
      if (threadIdx.x == 0) *taken = claimed;
      __syncthreads();
      const int index = uniform(*taken);
      __syncthreads();
      if (index >= num_pieces) return;
      const Piece piece = Coming(a_.view.queue, index).get();
      constexpr bool kWgmmaFits = kHasWgmma && !kQuantized && (kHeadDim == 64 || kHeadDim == 128);
      if (kWgmmaFits && a_.schedule.sm90) {
        run_wide<kWgmmaFits>(piece, claim);
      } else {
        run_wide<false>(piece, claim);
      }
      __syncthreads();
      if (piece.is_shared_prefix() && threadIdx.x == kMmaThreads - 1)
        arrive(&progress.shared_done, UINT32_MAX);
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
  // On a narrow tile the warps divide the keys, and the columns of V where a step has too few
  // keys for all four.
  static constexpr int kColumnWarps = kHuge ? 4 : kHeadDim > 128 ? 2 : 1;
  static constexpr int kKeyWarps = kLoadingWarps / kColumnWarps;
  static constexpr int kWarpTiles = kValueTiles / kColumnWarps;
  static constexpr int kOwnTiles = kWarpTiles / kKeyWarps;
  // Converting small heads of codes keeps a warp so busy that it pays to have a form for eight
  // rows.
  static constexpr bool kSmallCodes = kQuantized && kColumnWarps == 1;
  // Whether narrow pieces leave some stages unused.
  static constexpr bool kSpareStages = kSmallCodes || (Stage::kKeyBits == 4 && !kHuge);
  static constexpr int kNarrowStages =
      kSpareStages
          ? std::min(quantized_narrow_stages(Stage::kKeyBits, Stage::kValueBits), kStages - 2)
          : kStages;
  static constexpr int kAdjacentTiles = 16 / Stage::kValueBits;
  using NarrowRing = Ring<Stage, kNarrowStages, Reuse::kOnce,
                          kColumnWarps == 1 ? Readers::kOwnWarp : Readers::kAllWarps, !kUsual>;
  using NarrowResult = Result<T, kValueDim, kOwnTiles, kAdjacentTiles>;

  // Each warp takes 16 rows and every key. kTogether is for Hopper, where mostly shared prefixes
  // come here, and the few blocks that read one do so at the same time.
  // Calls claim() for the next piece while the result is stored.
  template <bool kTogether, typename Claim>
  __device__ void run_wide(const Piece& piece, Claim claim) {
    constexpr int kKeys = kHeadDim > 128 ? 16 : kQuantized ? 32 : 64;
    constexpr Readers kReaders = kTogether ? Readers::kWarpgroup : Readers::kAllWarps;
    const int first_row = 16 * warp_;
    const bool has_rows = first_row < piece.num_rows;
    const Steps<kStep> steps(piece);
    constexpr Reuse kReuse = kTogether ? Reuse::kOnce : Reuse::kShared;
    Ring<Stage, kStages, kReuse, kReaders, !kUsual> ring(a_, ring_, piece, warp_);
    WarpAttention<T, kHeadDim, Format, Stage, kKeys, kValueTiles> wide(a_, piece, first_row, 0,
                                                                       kUsual);
    for (int step = 0; step < steps.count; ++step) {
      const char* stage = ring.next();
      if constexpr (kTogether) {
        wide.attend_together(stage, steps.key(step));
      } else {
#pragma unroll 1
        for (int first = 0; has_rows && first < kStep; first += kKeys) {
          wide.attend(stage, first, steps.key(step) + first);
        }
      }
    }
    claim();
    if (!has_rows) return;
    wide.conclude();
    using WideResult = Result<T, kValueDim, kValueTiles, kAdjacentTiles>;
    const Sinks sinks(a_, piece, first_row);
    if (WideResult(a_, piece, first_row, 0, wide.values, wide.softmax).store(sinks)) {
      WideResult::merge_if_last(a_, piece, first_row, 0, warp_, sinks);
    }
  }

  __device__ void run_narrow(NarrowRing& ring, const Piece& piece, const PlanHeader& header) {
    const Sinks sinks(a_, piece, 0);
    float values[kOwnTiles][4] = {};
    const Softmax softmax = kSmallCodes && piece.num_rows <= 8
                                ? attend_narrow<kSmallCodes ? 1 : 2>(ring, piece, values)
                                : attend_narrow<2>(ring, piece, values);
    NarrowResult result(a_, piece, 0, warp_ * kOwnTiles, values, softmax);
    if (__builtin_expect(!kHuge && piece.prefix_count > 0, false)) {
      while (
          __any_sync(kAllLanes, load_acquire(&a_.view.progress->shared_done) < header.num_shared))
        __nanosleep(100);
      result.absorb(piece.prefix_partial, header.prefix_stride, piece.prefix_count);
    }
    if (result.store(sinks))
      NarrowResult::merge_if_last(a_, piece, 0, warp_ * kOwnTiles, warp_, sinks);
  }

  // Gives the warp's own columns of the piece's result. Both forms give a row the same bits.
  template <int kHalves>
  __device__ Softmax attend_narrow(NarrowRing& ring, const Piece& piece,
                                   float (&values)[kOwnTiles][4]) const {
    constexpr int kKeys = kStep / kKeyWarps;
    using Narrow = WarpAttention<T, kHeadDim, Format, Stage, kKeys, kWarpTiles, kHalves>;
    using SharedScores = typename Narrow::SharedScores;
    static_assert(!kHuge || sizeof(SharedScores) == kScoreBytes);
    const int key_warp = warp_ % kKeyWarps, column_warp = warp_ / kKeyWarps;
    char* const spare = ring_ + kNarrowStages * Stage::kBytes;
    const Steps<kStep> steps(piece);
    Narrow narrow(a_, piece, 0, column_warp * kWarpTiles, kUsual,
                  reinterpret_cast<SharedScores*>(spare));
    char* stage = nullptr;
    for (int step = 0; step < steps.count; ++step) {
      stage = ring.next();
      narrow.attend(stage, key_warp * kKeys, steps.key(step) + key_warp * kKeys);
    }
    narrow.conclude();

    if constexpr (kKeyWarps == 1) {
      __syncthreads();  // no warp still reads the scratch of the piece before
      memcpy(values, narrow.values, sizeof values);
      return narrow.softmax;
    } else {
      // It takes the stages that the ring does not use, or else the one that was just read.
      using Mail = Exchange<kKeyWarps, kOwnTiles, kHalves>;
      static_assert(kColumnWarps * sizeof(Mail) <=
                    (kSpareStages ? kStages - kNarrowStages : 1) * Stage::kBytes);
      Mail& mail = reinterpret_cast<Mail*>(kSpareStages ? spare : stage)[column_warp];
      const Softmax total = mail.run(key_warp, narrow.softmax, narrow.values, values);
      if (!kSpareStages) __syncthreads();
      return total;
    }
  }

  const AttentionArgs& a_;
  char* ring_;
  int warp_;
};

template <typename T, int kHeadDim, typename Format, bool kUsual>
__global__ void __launch_bounds__(kMmaThreads, 2)
    mma_kernel(const __grid_constant__ AttentionArgs a) {
  extern __shared__ __align__(1024) char shared[];
  using Block = MmaBlock<T, kHeadDim, Format, kUsual>;
  Block block(a, shared);
#if __CUDA_ARCH__ >= 900
  prefetch_arguments(a, reinterpret_cast<int*>(shared) + 1);
  prefetch_share<Format, prefetched_steps(Format::kQuantized) * Block::kStep, kMmaThreads>(a);
#endif
  wait_for_predecessor();
  let_successor_start();  // only now: the Hopper kernel counts on the wait above

  const Coming first(a.view.narrow, blockIdx.x);
  const PlanHeader header = Coming(a.view.header, 0).get();
  if (!accept_plan(a, header)) return;
  if constexpr (!Block::kHuge) {
    const int queued = header.num_shared + (a.schedule.hopper ? 0 : header.num_wide);
    if (__builtin_expect(queued > 0, false)) block.run_queue(queued);
  }
  __syncthreads();  // the ring takes over the shared memory
  if (header.mma_shares > 0) block.run_share(first.get(), header);
  if (header.num_shared == 0) return;
  __syncthreads();
  if (threadIdx.x == 0 && arrive(&a.view.progress->blocks_done, gridDim.x) == gridDim.x - 1) {
    a.view.progress->shared_done = 0;
  }
}

template <typename T, int kHeadDim, typename Format>
void launch_mma(const AttentionArgs& a) {
  constexpr int kBytes = MmaBlock<T, kHeadDim, Format, false>::kSharedBytes;
  const Grid grid(a.schedule.mma_line().blocks, a.schedule.paired ? 2 : 1);
  // Converting codes leaves a warp so little time that it feels even the code that it jumps over.
  if constexpr (Format::kQuantized) {
    if (!a.tree_mask && !a.biased && !a.padded)
      return launch<mma_kernel<T, kHeadDim, Format, true>, kBytes>(a.queue, grid, kMmaThreads, a);
  }
  constexpr bool kAlwaysUsual = Format::kGathered;
  launch<mma_kernel<T, kHeadDim, Format, kAlwaysUsual>, kBytes>(a.queue, grid, kMmaThreads, a);
}

}  // namespace fd::cuda
