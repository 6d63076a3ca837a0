// From a block table to swizzled tiles of K and V in shared memory.
#pragma once

#include "cuda/attention/common/piece.cuh"
#include "cuda/attention/common/tuning.h"
#include "cuda/ptx/async_copy.cuh"

namespace fd::cuda {

constexpr int kLoadingWarps = 4;

// kRows rows of 16-byte chunks, placed so that one chunk of eight successive rows meets every bank.
// Rows that are a multiple of 128 bytes take the 128-byte swizzle of TMA and wgmma: panels of
// 128-byte rows.
template <int kRows, int kRowBytes>
struct Swizzled {
  static constexpr int kChunks = kRowBytes / 16;
  static constexpr int kPanelBytes = kRows * 128;
  static constexpr int kBytes = kRows * kRowBytes;
  static_assert(kChunks % 2 == 0 && kRows % 8 == 0);

  __device__ static uint32_t offset(uint32_t row, uint32_t chunk) {
    if constexpr (kChunks % 8 == 0)
      return chunk / 8 * kPanelBytes + row * 128 + (chunk ^ row) % 8 * 16;
    return row * kRowBytes + (chunk ^ (kChunks % 4 == 0 ? row / 2 % 4 : row / 4 % 2)) * 16;
  }
};

// Successive keys that lie in one block.
struct Run {
  int row;        // of the cache seen as [num_blocks * num_kv_heads * block_size, head_dim]
  uint32_t keys;  // a bit for each that belongs to the piece; the others may hold anything
};

__device__ inline int cache_row(const AttentionArgs& a, int block, int kv_head, int key) {
  return ((block * a.cache.num_kv_heads + kv_head) << a.block_shift) +
         (key & (a.cache.block_size - 1));
}

// Walks one loading warp's share of a piece's keys: a slab of each step. The lanes work out 32 runs
// at a time, and look up the block ids of the next 32.
template <int kStep>
class PageWalk {
 public:
  static constexpr int kSlabKeys = kStep / kLoadingWarps;
  static constexpr int kRunKeys = kSlabKeys < 16 ? kSlabKeys : 16;
  static constexpr int kRuns = kSlabKeys / kRunKeys;
  static constexpr uint32_t kWholeRun = (1u << kRunKeys) - 1;

  struct Slab {
    Run runs[kRuns];
  };

  __device__ PageWalk(const AttentionArgs& a, const Piece& piece, int warp)
      : seq_(piece.seq),
        kv_head_(piece.kv_head),
        begin_(piece.kv_begin),
        end_(piece.kv_end),
        key_(Steps<kStep>(piece).key(lane_id() / kRuns) + warp * kSlabKeys +
             lane_id() % kRuns * kRunKeys) {
    look_up(a);
  }

  __device__ Slab next(const AttentionArgs& a) {
    if (lane_ == 0) resolve(a);
    Slab slab;
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      slab.runs[i] = {__shfl_sync(kAllLanes, own_.row, lane_ + i),
                      __shfl_sync(kAllLanes, own_.keys, lane_ + i)};
    }
    lane_ = (lane_ + kRuns) % 32;
    return slab;
  }

 private:
  __device__ void look_up(const AttentionArgs& a) {
    block_ = key_ < end_ ? table_row(a, seq_)[key_ >> a.block_shift] : 0;
  }

  __device__ void resolve(const AttentionArgs& a) {
    const auto below = [&](int key) { return (1u << min(max(key - key_, 0), kRunKeys)) - 1; };
    own_.keys = below(end_) & ~below(begin_);
    if (__builtin_expect(own_.keys && uint32_t(block_) >= a.cache.num_blocks, false)) {
      a.fault->raise(FaultKind::kBlockId, seq_, block_, a.cache.num_blocks);
      own_.keys = 0;
    }
    own_.row = cache_row(a, own_.keys ? block_ : 0, kv_head_, key_);
    key_ += 32 / kRuns * kStep;
    look_up(a);
  }

  int seq_, kv_head_, begin_, end_;
  int key_, block_;  // of this lane's next run
  Run own_;
  uint32_t lane_ = 0;  // which holds the next slab's first run
};

