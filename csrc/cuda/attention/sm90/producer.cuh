// The warpgroup that takes pieces from the queue and fills Q, K and V for the consumers.
#pragma once

#include "cuda/attention/sm90/widener.cuh"

namespace fd::cuda {

// The next share of the line, or at least the grid's size once all are taken. Shares go to
// whichever blocks are running, which may not be all of them (merge.cuh). Every block asks until it
// gets none, and that leaves the cursor at 0.
__device__ inline int take_share(const AttentionArgs& a) {
  return atomicInc(&a.view.header->share_cursor, 2 * gridDim.x - 1);
}

template <typename Shared>
class Producer {
 public:
  __device__ Producer(const AttentionArgs& a, const CacheMaps& maps, Shared& shared)
      : a_(a), maps_(maps), shared_(shared), warp_(warp_id()) {}

  __device__ void run(int first_piece, int num_pieces) {
    for (;; ++piece_use_) {
      if (thread_ == 0) take_piece(first_piece, num_pieces);
      sync_at<kWarpgroup>(kProducerBarrier);
      const Piece piece = uniform(shared_.piece(piece_use_));
      if (piece.num_rows == 0) break;
      if constexpr (Shared::kQuantized) {
        convert_steps(piece);
      } else {
        copy_steps(piece);
      }
    }
    publish_queries(shared_.q_pipe.acquire(piece_use_));
    commit_copies();
    wait_for_copies<0>();
  }

 private:
  using T = typename Shared::T;
  using Format = typename Shared::Format;
  using Walk = PageWalk<Shared::kStep>;
  using KvLayout = typename Shared::KvLayout;
  static constexpr int kRowBytes = Shared::kHeadDim * 2;

  __device__ int next_share() {
    const int share = shared_.share < 0 ? take_share(a_) : shared_.share;
    shared_.share = share < gridDim.x ? -1 : share;
    return share;
  }

  // Shares of the narrow pieces come first, then whatever the queue still holds.
  __device__ void take_piece(int first_piece, int num_pieces) {
    Piece& piece = shared_.piece(piece_use_);
    int& id = shared_.piece_ids[piece_use_ % 4];
    id = piece_use_ > 0 ? shared_.piece(piece_use_ - 1).next : -1;
    if (id >= 0) {
      piece = a_.view.narrow[id];
      return;
    }
    while ((id = next_share()) < gridDim.x) {
      if ((piece = a_.view.narrow[id]).num_rows > 0) return;
    }
    piece.num_rows = 0;
    if (num_pieces == 0) return;
    const int taken = atomicInc(&a_.view.header->hopper_cursor, num_pieces + gridDim.x - 1);
    if (taken >= num_pieces) return;
    id = a_.view.queue - a_.view.narrow + first_piece + taken;
    piece = a_.view.narrow[id];
  }

  // Q's buffer frees after K's first slot does, so the callers send one tile of K first.
  __device__ void send_queries() {
    using Layout = typename Shared::QLayout;
    Piece piece = shared_.piece(piece_use_);
    __builtin_assume(!piece.is_shared_prefix());
    // Eight lanes copy a row, a panel at a time.
    const int chunk = thread_ % 8;
    const uint32_t target = shared_address(shared_.q) + Layout::offset(thread_ / 8, chunk);
    Barrier& full = shared_.q_pipe.acquire(piece_use_);
#pragma unroll 4
    for (int first = 0; first < Shared::kRows; first += kWarpgroup / 8) {
      const int row = first + thread_ / 8;
      const T* source = Query(a_, piece, min(row, piece.num_rows - 1)).in<T>(a_.q) + 8 * chunk;
#pragma unroll
      for (int panel = 0; panel < Shared::kPanels; ++panel) {
        const int column = panel * kPanelColumns;
        copy_async<Reuse::kShared>(target + Layout::offset(first, 8 * panel), source + column,
                                   row < piece.num_rows && column + 8 * chunk < Shared::kHeadDim);
      }
    }
    publish_queries(full);
  }

  __device__ void publish_queries(Barrier& full) const {
    full.arrive_after_copies();
    if (thread_ == 0) full.arrive();  // for the piece, which this thread stored
  }

