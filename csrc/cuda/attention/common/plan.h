// The plan: a schedule that the planner writes on the device and every layer's kernels follow.
//
// The queries of one sequence and KV head form a matrix whose row `token * group + i` is the i-th
// query head of that KV head. A tile is a few of its rows, and a piece is a tile's attention over a
// range of keys. Narrow tiles are bound by memory, so they are laid on one line that is cut into
// equal shares, one per block. Wide tiles are bound by arithmetic, and blocks take them from a
// queue. docs/kernels.md gives the reasons.
#pragma once

#include "cuda/divisor.h"
#include "cuda/fault.cuh"
#include "fd_ops/attention.h"

namespace fd::cuda {

constexpr int kRunTokens = 16;       // so many keys, from a multiple of it on, lie in one block
constexpr int kNarrowRows = 16;      // in the mma kernel
constexpr int kUnbounded = 1 << 30;  // no sequence is longer
constexpr int kWarpgroupRows = 64;
constexpr int kMmaWideRows = 64;
constexpr int kSegmentTokens = 1024;  // deterministic attention cuts at multiples of this
constexpr int kMaxMmaPieces = 32;     // of one wide tile, whose parts the mma kernel merges
// The mma kernel has one for each warp, and the Hopper kernel three.
constexpr int kCountersPerTile = 8;

struct alignas(16) Piece {
  int seq;  // the row of block_table
  int kv_head;
  // The sequence's tokens in q. A piece of a shared prefix has q_len 0, and its tokens are listed
  // in PlanView::shared_tokens from q_begin on.
  int q_begin, q_len;
  int seq_len;
  int row_begin, num_rows;  // no rows: nothing to do
  int kv_begin, kv_end;
  int next;  // the narrow piece that the same block runs next, or -1
  // This is piece `index` of its tile's `count`. Piece i leaves its result in the scratch rows from
  // partial + i * partial_stride on, where they are merged (result.cuh, sm90/merge.cuh).
  int index, count;
  int partial, partial_stride;
  union {
    // A narrow piece merges in `prefix_count` results over a shared prefix, from this row of
    // scratch on. They lie PlanHeader::prefix_stride rows apart.
    int prefix_partial;
    int run_of_key_zero;  // in PlanView::widened_scratch, for a piece that reads widened keys
  };
  int prefix_count;

  __device__ bool is_shared_prefix() const { return q_len == 0; }
};

struct alignas(16) PlanHeader {
  uint64_t signature;
  // The queue has pieces of shared prefixes, then of wide tiles, then of those with widened keys.
  int num_shared, num_wide, num_widened;
  int mma_shares, hopper_shares;  // of the line, which at most one of the kernels runs
  int prefix_stride;
  int widened_runs;  // in use
};

// Counters that every launch leaves at 0.
struct alignas(16) Progress {
  uint32_t mma_cursor, shared_done, blocks_done;  // the mma kernel's queue
  uint32_t hopper_cursor;                         // the Hopper kernel's (sm90/tickets.cuh)
  uint32_t widening_cursor, widening_done;        // its shares of the keys to widen beforehand
};

struct HeadRange {
  int first, count;
};

// A tile of several KV heads, before it is cut into pieces.
struct alignas(16) Tile {
  int seq, q_begin, q_len, seq_len;
  int row_begin, num_rows;
  int kv_begin, kv_end;
  HeadRange heads;                 // a narrow tile has all
  int prefix_token, prefix_count;  // its place in shared_tokens, and the pieces of its prefix
  int64_t start;                   // where it starts on the line, or in the queue
};

// How the narrow tiles lie on their line, in steps.
struct LineShape {
  bool on_hopper;
  int num_tiles;
  int prefix_rows;  // of one KV head, that have a shared prefix
  int lead;         // what a tile's set-up takes
  bool padded;      // every tile of every KV head starts a share
  int64_t length, share;
};

// The keys of a sequence that are widened beforehand: those from `begin` to `end` of its first
// `num_heads` KV heads. They lie in PlanView::widened_scratch from `first_run` on, head after head.
struct alignas(16) WidenedKeys {
  int begin, end, num_heads, first_run;

