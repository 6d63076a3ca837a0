// From a block table to swizzled tiles of K and V in shared memory.
#pragma once

#include "cuda/attention/piece.cuh"
#include "cuda/attention/tuning.h"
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
  int64_t row;  // of the cache seen as [num_blocks * num_kv_heads * block_size, head_dim]
  int begin;    // keys [begin, begin + count) belong to the piece; the rest may hold anything
  int count;

  __device__ bool has(int key) const { return static_cast<uint32_t>(key - begin) < count; }
};

// Walks one loading warp's share of a piece's keys: a slab of each step, as runs in order.
// The lanes look up 32 runs at a time, one batch ahead.
template <int kStep>
class PageWalk {
 public:
  static constexpr int kSlabKeys = kStep / kLoadingWarps;
  static constexpr int kRunKeys = kSlabKeys < 16 ? kSlabKeys : 16;
  static constexpr int kRuns = kSlabKeys / kRunKeys;

  __device__ PageWalk(const AttentionArgs& a, const Piece& piece, int warp)
      : a_(a),
        seq_(piece.seq),
        kv_head_(piece.kv_head),
        begin_(piece.kv_begin),
        end_(piece.kv_end),
        first_key_(Steps<kStep>(piece).first_key + warp * kSlabKeys),
        ahead_(look_up(lane_id())) {}

  __device__ Run next() {
    if (run_ % 32 == 0) {
      blocks_ = ahead_;
      ahead_ = look_up(run_ + 32 + lane_id());
    }
    const int block = __shfl_sync(kAllLanes, blocks_, run_ % 32);
    const int key = key_of(run_++);
    const int begin = max(begin_ - key, 0), count = min(end_ - key, kRunKeys) - begin;
    if (count <= 0) return {};
    if (static_cast<uint32_t>(block) >= a_.cache.num_blocks) {
      a_.fault->raise(FaultKind::kBlockId, seq_, block, a_.cache.num_blocks);
      return {};
    }
    return {cache_row(a_, block, kv_head_, key), begin, count};
  }

  __device__ static int64_t cache_row(const AttentionArgs& a, int block, int kv_head, int key) {
    return ((int64_t{block} * a.cache.num_kv_heads + kv_head) << a.block_shift) +
           (key & (a.cache.block_size - 1));
  }

 private:
  __device__ int key_of(uint32_t run) const {
    return first_key_ + run / kRuns * kStep + run % kRuns * kRunKeys;
  }

  __device__ int look_up(int run) const {
    const int key = key_of(run);
    if (key >= end_) return 0;
    return __ldcg(a_.sequences.block_table + seq_ * a_.sequences.table_stride +
                  (key >> a_.block_shift));
  }

  const AttentionArgs& a_;
  int seq_, kv_head_, begin_, end_, first_key_;
  int ahead_, blocks_ = 0;
  uint32_t run_ = 0;
};

// The warp copies a run of kKeys rows of `cache` to `tile`, from its row `first` on. Keys outside
// the piece arrive as zeros, as do the columns of a tile that is wider than the cache.
template <typename Layout, int kKeys, int kRowBytes, int kUnroll = 32>
__device__ inline void copy_run(uint32_t tile, int first, const void* cache, const Run& run,
                                uint64_t policy) {
  constexpr uint32_t kChunks = Layout::kChunks;
  static_assert(kKeys * kChunks % 32 == 0);
  const char* source = static_cast<const char*>(cache) + run.row * kRowBytes;
#pragma unroll kUnroll
  for (uint32_t i = lane_id(), n = 0; n < kKeys * kChunks / 32; i += 32, ++n) {
    const uint32_t key = i / kChunks, chunk = i % kChunks;
    const bool padded = kChunks * 16 > kRowBytes;
    copy_async(tile + Layout::offset(first + key, chunk),
               source + (padded ? key * kRowBytes + chunk * 16 : i * 16),
               run.has(key) && (!padded || chunk * 16 < kRowBytes), policy);
  }
}

// One step of the cache as it is stored: K, V unless the cache is MLA's, and FP8's scales.
template <typename T, int kHeadDim, bool kFp8, int kStep>
struct Stage {
  static constexpr bool kMla = kHeadDim == kMlaHeadDim;
  static constexpr int kRowBytes = kHeadDim * (kFp8 ? 1 : 2);
  using Layout = Swizzled<kStep, kRowBytes>;
  using Walk = PageWalk<kStep>;
  static constexpr int kV = kMla ? 0 : Layout::kBytes;  // offsets in bytes; K is first
  static constexpr int kKScales = kV + Layout::kBytes;
  static constexpr int kVScales = kKScales + (kMla ? 0 : 4 * kStep);
  static constexpr int kBytes = kFp8 ? kVScales + 4 * kStep : kKScales;

  // Starts the copy of this warp's slab of the walk's next step.
  __device__ static void load(const FdCache& cache, uint32_t stage, Walk& walk, int warp,
                              uint64_t policy) {
#pragma unroll
    for (int i = 0; i < Walk::kRuns; ++i) {
      const Run run = walk.next();
      const int first = warp * Walk::kSlabKeys + i * Walk::kRunKeys;
      copy_run<Layout, Walk::kRunKeys, kRowBytes>(stage, first, cache.k, run, policy);
      if (!kMla)
        copy_run<Layout, Walk::kRunKeys, kRowBytes>(stage + kV, first, cache.v, run, policy);
      if constexpr (kFp8) load_scales(cache, stage, first, run);
    }
  }

  // The scales of keys `key` and `key + 1`. Those of keys outside the piece may be anything.
  __device__ static float2 scale_pair(const FdCache& cache, const char* scales, int key) {
    if (cache.scale_dtype == FD_FLOAT32) return *reinterpret_cast<const float2*>(scales + 4 * key);
    return unpack<T>(*reinterpret_cast<const uint32_t*>(scales + 2 * key));
  }

 private:
  __device__ static void load_scales(const FdCache& cache, uint32_t stage, int first,
                                     const Run& run) {
    static_assert(Walk::kRunKeys % 8 == 0, "scales are copied 16 bytes at a time");
    const int size = cache.scale_dtype == FD_FLOAT32 ? 4 : 2;
    const bool of_v = lane_id() >= 16;
    const int byte = lane_id() % 16 * 16;
    if (byte >= Walk::kRunKeys * size || (kMla && of_v)) return;
    copy_async(
        stage + (of_v ? kVScales : kKScales) + first * size + byte,
        static_cast<const char*>(of_v ? cache.v_scale : cache.k_scale) + run.row * size + byte,
        run.count > 0, evict_normal());
  }
};

}  // namespace fd::cuda