// The warp copies a run of kKeys rows of `cache` to `tile`, from its row `first` on. Keys outside
// the piece arrive as zeros, as do the columns of a tile that is wider than the cache.
template <typename Layout, int kKeys, int kRowBytes, Reuse kReuse, int kUnroll = 32>
__device__ inline void copy_run(uint32_t tile, int first, const void* cache, const Run& run) {
  constexpr uint32_t kChunks = Layout::kChunks;
  constexpr bool kPadded = kChunks * 16 > kRowBytes, kWholeRows = 32 % kChunks == 0;
  static_assert(kKeys * kChunks % 32 == 0);
  // Everything but the lane's part is to be a constant.
  const uint32_t lane = lane_id();
  const char* source = static_cast<const char*>(cache) + int64_t{run.row} * kRowBytes;
  tile = per_lane(tile + (kKeys % 8 ? 0 : Layout::offset(first, 0)));
  const char* own = source + lane * 16;
  const uint32_t own_keys = kWholeRows ? run.keys >> lane / kChunks : run.keys;
#pragma unroll kUnroll
  for (uint32_t i = 0; i < kKeys * kChunks; i += 32) {
    const uint32_t key = kWholeRows ? i / kChunks + lane / kChunks : (i + lane) / kChunks;
    const uint32_t chunk = (kWholeRows ? lane : i + lane) % kChunks;
    const uint32_t target = kKeys % 8
                                ? Layout::offset(per_lane(first) + key, chunk)
                                : Layout::offset(key % 8, chunk) +
                                      Layout::offset((kWholeRows ? i / kChunks : key) / 8 * 8, 0);
    const bool present = own_keys & 1u << (kWholeRows ? i / kChunks : key);
    copy_async<kReuse>(tile + target,
                       kPadded ? source + key * kRowBytes + chunk * 16 : own + 16 * i,
                       present && (!kPadded || chunk * 16 < kRowBytes));
  }
}

// One step of the cache as it is stored: K, V unless the cache is MLA's, and FP8's scales.
template <int kHeadDim, bool kFp8, int kStep>
struct Stage {
  static constexpr bool kMla = kHeadDim == kMlaHeadDim, kHoldsFp8 = kFp8;
  static constexpr int kKeys = kStep, kRowBytes = kHeadDim * (kFp8 ? 1 : 2);
  using Layout = Swizzled<kStep, kRowBytes>;
  using Walk = PageWalk<kStep>;
  static constexpr int kV = kMla ? 0 : Layout::kBytes;  // offsets in bytes; K is first
  static constexpr int kKScales = kV + Layout::kBytes;
  static constexpr int kVScales = kKScales + (kMla ? 0 : 4 * kStep);
  static constexpr int kBytes = kFp8 ? kVScales + 4 * kStep : kKScales;

  // Starts the copy of one warp's slab.
  template <Reuse kReuse>
  __device__ static void load(const FdCache& cache, uint32_t stage, const typename Walk::Slab& slab,
                              int warp) {
    constexpr auto copy = copy_run<Layout, Walk::kRunKeys, kRowBytes, kReuse>;
#pragma unroll
    for (int i = 0; i < Walk::kRuns; ++i) {
      const int first = warp * Walk::kSlabKeys + i * Walk::kRunKeys;
      copy(stage, first, cache.k, slab.runs[i]);
      if (!kMla) copy(stage + kV, first, cache.v, slab.runs[i]);
    }
    if constexpr (kFp8) load_scales<kReuse>(cache, stage, slab, warp);
  }

 private:
  // A lane copies 16 bytes of one run's. Those of keys outside the piece may be anything.
  template <Reuse kReuse>
  __device__ static void load_scales(const FdCache& cache, uint32_t stage,
                                     const typename Walk::Slab& slab, int warp) {
    static_assert(Walk::kRunKeys % 8 == 0 && Walk::kRuns <= 2);
    const int size = cache.scale_dtype == FD_FLOAT32 ? 4 : 2;
    const int i = lane_id() / 16, byte = lane_id() % 8 * 16;
    const bool of_v = lane_id() & 8;
    const Run run = i ? slab.runs[Walk::kRuns - 1] : slab.runs[0];
    const int first = warp * Walk::kSlabKeys + i * Walk::kRunKeys;
    const char* scales = static_cast<const char*>(of_v ? cache.v_scale : cache.k_scale);
    if (i >= Walk::kRuns || byte >= Walk::kRunKeys * size || (kMla && of_v)) return;
    copy_async<kReuse>(per_lane(stage + (of_v ? kVScales : kKScales) + first * size + byte),
                       scales + byte + int64_t{run.row} * size, run.keys);
  }
};

}  // namespace fd::cuda
