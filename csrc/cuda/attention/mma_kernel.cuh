// The attention kernel for sm_80 and later: four warps around a ring of cp.async stages. A block
// first takes pieces from the queue, then runs its share of the narrow ones.
#pragma once

#include "cuda/attention/kernels.h"
#include "cuda/attention/result.cuh"
#include "cuda/attention/warp_attention.cuh"

namespace fd::cuda {

constexpr int kMmaThreads = 32 * kLoadingWarps;

template <typename T, int kHeadDim, bool kFp8>
class MmaBlock {
 public:
  static constexpr bool kMla = kHeadDim == kMlaHeadDim;
  static constexpr int kValueDim = kMla ? kMlaValueDim : kHeadDim;
  static constexpr int kStep = mma_step_keys(kHeadDim, kFp8);
  using Stage = cuda::Stage<T, kHeadDim, kFp8, kStep>;
  static constexpr int kStages = kMmaSharedBytes / Stage::kBytes;
  static constexpr int kSharedBytes = kStages * Stage::kBytes;
  static_assert(kStages >= 3 && kSegmentTokens % kStep == 0);

  __device__ MmaBlock(const AttentionArgs& a, char* ring) : a_(a), ring_(ring), warp_(warp_id()) {}

  // Asks L2 for the start of the block's share while the previous kernel still runs. That kernel
  // may be writing the plan or the table, so nothing read here is trusted.
  __device__ void prefetch() const {
    const Piece piece = load_fresh(a_.view.narrow + blockIdx.x);
    const FdSequences& seqs = a_.sequences;
    const uint32_t key = piece.kv_begin / 16 * 16u + threadIdx.x * 16;
    if (threadIdx.x * 16 >= kStages * kStep || piece.num_rows <= 0 || key >= piece.kv_end ||
        uint32_t(piece.seq) >= seqs.num_seqs || uint32_t(piece.kv_head) >= a_.cache.num_kv_heads ||
        key >> a_.block_shift >= seqs.table_width) {
      return;
    }
    const int block =
        __ldcg(seqs.block_table + piece.seq * seqs.table_stride + (key >> a_.block_shift));
    if (uint32_t(block) >= a_.cache.num_blocks) return;
    const int64_t byte = Stage::Walk::cache_row(a_, block, piece.kv_head, key) * Stage::kRowBytes;
    prefetch_to_l2(static_cast<const char*>(a_.cache.k) + byte, 16 * Stage::kRowBytes);
    if (!kMla) prefetch_to_l2(static_cast<const char*>(a_.cache.v) + byte, 16 * Stage::kRowBytes);
  }

  // A block leaves the queue only when it is empty. So every piece of a shared prefix is with a
  // running block by then, and waiting for it cannot deadlock.
  __device__ void run_queue(int num_pieces) {
    PlanHeader* header = a_.view.header;
    while (true) {
      int* taken = reinterpret_cast<int*>(ring_);
      if (threadIdx.x == 0) *taken = atomicInc(&header->mma_cursor, num_pieces + gridDim.x - 1);
      __syncthreads();
      const int index = *taken;
      __syncthreads();
      if (index >= num_pieces) return;
      const Piece piece = load_fresh(a_.view.queue + index);
      run_wide(piece);
      __syncthreads();
      if (piece.is_shared_prefix() && threadIdx.x == 0) arrive(&header->shared_done, UINT32_MAX);
    }
  }

