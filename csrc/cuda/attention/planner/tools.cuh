// What the stages of the planner share. It runs as one block.
#pragma once

#include <climits>

#include "cuda/attention/common/plan.h"
#include "cuda/attention/common/reach.cuh"
#include "cuda/attention/common/tuning.h"
#include "cuda/numeric.cuh"

namespace fd::cuda {

constexpr int kPlannerThreads = 1024;

// Shared memory for pairs of numbers. The stages use it in turn, since a block has only 48 KiB.
struct PairTable {
  static constexpr int kSize = 2 * kPlannerThreads;

  int keys[kSize], values[kSize];

  __device__ static PairTable& of_block() {
    __shared__ PairTable table;
    return table;
  }
};

// Of values from 0 to 2^52.
__device__ inline int64_t warp_sum(int64_t value) {
  const uint32_t high = value >> 26, low = value & ((1 << 26) - 1);
  return (int64_t{__reduce_add_sync(kAllLanes, high)} << 26) + __reduce_add_sync(kAllLanes, low);
}

__device__ inline int warp_sum(int value) { return __reduce_add_sync(kAllLanes, value); }

// Calls store(i, sum of value(0) to value(i - 1)) for every i below `count`, and returns the total.
// Values are not negative, and the sums have their type. One thread calls value(i) and then
// store(i). Afterwards every thread sees what was stored.
template <int kThreads = kPlannerThreads, typename Value, typename Store>
__device__ auto scan(int count, Value value, Store store) {
  using Sum = decltype(+value(0));
  __shared__ Sum of_warp[kThreads / 32];
  const int warp = threadIdx.x / 32;
  Sum total = 0;
  for (int first = 0; first < count; first += kThreads) {
    // Most batches fill a few warps, and the others must not take their issue slots.
    const int i = first + threadIdx.x, warps = ceil_div(min(count - first, kThreads), 32);
    Sum own = 0, through = 0;
    if (warp < warps) {
      through = own = i < count ? value(i) : 0;
      for (int distance = 1; distance < 32; distance *= 2) {
        const Sum earlier = __shfl_up_sync(kAllLanes, through, distance);
        through += lane_id() >= distance ? earlier : 0;
      }
      if (lane_id() == 31) of_warp[warp] = through;
    }
    __syncthreads();
    const Sum part = lane_id() < warps ? of_warp[lane_id()] : 0;
    if (warp < warps) {
      const Sum before = total + warp_sum(lane_id() < warp ? part : 0);
      if (i < count) store(i, before + through - own);
    }
    total += warp_sum(part);
    __syncthreads();
  }
  return total;
}

template <int kThreads = kPlannerThreads, typename Value>
__device__ auto sum_over(int count, Value value) {
  return scan<kThreads>(count, value, [](int, auto) {});
}

__device__ inline uint32_t block_min(uint32_t value) {
  __shared__ uint32_t of_warp[32];
  __syncthreads();
  value = __reduce_min_sync(kAllLanes, value);
  if (lane_id() == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  return __reduce_min_sync(kAllLanes, of_warp[lane_id()]);
}

// The last i below `count` with start(i) <= position.
template <typename Start>
__device__ int last_starting_by(int64_t position, int count, Start start) {
  int low = 0;
  while (count - low > 1) {
    const int middle = (low + count) / 2;
    (start(middle) <= position ? low : count) = middle;
  }
  return low;
}

// The batch's sequences after validation. A bad one has no keys. The padding tokens form one more
// sequence without keys, and if the query offsets are bad, all tokens do.
class Batch {
 public:
  struct Sequence {
    int q_begin, q_len, seq_len;
    int rows;  // of one KV head

    // Whether it has more than `limit` rows, and keys for them.
    __device__ bool attends_wide(int limit) const { return rows > limit && seq_len > 0; }
  };

  __device__ explicit Batch(const AttentionArgs& a) : a_(a) {
    bool bad = false;
    for (int seq = threadIdx.x; seq < size(); seq += kPlannerThreads) {
      const int begin = offset(seq);
      if (begin > a.num_tokens || (seq == 0 ? begin != 0 : begin < offset(seq - 1))) {
        a.fault->raise(FaultKind::kQueryOffsets, seq, begin, a.num_tokens);
        bad = true;
      }
      if (seq == a.sequences.num_seqs) break;
      const int seq_len = a.sequences.seq_lens[seq], end = offset(seq + 1);
      a.view.seq_lens[seq] = seq_len;
      a.view.q_offsets[seq] = end;
      if (a.schedule.find_shared) a.view.first_blocks[seq] = *table_row(a, seq);
      if (!fits_table(seq_len)) a.fault->raise(FaultKind::kSeqLen, seq, seq_len, capacity());
      if (!fits_tree(end - begin))
        a.fault->raise(FaultKind::kTreeSize, seq, end - begin, kTreeBits);
    }
    offsets_valid_ = !__syncthreads_or(bad);
  }

  __device__ int size() const { return a_.sequences.num_seqs + 1; }

  __device__ Sequence operator[](int seq) const {
    const int begin = offsets_valid_ ? offset(seq) : 0;
    if (seq == a_.sequences.num_seqs) return sequence(begin, a_.num_tokens - begin, 0);
    const int q_len = offsets_valid_ ? offset(seq + 1) - begin : 0;
    const int seq_len = a_.sequences.seq_lens[seq];
    return sequence(begin, q_len, fits_table(seq_len) && fits_tree(q_len) ? seq_len : 0);
  }

 private:
  static constexpr int kTreeBits = 64;

  __device__ Sequence sequence(int q_begin, int q_len, int seq_len) const {
    return {q_begin, q_len, seq_len, q_len * a_.group};
  }

  __device__ int offset(int seq) const { return a_.cu_seqlens_q ? a_.cu_seqlens_q[seq] : seq; }
  __device__ int capacity() const { return a_.sequences.table_width * a_.cache.block_size; }
  __device__ bool fits_table(int seq_len) const { return seq_len >= 0 && seq_len <= capacity(); }
  __device__ bool fits_tree(int q_len) const { return !a_.tree_mask || q_len <= kTreeBits; }

  const AttentionArgs& a_;
  bool offsets_valid_;
};

// Rows [row_begin, row_begin + num_rows) of a sequence, and the keys that any of them sees.
__device__ inline Tile tile_of(const AttentionArgs& a, int seq, const Batch::Sequence& s,
                               int row_begin, int num_rows) {
  // A node of a tree may stand at any new position.
  const int older = s.seq_len - s.q_len, last = older + (row_begin + num_rows - 1) / a.by_group;
  const int begin = reach_begin(a, a.tree_mask ? older : older + row_begin / a.by_group);
  const int end = a.tree_mask ? s.seq_len : min(s.seq_len, reach_end(a, last));
  return {seq, s.q_begin, s.q_len, s.seq_len, row_begin, num_rows, begin, max(begin, end)};
}

__device__ inline int log2_of(int power_of_two) { return __ffs(power_of_two) - 1; }

// How many steps of 2^shift keys a tile takes. One without keys takes one, to store its zeros.
__device__ inline int steps_of(const Tile& tile, int shift) {
  return max(1, ((tile.kv_end - 1) >> shift) + 1 - (tile.kv_begin >> shift));
}

__device__ inline int longest(const Tile* tiles, int count, int shift) {
  uint32_t steps = 1;
  for (int i = threadIdx.x; i < count; i += kPlannerThreads) {
    steps = max(steps, steps_of(tiles[i], shift));
  }
  return ~block_min(~steps);
}

// Steps [from, to) of a tile for one KV head, as a piece that stands alone.
__device__ inline Piece piece_of(const Tile& t, int kv_head, int shift, int from, int to) {
  const int first = t.kv_begin >> shift;
  return {t.seq,
          kv_head,
          t.q_begin,
          t.q_len,
          t.seq_len,
          t.row_begin,
          t.num_rows,
          max(t.kv_begin, (first + from) << shift),
          min(t.kv_end, (first + to) << shift),
          /*next=*/-1,
          /*index=*/0,
          /*count=*/1};
}

__device__ inline void clear_counters(const AttentionArgs& a, const Piece& piece) {
  if (piece.count == 1 || piece.index != 0) return;
  uint4* counters = reinterpret_cast<uint4*>(a.view.counters + piece.partial * kCountersPerTile);
  static_assert(kCountersPerTile == 8);
  counters[0] = counters[1] = {};
}

}  // namespace fd::cuda