  __device__ int runs_per_head() const { return (end - 1) / kRunTokens + 1 - begin / kRunTokens; }
  __device__ int run_of_key_zero(int head) const {
    return first_run + head * runs_per_head() - begin / kRunTokens;
  }
};

// The arrays inside the caller's plan tensor.
struct PlanView {
  PlanHeader* header;
  Progress* progress;
  Piece* narrow;  // each block's first piece, then the first piece of each tile and KV head
  Piece* queue;
  int* shared_tokens;
  int* seq_lens;  // as planned, to notice a stale plan
  int* q_offsets;
  int* first_blocks;      // checked only if the plan has shared prefixes, which depend on the table
  uint32_t* counters;     // [scratch row][kCountersPerTile], used at the first row of a part
  float* partial_lse;     // [scratch row], base 2
  float* partial_out;     // [scratch row][the kernel's value_dim]
  WidenedKeys* widened;   // of each sequence
  char* widened_scratch;  // of WidenedRun (sm90/grid_widener.cuh)
  // The planner's own.
  LineShape* line;
  int64_t* first_tile;
  Tile* narrow_tiles;
  Tile* queue_tiles;
};

struct WideTiles {
  Divisor rows;
  int partial;  // their first row of scratch
};

// How a kernel runs narrow tiles.
struct LineSchedule {
  int limit;         // a sequence with more rows than this is wide
  Divisor rows;      // of a tile
  int blocks, step;  // the grid, and the keys of a step
  Divisor abreast;   // KV heads that take the same share of the line, a block each
  Divisor heads;     // num_kv_heads over that
  int shares;        // `blocks` over that
  int piece_cost;    // in steps
  float merge_cost;  // of one part
  // Scratch rows: a run for each block's cut tile. The mma kernel's deterministic segments need one
  // more for its whole tiles.
  int run_rows;
  int head_rows;      // the runs of one of the heads that go abreast
  bool run_per_unit;  // instead, a run for each tile and KV head, where these are fewer
};

// What the host decides from shapes and options alone.
struct Schedule {
  LineSchedule lines[2];  // of the mma kernel and of the Hopper kernel
  int wide_blocks, wide_step;
  WideTiles wide[2];  // those that read the cache, and those that read widened keys
  bool sm90;          // the kernel set of that name is in use
  bool hopper;        // wide tiles go to the Hopper kernel
  bool only_hopper;   // and so do the narrow ones
  bool either;        // or the planner chooses which kernel runs those
  bool paired;        // two mma blocks that go abreast make each step's copies together
  bool plain_copies;  // not paired or padded, and any scales are packed
  bool any_wide;      // false if the shapes rule them out
  bool find_shared;   // look for shared prefixes
  bool many_pieces;   // a second kernel writes the narrow ones
  int key_bytes;      // of K and V, for one token and every KV head
  // Scratch rows: those of the line, then those of shared prefixes, then those of wide tiles.
  int shared_partial, shared_rows;
  int max_cut_pieces;   // of each kind of wide tile
  int fold_rows;        // deterministic: instead, each Hopper block has these for its `Fold`
  int max_tile_pieces;  // of one wide tile
  int widened_room;     // the runs that PlanView::widened_scratch holds
  uint64_t signature;

  __host__ __device__ const LineSchedule& mma_line() const { return lines[0]; }
  __host__ __device__ const LineSchedule& hopper_line() const { return lines[1]; }
};

struct AttentionArgs : FdAttentionParams {
  Schedule schedule;
  PlanView view;
  Fault* fault;
  int group;    // query heads per KV head
  bool biased;  // softcap or ALiBi changes the logits
  Divisor by_group;
  Divisor by_block;
  // The masks, with kUnbounded in the place of one that is off (reach.cuh).
  int reach_left, reach_right;
  Divisor by_chunk;
  int kernel_dim;  // one of kHeadDims
  bool padded;     // the rows of K or V are shorter than that kernel's
  bool quantized;
  bool packed_scales;  // those of successive tokens lie side by side, in aligned runs
  int scale_bytes;
  const char* last_scales[2];  // of K and V, if the next two bytes of their word may not exist
  int scale_pitch;             // from one key's to the next in a stage of the mma kernel
};

__device__ inline const int* table_row(const AttentionArgs& a, int seq) {
  return a.sequences.block_table + seq * a.sequences.table_stride;
}

}  // namespace fd::cuda
