// Builds the plan on the device, so that lengths never reach the host and a graph can replay it.
#include "cuda/attention/common/kernels.h"
#include "cuda/attention/common/prefetch.cuh"
#include "cuda/attention/common/reach.cuh"
#include "cuda/attention/planner/line.cuh"
#include "cuda/attention/planner/prefix.cuh"
#include "cuda/attention/planner/queue.cuh"
#include "cuda/ptx/grid.cuh"

namespace fd::cuda {
namespace {

// Rows [row_begin, row_begin + num_rows) of a sequence, and the keys that any of them sees.
__device__ Tile tile_of(const AttentionArgs& a, int seq, const Batch::Sequence& s, int row_begin,
                        int num_rows) {
  // A node of a tree may stand at any new position.
  const int older = s.seq_len - s.q_len, last = older + (row_begin + num_rows - 1) / a.by_group;
  const int begin = reach_begin(a, a.tree_mask ? older : older + row_begin / a.by_group);
  const int end = a.tree_mask ? s.seq_len : min(s.seq_len, reach_end(a, last));
  return {seq, s.q_begin, s.q_len, s.seq_len, row_begin, num_rows, begin, max(begin, end)};
}

// Lists tiles of `rows` rows and returns their number. heads_of(seq) gives those of a sequence's KV
// heads that belong in the list. Its last rows come first, since they see the most keys.
template <typename HeadsOf>
__device__ int list_tiles(const AttentionArgs& a, const Batch& batch, Divisor rows,
                          HeadsOf heads_of, const SharedPrefixes& prefixes, Tile* list) {
  const int tile_rows = rows.value;
  int64_t* first_tile = a.view.first_tile;
  const auto tiles_in = [&](int seq) {
    return heads_of(seq).count > 0 ? (batch[seq].q_len * a.group + tile_rows - 1) / rows : 0;
  };
  const int count =
      scan(batch.size(), tiles_in, [&](int seq, int64_t before) { first_tile[seq] = before; });
  for (int i = threadIdx.x; i < count; i += kPlannerThreads) {
    const int seq = last_starting_by(i, batch.size(), [&](int seq) { return first_tile[seq]; });
    const Batch::Sequence s = batch[seq];
    const int row = (tiles_in(seq) - 1 - (i - first_tile[seq])) * tile_rows;
    Tile tile = tile_of(a, seq, s, row, min(tile_rows, s.q_len * a.group - row));
    tile.heads = heads_of(seq);
    prefixes.shorten(tile);
    list[i] = tile;
  }
  __syncthreads();
  return count;
}

__device__ bool is_wide(const AttentionArgs& a, const Batch::Sequence& s) {
  return s.q_len * a.group > a.schedule.narrow_limit;
}

// What widening a sequence's keys beforehand saves for one KV head, in steps of a block.
__device__ float widening_gain(const AttentionArgs& a, int seq, const Batch::Sequence& s) {
  if (!is_wide(a, s) || s.seq_len == 0) return -INFINITY;
  const int rows = s.q_len * a.group;
  const auto steps = [&](const Tile& tile) {
    return float(tile.kv_end - tile.kv_begin) / a.schedule.wide_step;
  };
  const float tiles = float(rows) / a.schedule.wide[0].rows.value;
  const float tile_steps = steps(tile_of(a, seq, s, rows / 2, 1)) + kWideningPieceCost;
  return widening_tile_cost(a.kernel_dim) * tiles * tile_steps -
         kWideningCost * steps(tile_of(a, seq, s, 0, rows));
}

// Deals out the scratch to the sequences that gain by it, and returns the runs taken.
__device__ int choose_widened(const AttentionArgs& a, const Batch& batch, bool after_line) {
  const int heads = a.cache.num_kv_heads;
  const auto gain = [&](int seq) { return widening_gain(a, seq, batch[seq]); };
  const int64_t gains =
      sum_over(batch.size(), [&](int seq) { return int64_t(max(gain(seq), 0.f) * heads); });
  const bool pays = gains >= widening_phase_cost(after_line) * a.schedule.wide_blocks;
  const int room = pays ? a.schedule.widened_room : 0;
  // One that loses a little joins them, so that the phase before theirs may have nothing to do.
  const auto wanted = [&](int seq) -> WidenedKeys {
    const Batch::Sequence s = batch[seq];
    const Tile all = tile_of(a, seq, s, 0, max(s.q_len * a.group, 1));
    WidenedKeys keys{all.kv_begin, all.kv_end, 0, 0};
    if (gain(seq) > -kWideningPieceCost) keys.num_heads = min(heads, room / keys.runs_per_head());
    return keys;
  };
  const auto runs_of = [&](int seq) {
    const WidenedKeys keys = wanted(seq);
    return int64_t{keys.num_heads} * keys.runs_per_head();
  };
  const int64_t total = scan(batch.size(), runs_of, [&](int seq, int64_t before) {
    WidenedKeys keys = wanted(seq);
    keys.first_run = min(before, int64_t{room});
    if (keys.num_heads > 0)
      keys.num_heads = min(keys.num_heads, (room - keys.first_run) / keys.runs_per_head());
    a.view.widened[seq] = keys;
  });
  return min(total, int64_t{room});
}

// Queues the wide tiles that read widened keys, or the others, and returns their pieces' number.
__device__ int queue_wide_tiles(const AttentionArgs& a, const Batch& batch, bool widened,
                                const SharedPrefixes& prefixes, int first) {
  const Schedule& s = a.schedule;
  const WideTiles& kind = s.wide[widened];
  const auto heads_of = [&](int seq) -> HeadRange {
    const int ready = s.widened_room > 0 ? a.view.widened[seq].num_heads : 0;
    if (widened) return {0, ready};
    return {ready, is_wide(a, batch[seq]) ? a.cache.num_kv_heads - ready : 0};
  };
  const int num_tiles = list_tiles(a, batch, kind.rows, heads_of, prefixes, a.view.queue_tiles);
  if (num_tiles == 0) return 0;
  const Queue queue(a, num_tiles, s.wide_blocks, s.wide_step, s.max_tile_pieces, s.max_cut_pieces,
                    s.hopper);
  return queue.write_pieces(first, [&](Piece& piece, int earlier) {
    piece.partial = kind.partial + earlier * kind.rows.value;
    piece.partial_stride = kind.rows.value;
    if (widened) piece.run_of_key_zero = a.view.widened[piece.seq].run_of_key_zero(piece.kv_head);
  });
}

__global__ void __launch_bounds__(kPlannerThreads)
    plan_kernel(const __grid_constant__ AttentionArgs a) {
  __shared__ SharedPrefixes prefixes;
  __shared__ int spare;
  if (threadIdx.x < 32) prefetch_arguments(a, &spare);
  let_successor_start();
  wait_for_predecessor();
  const Batch batch(a);
  const SharedPrefixes::Summary shared = prefixes.plan(a, batch);
  __syncthreads();
  const auto narrow_heads = [&](int seq) -> HeadRange {
    return {0, is_wide(a, batch[seq]) ? 0 : a.cache.num_kv_heads};
  };
  const int narrow_tiles =
      list_tiles(a, batch, a.schedule.by_narrow_rows, narrow_heads, prefixes, a.view.narrow_tiles);
  const Line line(a, narrow_tiles, shared.rows);
  if (!a.schedule.many_pieces) line.write_pieces();
  if (threadIdx.x == 0) *a.view.line = line.shape();
  PlanHeader& header = *a.view.header;
  if (threadIdx.x == 0) {
    header = {a.schedule.signature, shared.num_pieces};
    header.num_shares = line.num_shares();
    header.prefix_stride = shared.rows * a.cache.num_kv_heads;
    *a.view.progress = {};
  }
  if (!a.schedule.any_wide) return;
  const bool after_line = a.schedule.only_hopper && narrow_tiles > 0;
  const int runs = a.schedule.widened_room > 0 ? choose_widened(a, batch, after_line) : 0;
  if (threadIdx.x == 0) header.widened_runs = runs;
#pragma unroll 1
  for (int widened = 0, first = shared.num_pieces; widened <= (runs > 0); ++widened) {
    const int count = queue_wide_tiles(a, batch, widened, prefixes, first);
    if (threadIdx.x == 0) (widened ? header.num_widened : header.num_wide) = count;
    first += count;
  }
}

constexpr int kWritingThreads = 64;

__global__ void __launch_bounds__(kWritingThreads)
    write_pieces_kernel(const __grid_constant__ AttentionArgs a) {
  let_successor_start();
  wait_for_predecessor();
  Line(a, *a.view.line).write_pieces();
}

}  // namespace

void launch_planner(const AttentionArgs& args) {
  launch<plan_kernel>(args.queue, 1, kPlannerThreads, args);
  if (args.schedule.many_pieces)
    launch<write_pieces_kernel>(args.queue, args.schedule.narrow_blocks, kWritingThreads, args);
}

}  // namespace fd::cuda