  __device__ void run_share(Piece piece, const PlanHeader& header) {
    while (piece.num_rows > 0) {
      // Deterministic attention takes the piece apart into segments.
      const int kv_end = piece.kv_end;
      if (a_.deterministic) {
        piece.kv_end = min(kv_end, (piece.kv_begin / kSegmentTokens + 1) * kSegmentTokens);
      }
      run_narrow(piece, header);
      if (piece.kv_end < kv_end) {
        piece.kv_begin = piece.kv_end;
        piece.kv_end = kv_end;
        ++piece.index;
      } else if (piece.next >= 0) {
        piece = load_fresh(a_.view.narrow + piece.next);
      } else {
        return;
      }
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
  using Narrow = WarpAttention<T, kHeadDim, kFp8, Stage, kWarpTiles>;
  using Wide = WarpAttention<T, kHeadDim, kFp8, Stage, kValueTiles>;

  // Calls start() once the first copies are under way, then visit(stage, key) on each step.
  // kPrivate: a warp reads only the slab that it copied.
  template <bool kPrivate, typename Start, typename Visit>
  __device__ void stream(typename Stage::Walk& walk, const Piece& piece, uint64_t policy,
                         Start start, Visit visit) {
    const Steps<kStep> steps(piece);
    int filled = 0, used = 0;
    for (int step = 1 - kStages; step < steps.count; ++step) {
      if (step == 0) start();
      if (step >= 0) {
        wait_for_copies<kStages - 2>();
        kPrivate ? __syncwarp() : __syncthreads();
      }
      if (step + kStages - 1 < steps.count) {
        Stage::load(a_.cache, shared_address(ring_ + filled * Stage::kBytes), walk, warp_, policy);
        filled = filled + 1 == kStages ? 0 : filled + 1;
      }
      commit_copies();
      if (step < 0) continue;
      visit(ring_ + used * Stage::kBytes, steps.key(step));
      used = used + 1 == kStages ? 0 : used + 1;
    }
  }

  // Each warp takes 16 rows and every key.
  __device__ void run_wide(const Piece& piece) {
    constexpr int kKeys = kHeadDim == 256 ? 16 : kFp8 ? 32 : 64;
    const int first_row = 16 * warp_;
    const bool has_rows = first_row < piece.num_rows;
    typename Stage::Walk walk(a_, piece, warp_);
    Wide wide(a_, piece, first_row, 0);
    stream<false>(
        walk, piece, evict_normal(), [&] { wide.prepare(); },
        [&](const char* stage, int key) {
#pragma unroll 1
          for (int first = 0; has_rows && first < kStep; first += kKeys) {
            wide.template attend<kKeys>(stage, first, key + first);
          }
        });
    if (!has_rows) return;
    wide.conclude();
    Result<T, kValueDim, kValueTiles, kFp8>(a_, piece, first_row, 0, wide.values, wide.softmax)
        .finish(warp_);
  }

  __device__ void run_narrow(const Piece& piece, const PlanHeader& header) {
    constexpr int kKeys = kStep / kKeyWarps;
    const int first = warp_ % kKeyWarps * kKeys;
    // Unless the sequence has other tiles, nobody reads these keys again.
    const bool read_once = piece.num_rows == piece.q_len * a_.group;
    typename Stage::Walk walk(a_, piece, warp_);
    Narrow narrow(a_, piece, 0, warp_ / kKeyWarps * kWarpTiles);
    stream<kColumnWarps == 1>(
        walk, piece, read_once ? evict_first() : evict_normal(), [&] { narrow.prepare(); },
        [&](const char* stage, int key) {
          narrow.template attend<kKeys>(stage, first, key + first);
        });
    narrow.conclude();

    float values[kOwnTiles][4] = {};
    const Softmax softmax = exchange(narrow, values);
    Result<T, kValueDim, kOwnTiles, kFp8> result(a_, piece, 0, warp_ * kOwnTiles, values, softmax);
    if (!kMla && piece.prefix_count > 0) {
      while (load_acquire(&a_.view.header->shared_done) < header.num_shared) __nanosleep(100);
      result.absorb(piece.prefix_partial, header.prefix_stride, piece.prefix_count);
    }
    result.finish(warp_);
  }

  // The warps that divided the keys add up their sums, and divide the columns instead.
  __device__ Softmax exchange(const Narrow& narrow, float (&values)[kOwnTiles][4]) const {
    struct Sums {
      Softmax softmax[32];
      float4 values[kWarpTiles][32];
    };
    static_assert(kLoadingWarps * sizeof(Sums) <= kSharedBytes);
    Sums* sums = reinterpret_cast<Sums*>(ring_);
    const int lane = lane_id();
    __syncthreads();
    sums[warp_].softmax[lane] = narrow.softmax;
#pragma unroll
    for (int j = 0; j < kWarpTiles; ++j)
      sums[warp_].values[j][lane] = bits_as<float4>(narrow.values[j]);
    __syncthreads();

    const Sums* team = sums + warp_ / kKeyWarps * kKeyWarps;
    Softmax total;
#pragma unroll
    for (int w = 0; w < kKeyWarps; ++w) {
      total.top[0] = fmaxf(total.top[0], team[w].softmax[lane].top[0]);
      total.top[1] = fmaxf(total.top[1], team[w].softmax[lane].top[1]);
    }
#pragma unroll
    for (int w = 0; w < kKeyWarps; ++w) {
      const Softmax part = team[w].softmax[lane];
      const float upper = fast_exp2(part.top[0] - total.top[0]);
      const float lower = fast_exp2(part.top[1] - total.top[1]);
      total.sum[0] = fmaf(upper, part.sum[0], total.sum[0]);
      total.sum[1] = fmaf(lower, part.sum[1], total.sum[1]);
#pragma unroll
      for (int j = 0; j < kOwnTiles; ++j) {
        const float4 v = team[w].values[warp_ % kKeyWarps * kOwnTiles + j][lane];
        values[j][0] = fmaf(upper, v.x, values[j][0]);
        values[j][1] = fmaf(upper, v.y, values[j][1]);
        values[j][2] = fmaf(lower, v.z, values[j][2]);
        values[j][3] = fmaf(lower, v.w, values[j][3]);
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

  const PlanHeader header = load_fresh(a.view.header);
  Piece first = load_fresh(a.view.narrow + blockIdx.x);
  if (!accept_plan(a, header)) return;
  if constexpr (kHeadDim != kMlaHeadDim) {
    const int queued = header.num_shared + (a.schedule.hopper ? 0 : header.num_wide);
    if (queued > 0) {
      block.run_queue(queued);
      first = load_fresh(a.view.narrow + blockIdx.x);  // cheaper than its registers
    }
  }
  block.run_share(first, header);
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