  // No other tile reads the keys of a sequence whose rows fit in one.
  __device__ uint64_t policy_for(const Piece& piece) const {
    return piece.q_len * a_.group == piece.num_rows ? evict_first() : evict_normally();
  }

  __device__ void copy_steps(const Piece& piece) {
    const uint64_t policy = policy_for(piece);
    Walk walk(a_, piece, Shared::steps_of(a_, piece).first_key, warp_);
    const int steps = Shared::steps_of(a_, piece).count;
    for (int step = 0; step < steps; ++step, ++kv_use_) {
      const typename Walk::Slab slab = walk.next(a_);
      copy_slab(0, slab, policy);
      if (step == 0) send_queries();
      if (!Shared::kMla) copy_slab(1, slab, policy);
    }
  }

  // TMA cannot leave rows out, and the slots after a sequence's last token may hold NaN. The mask
  // hides those of K, but a run of V that is partly outside the piece goes by cp.async. One that is
  // wholly outside comes from a block out of bounds, and so as zeros.
  __device__ void copy_slab(int of_v, const typename Walk::Slab& slab, uint64_t policy) {
    Barrier& full = shared_.kv_pipes[of_v].acquire(kv_use_);
    const uint32_t tile = shared_.tile(of_v, kv_use_);
#pragma unroll
    for (int i = 0; i < Walk::kRuns; ++i) {
      const int first = warp_ * Walk::kSlabKeys + i * Walk::kRunKeys;
      const Run& run = slab.runs[i];
      const bool holds_values = of_v || Shared::kMla;
      const int block = run.keys() ? run.block : -1;
      if (__builtin_expect(holds_values && run.keys() && run.keys() != Walk::kWholeRun, false)) {
        const FdPaged& rows = of_v ? a_.cache.v : a_.cache.k;
        copy_run<KvLayout, Walk::kRunKeys, kRowBytes, Reuse::kShared, /*kUnroll=*/1>(
            tile, first, rows, lane_start<KvLayout>(rows, run.head), run);
        commit_copies();
        wait_for_copies<0>();
        fence_async_proxy();
      } else if (elect()) {
        full.expect(Shared::kPanels * Walk::kRunKeys * 128);
#pragma unroll
        for (int panel = 0; panel < Shared::kPanels; ++panel) {
          copy_box(tile + panel * KvLayout::kPanelBytes + first * 128, of_v ? maps_.v : maps_.k,
                   block, run.head, run.token(), panel * kPanelColumns, full, policy);
        }
      }
    }
    __syncwarp();
    if (elect()) full.arrive();
  }

  // The fence behind a widened tile waits for every load, so loads cannot run ahead of it. TMA
  // can: it is asked for each half as soon as the one before has been widened.
  __device__ void convert_steps(const Piece& piece) {
    Walk walk(a_, piece, Shared::steps_of(a_, piece).first_key, warp_);
    Widener<Shared> widener(a_, maps_, shared_, warp_, thread_ % 32, policy_for(piece));
    const int steps = Shared::steps_of(a_, piece).count;
    typename Walk::Slab slab = walk.next(a_);
    widener.template request<0>(slab);
    widener.template request<1>(slab);
    widener.fetch_scales(slab);
    for (int step = 0; step < steps; ++step, ++kv_use_) {
      const bool more = step + 1 < steps;
      widener.template fetch<0>(slab, kv_use_);
      const typename Walk::Slab next = walk.next(a_);
      widener.template widen<0>(kv_use_);
      if (more) widener.template request<0>(next);
      if (step == 0) send_queries();
      widener.template fetch<1>(slab, kv_use_);
      widener.fetch_scales(next);
      widener.template widen<1>(kv_use_);
      if (more) widener.template request<1>(next);
      slab = next;
    }
  }

  const AttentionArgs& a_;
  const CacheMaps& maps_;
  Shared& shared_;
  int warp_;
  // Taken by shuffle, or it would be read anew at each use, behind wgmma's shared-memory traffic.
  uint32_t thread_ = __shfl_sync(kAllLanes, threadIdx.x, lane_id());
  uint32_t piece_use_ = 0, kv_use_ = 0;
};

}  // namespace fd::cuda
