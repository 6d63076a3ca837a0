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
      if constexpr (Format::kGathered) {
        gather_piece(piece);
      } else if constexpr (Shared::kQuantized) {
        convert_steps(piece);
      } else {
        copy_piece(piece);
      }
    }
    publish_queries(shared_.q_pipe.acquire(piece_use_));
    commit_copies();
    wait_for_copies<0>();
  }

 private:
  using T = typename Shared::T;
  using Format = typename Shared::Format;
  using Walk = WalkOf<Format, Shared::kStep>;
  using Slab = typename Walk::Slab;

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
                                   row < piece.num_rows && column + 8 * chunk < a_.cache.head_dim);
      }
    }
    publish_queries(full);
  }

  __device__ void publish_queries(Barrier& full) const {
    full.arrive_after_copies();
    if (thread_ == 0) full.arrive();  // for the piece, which this thread stored
  }

  // A cache of 16 bits.
  __device__ void copy_piece(const Piece& piece) {
    const auto steps = Shared::steps_of(a_, piece);
    Walk walk(a_, piece, steps.first_key, warp_);
    copy_steps(
        maps_.cache, steps.count, policy_for(a_, piece), [&](int) { return walk.next(a_); }, [] {});
  }

  // K is announced after meanwhile(), which runs while it is on its way.
  template <typename SlabOf, typename Meanwhile>
  __device__ void copy_steps(const CUtensorMap* maps, int steps, uint64_t policy, SlabOf slab_of,
                             Meanwhile meanwhile) {
    for (int step = 0; step < steps; ++step, ++kv_use_) {
      const Slab slab = slab_of(step);
      Barrier& keys = copy_slab<false>(maps[0], slab, kv_use_, policy);
      meanwhile();
      announce(keys);
      if (step == 0) send_queries();
      if (!Shared::kMla) announce(copy_slab<true>(maps[1], slab, kv_use_, policy));
    }
  }

  __device__ static void finish_copies() {
    commit_copies();
    wait_for_copies<0>();
    fence_async_proxy();
  }

  __device__ static void announce(Barrier& full) {
    __syncwarp();
    if (elect()) full.arrive();
  }

  // TMA cannot leave rows out, and the slots after a sequence's last token may hold NaN. The mask
  // hides those of K, but a run of V that is partly outside the piece goes by cp.async. One that is
  // wholly outside comes from a block out of bounds, and so as zeros.
  template <bool kOfV>
  __device__ Barrier& copy_slab(const CUtensorMap& map, const Slab& slab, uint32_t use,
                                uint64_t policy) {
    using Layout = std::conditional_t<kOfV, typename Shared::VLayout, typename Shared::KLayout>;
    constexpr int kPanels = Layout::kChunks / 8;
    constexpr bool kMayHoldNan = !Shared::kQuantized && (kOfV || Shared::kMla);
    Barrier& full = shared_.kv_pipes[kOfV].acquire(use);
    const uint32_t tile = shared_address(shared_.tile(kOfV, use));
#pragma unroll
    for (int i = 0; i < Walk::kRuns; ++i) {
      const int first = warp_ * Walk::kSlabKeys + i * Walk::kRunKeys;
      const Run& run = slab.runs[i];
      const int block = run.keys() ? run.block : -1;
      const bool partial = kMayHoldNan && run.keys() && run.keys() != Walk::kWholeRun;
      if (__builtin_expect(partial || Shared::copied_by_lanes(a_), false)) {
        copy_padded_run<Layout, Walk::kRunKeys, 16, Reuse::kShared>(
            tile, first, kOfV ? a_.cache.v : a_.cache.k,
            kOfV ? a_.cache.v_head_dim : a_.cache.head_dim, run);
        Shared::copied_by_lanes(a_) ? full.expect_copies() : finish_copies();
      } else if (elect()) {
        full.expect(kPanels * Walk::kRunKeys * 128);
#pragma unroll
        for (int panel = 0; panel < kPanels; ++panel) {
          copy_box(tile + panel * Shared::kPanelBytes + first * 128, map, block, run.head,
                   run.token(), panel * kPanelColumns, full, policy);
        }
      }
    }
    return full;
  }

  // A quantised cache. Steps whose keys were widened before are copied, and the rest widened here.
  __device__ void convert_steps(const Piece& piece) {
    const auto steps = Shared::steps_of(a_, piece);
    const uint64_t policy = policy_for(a_, piece);
    const WidenedKeys ready = widened_keys(a_, piece);
    const int copied = ready.end >= piece.kv_end
                           ? steps.count
                           : max(ready.end - steps.first_key, 0) / Shared::kStep;
    Walk walk(a_, piece, steps.first_key, warp_);
    SlabScales<Shared> scales(a_, warp_, thread_ % 32);
    Slab slab = walk.next(a_);
    scales.fetch(slab);
    const auto slab_of = [&](int step) {
      return among_widened(slab, ready.block_of(steps.first_key), step);
    };
    copy_steps(maps_.widened, copied, policy, slab_of, [&] {
      scales.publish(shared_.scales(kv_use_));
      slab = walk.next(a_);
      scales.fetch(slab);
    });
    if (copied == steps.count) return;
    const uint32_t first = kv_use_ - copied;
    const auto widen = [&](auto widener) {
      widener.run(walk, slab, scales, kv_use_, first + steps.count, staging_use_,
                  [&](uint32_t use) {
                    if (use == first) send_queries();
                  });
    };
    const bool helped = Shared::is_helped(a_, piece);
    !Shared::kMla&& a_.padded ? widen(widener<true>(policy, helped))
                              : widen(widener<false>(policy, helped));
    kv_use_ = first + steps.count;
  }

  template <bool kPadded>
  __device__ auto widener(uint64_t policy, bool helped) const {
    constexpr Source kSource = Shared::kStaged ? Source::kStaging : Source::kL2;
    return Widener<Shared, kSource, kPadded, Shared::kStaged ? 16 : 32>(
        a_, maps_, shared_, warp_, thread_ % 32, policy, helped);
  }

  // Listed rows of MLA.
  __device__ void gather_piece(const Piece& piece) {
    const auto steps = Shared::steps_of(a_, piece);
    Walk walk(a_, piece, steps.first_key, warp_);
    if constexpr (Shared::kQuantized) {
      SlabScales<Shared> scales(a_, warp_, thread_ % 32);
      const bool early = piece_use_ == 0;  // Q's buffer is free, and the first rows take long
      if (early) send_queries();
      const Slab slab = walk.next(a_);
      scales.fetch(slab);
      const uint32_t first = kv_use_;
      kv_use_ += steps.count;
      widener<false>(policy_for(a_, piece), false)
          .run(walk, slab, scales, first, kv_use_, staging_use_, [&](uint32_t use) {
            if (use == first && !early) send_queries();
          });
    } else {
      for (int step = 0; step < steps.count; ++step, ++kv_use_) {
        const Slab slab = walk.next(a_);
        Barrier& full = shared_.kv_pipes[0].acquire(kv_use_);
        gather_run<typename Shared::KLayout, Walk::kRunKeys>(
            shared_address(shared_.tile(false, kv_use_)), warp_ * Walk::kSlabKeys, a_.cache.k,
            slab.runs[0]);
        full.expect_copies();
        announce(full);
        if (step == 0) send_queries();
      }
    }
  }

  // The same runs in PlanView::widened_cache, where `block` holds step 0's first. They are whole.
  __device__ Slab among_widened(Slab slab, int block, int step) const {
    block += (step * kLoadingWarps + warp_) * Walk::kRuns;
    for (Run& run : slab.runs) run = {block++, run.head, run.keys() ? Walk::kWholeRun : 0};
    return slab;
  }

  const AttentionArgs& a_;
  const CacheMaps& maps_;
  Shared& shared_;
  int warp_;
  // Taken by shuffle, or it would be read anew at each use, behind wgmma's shared-memory traffic.
  uint32_t thread_ = __shfl_sync(kAllLanes, threadIdx.x, lane_id());
  uint32_t piece_use_ = 0, kv_use_ = 0, staging_use_ = 0;
};

}  // namespace fd::cuda
