// Builds the plan on the device, so that lengths never reach the host and a graph can replay it.
#include "cuda/attention/common/kernels.h"
#include "cuda/attention/common/prefetch.cuh"
#include "cuda/attention/planner/line.cuh"
#include "cuda/attention/planner/prefix.cuh"
#include "cuda/attention/planner/queue.cuh"
#include "cuda/attention/planner/widening.cuh"
#include "cuda/ptx/grid.cuh"

namespace fd::cuda {
namespace {

// Lists tiles of `rows` rows and returns their number. heads_of(seq) gives those of a sequence's KV
// heads that belong in the list. Its last rows come first, since they see the most keys.
template <typename HeadsOf>
__device__ int list_tiles(const AttentionArgs& a, const Batch& batch, Divisor rows,
                          HeadsOf heads_of, const SharedPrefixes& prefixes, Tile* list) {
  const int tile_rows = rows.value;
  int64_t* first_tile = a.view.first_tile;
  const auto tiles_in = [&](int seq) {
    return heads_of(seq).count > 0 ? (batch[seq].rows + tile_rows - 1) / rows : 0;
  };
  const int count =
      scan(batch.size(), tiles_in, [&](int seq, int64_t before) { first_tile[seq] = before; });
  for (int i = threadIdx.x; i < count; i += kPlannerThreads) {
    const int seq = last_starting_by(i, batch.size(), [&](int seq) { return first_tile[seq]; });
    const Batch::Sequence s = batch[seq];
    const int row = (tiles_in(seq) - 1 - (i - first_tile[seq])) * tile_rows;
    Tile tile = tile_of(a, seq, s, row, min(tile_rows, s.rows - row));
    tile.heads = heads_of(seq);
    prefixes.shorten(tile);
    list[i] = tile;
  }
  __syncthreads();
  return count;
}

struct Queued {
  int pieces;
  int line_blocks;  // that they leave to the line
};

// Queues the wide tiles that read widened keys, or the others.
__device__ Queued queue_wide_tiles(const AttentionArgs& a, const Batch& batch, int narrow_limit,
                                   bool widened, const SharedPrefixes& prefixes, int first,
                                   const WideCosts& costs, const LineLoad& line) {
  const Schedule& s = a.schedule;
  const WideTiles& kind = s.wide[widened];
  const auto heads_of = [&](int seq) -> HeadRange {
    const int ready = s.widened_room > 0 ? a.view.widened[seq].num_heads : 0;
    if (widened) return {0, ready};
    return {ready, batch[seq].rows > narrow_limit ? a.cache.num_kv_heads - ready : 0};
  };
  const int num_tiles = list_tiles(a, batch, kind.rows, heads_of, prefixes, a.view.queue_tiles);
  if (num_tiles == 0) return {0, s.wide_blocks};
  const Queue queue(a, num_tiles, s.wide_blocks, s.wide_step, s.max_tile_pieces, s.max_cut_pieces,
                    costs, line);
  const int pieces = queue.write_pieces(first, [&](Piece& piece, int earlier) {
    piece.partial = kind.partial + earlier * kind.rows.value;
    piece.partial_stride = kind.rows.value;
    if (widened) piece.run_of_key_zero = a.view.widened[piece.seq].run_of_key_zero(piece.kv_head);
  });
  return {pieces, queue.line_blocks()};
}

// Fills the queue from `first` on, and returns the blocks that the line may take.
__device__ int plan_wide_tiles(const AttentionArgs& a, const Batch& batch, int narrow_limit,
                               const SharedPrefixes& prefixes, int first, LineLoad line) {
  PlanHeader& header = *a.view.header;
  const int runs =
      a.schedule.widened_room > 0 ? choose_widened(a, batch, narrow_limit, line.steps > 0.f) : 0;
  if (threadIdx.x == 0) header.widened_runs = runs;
  if (runs > 0) line.ending += kLinePhaseCost;
  const WideCosts costs =
      a.schedule.hopper ? WideCosts::of_hopper(a, a.quantized && runs == 0) : WideCosts::of_mma();
#pragma unroll 1
  for (bool widened = false;; widened = true) {
    const bool last = widened || runs == 0;  // the line runs beside these
    const Queued queued = queue_wide_tiles(a, batch, narrow_limit, widened, prefixes, first, costs,
                                           last ? line : LineLoad::none());
    if (threadIdx.x == 0) (widened ? header.num_widened : header.num_wide) = queued.pieces;
    if (last) return queued.line_blocks;
    first += queued.pieces;
  }
}

__global__ void __launch_bounds__(kPlannerThreads)
    plan_kernel(const __grid_constant__ AttentionArgs a) {
  __shared__ SharedPrefixes prefixes;
  __shared__ int spare;
  if (threadIdx.x < 32) prefetch_arguments(a, &spare);
  let_successor_start();
  wait_for_predecessor();
  const Schedule& s = a.schedule;
  const Batch batch(a);
  const float gain = s.either ? gain_side_by_side(a, batch) : 0.f;
  const SharedPrefixes::Summary shared =
      prefixes.plan(a, batch, fmaxf(gain * kBytesPerWideStep, kMinSharedSavingBytes));
  __syncthreads();
  const bool on_hopper = s.only_hopper || (gain > 0.f && shared.num_pieces == 0);
  const LineSchedule& narrow = s.lines[on_hopper];
  const auto narrow_heads = [&](int seq) -> HeadRange {
    return {0, batch[seq].rows > narrow.limit ? 0 : a.cache.num_kv_heads};
  };
  const int num_tiles =
      list_tiles(a, batch, narrow.rows, narrow_heads, prefixes, a.view.narrow_tiles);
  PlanHeader& header = *a.view.header;
  if (threadIdx.x == 0) {
    header = {s.signature, shared.num_pieces};
    header.prefix_stride = shared.rows * a.cache.num_kv_heads;
    *a.view.progress = {};
  }
  int spared = s.wide_blocks;
  if (s.any_wide) {
    spared = plan_wide_tiles(a, batch, narrow.limit, prefixes, shared.num_pieces,
                             on_hopper ? line_load(a, batch, narrow.limit) : LineLoad::none());
  }
  const Line line(a, on_hopper, num_tiles, shared.rows, on_hopper ? spared : narrow.blocks);
  if (!s.many_pieces) line.write_pieces();
  if (threadIdx.x != 0) return;
  *a.view.line = line.shape();
  (on_hopper ? header.hopper_shares : header.mma_shares) = line.busy_blocks();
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
    launch<write_pieces_kernel>(args.queue, args.schedule.mma_line().blocks, kWritingThreads, args);
}

}  // namespace fd::cuda
