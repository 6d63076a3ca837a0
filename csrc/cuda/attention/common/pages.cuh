// From a block table to swizzled tiles of K and V in shared memory.
#pragma once

#include "cuda/attention/common/piece.cuh"
#include "cuda/attention/common/tuning.h"
#include "cuda/formats.cuh"
#include "cuda/paged.cuh"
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

// Where one key's row, or its scale, lies in any tensor of the cache.
struct Row {
  int block, head;
  uint32_t token;

  __device__ const char* in(const FdPaged& paged) const {
    return address_in(paged, block, head, token);
  }
};

// Up to 16 successive keys that lie in one block.
struct Run {
  int block, head;
  // Bit i is set if key i belongs to the piece; the others may hold anything. The upper half is the
  // first key's place in the block, so that both take one shuffle.
  uint32_t bits;

  __device__ uint32_t keys() const { return bits & 0xffff; }
  __device__ uint32_t token() const { return bits >> 16; }
  __device__ Row row(uint32_t key) const { return {block, head, token() + key}; }
  __device__ Row scale(uint32_t key) const { return row(key); }
  // Its first row, from an address in block 0 that has been worked out before.
  __device__ const char* after(const char* start, int64_t block_stride,
                               int64_t token_stride) const {
    return advance(advance(start, block, block_stride), token(), token_stride);
  }
};

// The run of kKeys keys from `key` on, which the table puts in `block`, within the keys from
// `begin` to `end`. If there is no such block, it is reported and the run has no keys.
template <int kKeys>
__device__ inline Run checked_run(const AttentionArgs& a, int seq, int head, int block, int key,
                                  int begin, int end) {
  const auto below = [&](int limit) { return (1u << min(max(limit - key, 0), kKeys)) - 1; };
  uint32_t keys = below(end) & ~below(begin);
  if (__builtin_expect(keys && uint32_t(block) >= a.cache.num_blocks, false)) {
    a.fault->raise(FaultKind::kBlockId, seq, block, a.cache.num_blocks);
    keys = 0;
  }
  return {keys ? block : 0, head, keys | key % a.by_block << 16};
}

// Walks one loading warp's share of a piece's keys: a slab of each step. The lanes work out 32 runs
// at a time, and look up the block ids of the next 32.
template <int kStep>
class PageWalk {
 public:
  static constexpr int kSlabKeys = kStep / kLoadingWarps;
  static constexpr int kRunKeys = kSlabKeys < kRunTokens ? kSlabKeys : kRunTokens;
  static constexpr int kRuns = kSlabKeys / kRunKeys;
  static constexpr uint32_t kWholeRun = (1u << kRunKeys) - 1;

  struct Slab {
    Run runs[kRuns];
  };

  __device__ PageWalk(const AttentionArgs& a, const Piece& piece, int first_key, int warp)
      : seq_(piece.seq),
        kv_head_(piece.kv_head),
        begin_(piece.kv_begin),
        end_(piece.kv_end),
        key_(first_key + lane_id() / kRuns * kStep + warp * kSlabKeys +
             lane_id() % kRuns * kRunKeys) {
    look_up(a);
  }

  __device__ int kv_head() const { return kv_head_; }

  __device__ Slab next(const AttentionArgs& a) {
    if (lane_ == 0) resolve(a);
    Slab slab;
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      slab.runs[i] = {__shfl_sync(kAllLanes, own_block_, lane_ + i), kv_head_,
                      __shfl_sync(kAllLanes, own_bits_, lane_ + i)};
    }
    lane_ = (lane_ + kRuns) % 32;
    return slab;
  }

 private:
  __device__ void look_up(const AttentionArgs& a) {
    block_ = key_ < end_ ? table_row(a, seq_)[key_ / a.by_block] : 0;
  }

  __device__ void resolve(const AttentionArgs& a) {
    const Run run = checked_run<kRunKeys>(a, seq_, kv_head_, block_, key_, begin_, end_);
    own_block_ = run.block, own_bits_ = run.bits;
    key_ += 32 / kRuns * kStep;
    look_up(a);
  }

  int seq_, kv_head_, begin_, end_;
  int key_, block_;  // of this lane's next run
  int own_block_;    // and of the one that it holds
  uint32_t own_bits_;
  uint32_t lane_ = 0;  // which holds the next slab's first run
};

