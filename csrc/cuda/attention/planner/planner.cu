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

// Lists the narrow or the wide sequences' tiles and returns their number. A sequence's last rows
// come first, since they see the most keys.
__device__ int list_tiles(const AttentionArgs& a, const Batch& batch, bool narrow,
                          const SharedPrefixes& prefixes) {
  const Divisor by_rows = narrow ? a.schedule.by_narrow_rows : a.schedule.by_wide_rows;
  const int tile_rows = by_rows.value;
  int64_t* first_tile = a.view.first_tile;
  const auto tiles_in = [&](int seq) {
    const int rows = batch[seq].q_len * a.group;
    return (rows <= a.schedule.narrow_limit) == narrow ? (rows + tile_rows - 1) / by_rows : 0;
  };
  const int count =
      scan(batch.size(), tiles_in, [&](int seq, int64_t before) { first_tile[seq] = before; });
  for (int i = threadIdx.x; i < count; i += kPlannerThreads) {
    const int seq = last_starting_by(i, batch.size(), [&](int seq) { return first_tile[seq]; });
    const Batch::Sequence s = batch[seq];
    const int row = (tiles_in(seq) - 1 - (i - first_tile[seq])) * tile_rows;
    Tile tile = tile_of(a, seq, s, row, min(tile_rows, s.q_len * a.group - row));
    prefixes.shorten(tile);
    (narrow ? a.view.narrow_tiles : a.view.queue_tiles)[i] = tile;
  }
  __syncthreads();
  return count;
}

__device__ int queue_wide_tiles(const AttentionArgs& a, int num_tiles, int first) {
  if (num_tiles == 0) return 0;
  const Schedule& s = a.schedule;
  const Queue queue(a, num_tiles, s.wide_blocks, s.wide_step, s.max_tile_pieces, s.max_cut_pieces,
                    s.hopper);
  return queue.write_pieces(first, [&](Piece& piece, int earlier) {
    piece.partial = s.wide_partial + earlier * s.wide_rows;
    piece.partial_stride = s.wide_rows;
  });
}

// Deals out the scratch to the sequences whose keys many rows read, and returns the blocks taken.
__device__ int choose_widened(const AttentionArgs& a, const Batch& batch) {
  const int room = a.schedule.widened_blocks;
  const auto wanted = [&](int seq) -> WidenedKeys {
    const Batch::Sequence s = batch[seq];
    const int rows = s.q_len * a.group;
    const Tile all = tile_of(a, seq, s, 0, max(rows, 1)), middle = tile_of(a, seq, s, rows / 2, 1);
    const int64_t reads = int64_t{rows} * (middle.kv_end - middle.kv_begin);
    const bool pays = reads > int64_t{kMinWidenedReaders} * (all.kv_end - all.kv_begin);
    return {all.kv_begin, pays ? all.kv_end : -1};
  };
  const auto blocks_of = [&](int seq) {
    const WidenedKeys keys = wanted(seq);
    return int64_t{keys.end < 0 ? 0 : keys.block_of(keys.end - 1) + 1};
  };
  const int64_t total = scan(batch.size(), blocks_of, [&](int seq, int64_t before) {
    WidenedKeys keys = wanted(seq);
    keys.first_block = min(before, int64_t{room});
    const int left = room - keys.first_block;
    keys.end = left > 0 ? min(keys.end, (keys.begin / kRunTokens + left) * kRunTokens) : -1;
    a.view.widened[seq] = keys;
  });
  return min(total, int64_t{room});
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
  const Line line(a, list_tiles(a, batch, true, prefixes), shared.rows);
  if (!a.schedule.many_pieces) line.write_pieces();
  if (threadIdx.x == 0) *a.view.line = line.shape();
  const int wide_tiles = a.schedule.any_wide ? list_tiles(a, batch, false, prefixes) : 0;
  const int num_wide = queue_wide_tiles(a, wide_tiles, shared.num_pieces);
  const int widened_blocks = a.schedule.widened_blocks > 0 ? choose_widened(a, batch) : 0;
  if (threadIdx.x != 0) return;
  *a.view.header = {a.schedule.signature, shared.num_pieces, num_wide,
                    shared.rows * a.cache.num_kv_heads, widened_blocks};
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