// Where this lane's first chunk of a run would be, if the run began `head` of block 0.
template <typename Layout>
__device__ inline const char* lane_start(const FdPaged& cache, int head) {
  constexpr uint32_t kChunks = Layout::kChunks;
  const uint32_t lane = lane_id();
  if constexpr (32 % kChunks != 0)
    return address_in(cache, 0, head, 0) + lane * 16;
  else
    return address_in(cache, 0, head, lane / kChunks) + lane % kChunks * 16;
}

// The warp copies a run of kKeys rows of `cache` to the tile at `tile` + kOffset, from its row
// `first` on. Keys outside the piece arrive as zeros.
template <typename Layout, int kKeys, Reuse kReuse, int kOffset>
__device__ inline void copy_run(uint32_t tile, int first, const FdPaged& cache,
                                const char* lane_start, const Run& run) {
  constexpr uint32_t kChunks = Layout::kChunks;
  constexpr bool kWholeRows = 32 % kChunks == 0;
  static_assert(kKeys * kChunks % 32 == 0);
  // Everything but the lane's part is to be a constant.
  const uint32_t lane = lane_id();
  tile = per_lane(tile + (kKeys % 8 ? 0 : Layout::offset(first, 0))) + kOffset;
  const char* own = run.after(lane_start, cache.block_stride, cache.token_stride);
  const uint32_t own_keys = kWholeRows ? run.bits >> lane / kChunks : run.bits;
  const uint32_t gap = cache.token_stride - 16 * kChunks;  // from a row's end to the next row
#pragma unroll
  for (uint32_t i = 0; i < kKeys * kChunks; i += 32) {
    const uint32_t key = kWholeRows ? i / kChunks + lane / kChunks : (i + lane) / kChunks;
    const uint32_t chunk = (kWholeRows ? lane : i + lane) % kChunks;
    const uint32_t target =
        kKeys % 8 ? Layout::offset(per_lane(first) + key, chunk)
                  : Layout::offset(key % 8, chunk) +
                        Layout::offset((kWholeRows && kChunks >= 4 ? i / kChunks : key) / 8 * 8, 0);
    const uint32_t present = own_keys & 1u << (kWholeRows ? i / kChunks : key);
    const char* source = kWholeRows ? advance(own, i / kChunks, cache.token_stride)
                                    : advance(own, key, gap) + 16 * i;
    copy_async<kReuse>(tile + target, source, present);
  }
}

// The same for rows of only `columns` values, which are padded with zeros. A lane copies eight
// values at a time: codes need be aligned to no more than that.
template <typename Layout, int kKeys, int kBits, Reuse kReuse>
__device__ inline void copy_padded_run(uint32_t tile, int first, const FdPaged& cache, int columns,
                                       const Run& run) {
  constexpr int kColumns = Layout::kChunks * 128 / kBits;
  constexpr int kLanes = kColumns % 64 ? 4 : 8;  // of a row
  const uint32_t lane = fresh_lane_id(), own = lane % kLanes * 8, byte = own / 8 * kBits;
  // With small heads a warp has no time for a loop, unless it waits for memory anyway.
  constexpr int kUnroll = kColumns <= 128 && (kBits < 16 || kReuse == Reuse::kShared) ? 4 : 1;
  constexpr int kRowsAtOnce = 32 / kLanes;
  const char* source = run.row(lane / kLanes).in(cache) + byte;
  const uint32_t own_keys = run.bits >> lane / kLanes;
  if (kKeys % 8 == 0) tile = per_lane(tile + Layout::offset(first, 0)), first = 0;
#pragma unroll kUnroll
  for (uint32_t key = 0; key < kKeys; key += kRowsAtOnce) {
    const int present_columns = own_keys >> key & 1 ? columns - own : 0;
    const uint32_t row = first + key % 8 + lane / kLanes % kRowsAtOnce;
#pragma unroll
    for (int column = 0; column < kColumns; column += 8 * kLanes) {
      const uint32_t offset = column / 8 * kBits;
      const uint32_t target = tile + Layout::offset(key / 8 * 8, 0) +
                              Layout::offset(row, (offset + byte) / 16) + byte % 16;
      if constexpr (kBits == 16) {
        copy_async<kReuse>(target, source + offset, column < present_columns);
      } else {
        copy_few_async<kBits>(target, source + offset, column < present_columns);
      }
    }
    source = advance(source, kRowsAtOnce, cache.token_stride);
  }
}

}  // namespace fd::cuda
