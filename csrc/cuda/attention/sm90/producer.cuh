// The warpgroup that takes pieces from the queue and fills Q, K and V for the consumers.
#pragma once

#include "cuda/attention/sm90/grid_widener.cuh"
#include "cuda/attention/sm90/tile_widener.cuh"

namespace fd::cuda {

template <typename Shared>
class Producer {
 public:
  __device__ Producer(const AttentionArgs& a, const CacheMaps& maps, Shared& shared)
      : a_(a), maps_(maps), shared_(shared), warp_(warp_id()) {}

  __device__ void run() {
    for (;; ++piece_use_) {
      if (thread_ == 0) take_piece();
      sync_at<kWarpgroup>(kProducerBarrier);
      const Piece piece = uniform(shared_.piece(piece_use_));
      if (piece.num_rows == 0) break;
      if constexpr (Shared::kWidensInTile) {
        widen_piece(piece);
      } else if constexpr (Format::kWidened) {
        copy_widened_piece(piece);
      } else if constexpr (Format::kGathered) {
        gather_piece(piece);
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

  // The next of the block's share, or else that of a new ticket. A share may have no rows.
  __device__ void take_piece() {
    Piece& piece = shared_.piece(piece_use_);
    int id = piece_use_ > 0 ? shared_.piece(piece_use_ - 1).next : -1;
    for (piece.num_rows = 0; piece.num_rows == 0; id = -1) {
      if (id < 0 && (id = shared_.tickets.take(a_, Format::kWidened)) < 0) return;
      piece = a_.view.narrow[id];
      if (piece.num_rows > 0 && piece.count > 1) shared_.cuts.append(a_, piece, id);
    }
  }

  // The first piece's queries go early, before its keys, which must wait for the block table. But
  // later Q's buffer frees after K's first slot does, so one tile of K goes first.
  __device__ void send_queries() {
    using Layout = typename Shared::QLayout;
    Piece piece = shared_.piece(piece_use_);
    __builtin_assume(!piece.is_shared_prefix());
    // Read anew, or these addresses would take registers from the loop that widens.
    const uint32_t thread = Shared::kWidensInTile ? fresh_thread_id() : thread_;
    // Eight lanes copy a row, a panel at a time.
    const int chunk = thread % 8;
    const uint32_t target = shared_address(shared_.q) + Layout::offset(thread / 8, chunk);
    // Widened keys need the room in L2.
    constexpr Reuse kReuse = Format::kWidened ? Reuse::kOnce : Reuse::kShared;
    Barrier& full = shared_.q_pipe.acquire(piece_use_);
#pragma unroll 4
    for (int first = 0; first < Shared::kRows; first += kWarpgroup / 8) {
      const int row = first + thread / 8;
      const T* source = Query(a_, piece, min(row, piece.num_rows - 1)).in<T>(a_.q) + 8 * chunk;
#pragma unroll
      for (int panel = 0; panel < Shared::kPanels; ++panel) {
        const int column = panel * kPanelColumns;
        copy_async<kReuse>(target + Layout::offset(first, 8 * panel), source + column,
                           row < piece.num_rows && column + 8 * chunk < a_.cache.head_dim);
      }
    }
    publish_queries(full);
  }

  __device__ void publish_queries(Barrier& full) const {
    full.arrive_after_copies();
    if (thread_ == 0) full.arrive();  // for the piece, which this thread stored
  }

  // No later piece reads these keys if the sequence has one tile, or if all tiles run at once.
  __device__ uint64_t policy_for(const Piece& piece) const {
    const bool one_tile = piece.q_len * a_.group == piece.num_rows;
    const int once = one_tile || shared_.tickets.queue_is_one_wave();
    return uniform(once) ? evict_first() : evict_normally();
  }

  // A cache of 16 bits.
  __device__ void copy_piece(const Piece& piece) {
    const auto steps = Shared::steps_of(a_, piece);
    Walk walk(a_, piece, steps.first_key, warp_);
    const uint64_t policy = policy_for(piece);
    const bool early = kv_use_ == 0;
    if (early) send_queries();
    for (int step = 0; step < steps.count; ++step, ++kv_use_) {
      const Slab slab = walk.next(a_);
      copy_slab<false>(slab, policy);
      if (step == 0 && !early) send_queries();
      if (!Shared::kMla) copy_slab<true>(slab, policy);
    }
  }

  __device__ static void finish_copies() {
    commit_copies();
    wait_for_copies<0>();
    fence_async_proxy();
  }

  // TMA cannot leave rows out, and the slots after a sequence's last token may hold NaN. The mask
  // hides those of K, but a run of V that is partly outside the piece goes by cp.async. One that is
  // wholly outside comes from a block out of bounds, and so as zeros.
  template <bool kOfV>
  __device__ void copy_slab(const Slab& slab, uint64_t policy) {
    using Layout = std::conditional_t<kOfV, typename Shared::VLayout, typename Shared::KLayout>;
    constexpr int kPanels = Layout::kChunks / 8;
    constexpr bool kMayHoldNan = kOfV || Shared::kMla;
    Barrier& full = shared_.kv_pipes[kOfV].acquire(kv_use_);
    const uint32_t tile = shared_address(shared_.tile(kOfV, kv_use_));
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
          copy_box(tile + panel * Shared::kPanelBytes + first * 128, maps_.cache[kOfV], block,
                   run.head, run.token(), panel * kPanelColumns, full, policy);
        }
      }
    }
    full.arrive_for_warp();
  }

  // Listed rows of 16 bits.
  __device__ void gather_piece(const Piece& piece) {
    const auto steps = Shared::steps_of(a_, piece);
    Walk walk(a_, piece, steps.first_key, warp_);
    const bool early = kv_use_ == 0;
    if (early) send_queries();
    for (int step = 0; step < steps.count; ++step, ++kv_use_) {
      const Slab slab = walk.next(a_);
      Barrier& full = shared_.kv_pipes[0].acquire(kv_use_);
      gather_run<typename Shared::KLayout, Walk::kRunKeys>(
          shared_address(shared_.tile(false, kv_use_)), warp_ * Walk::kSlabKeys, a_.cache.k,
          slab.runs[0]);
      full.expect_copies();
      full.arrive_for_warp();
      if (step == 0 && !early) send_queries();
    }
  }

  // Codes, which are widened on their way.
  __device__ void widen_piece(const Piece& piece) {
    if constexpr (!Shared::kMla) {
      if (a_.padded) return widen_steps<true>(piece);
    }
    widen_steps<false>(piece);
  }

  template <bool kPadded>
  __device__ void widen_steps(const Piece& piece) {
    const auto steps = Shared::steps_of(a_, piece);
    Walk walk(a_, piece, steps.first_key, warp_);
    const bool early = kv_use_ == 0;
    if (early) send_queries();
    const uint32_t first = kv_use_;
    kv_use_ += steps.count;
    TileWidener<Shared, kPadded>(a_, maps_, shared_, warp_, thread_ % 32, policy_for(piece))
        .run(walk, first, kv_use_, [&](uint32_t use) {
          if (use == first && !early) send_queries();
        });
  }

  // Keys that were widened beforehand. Those outside the piece get no weight, but their values must
  // be numbers, so the nearest run inside it stands in.
  __device__ void copy_widened_piece(const Piece& piece) {
    const bool early = kv_use_ == 0;
    if (early) send_queries(), await_widening();
    const auto steps = Shared::steps_of(a_, piece);
    const int first = piece.kv_begin / kRunTokens, last = (piece.kv_end - 1) / kRunTokens;
    for (int step = 0; step < steps.count; ++step, ++kv_use_) {
      const auto run_at = [&](int i) {
        return piece.run_of_key_zero + max(min(steps.key(step) / kRunTokens + i, last), first);
      };
      copy_widened_slab<false>(run_at);
      if (step == 0 && !early) send_queries();
      if (!Shared::kMla) copy_widened_slab<true>(run_at);
    }
  }

  __device__ void await_widening() const {
    if (warp_ == 0) GridWidener<Shared>::await(a_);
    sync_at<kWarpgroup>(kProducerBarrier);
    fence_async_proxy_global();
  }

  // run_at(i) is the index of the step's i-th run. The scales come with K.
  template <bool kOfV, typename RunAt>
  __device__ void copy_widened_slab(RunAt run_at) {
    using Source = WidenedRun<Shared::kHeadDim>;
    constexpr int kPanels = kOfV ? Shared::kValuePanels : Shared::kPanels;
    constexpr int kBytes = Source::Panel::kBytes;
    Barrier& full = shared_.kv_pipes[kOfV].acquire(kv_use_);
    if (!elect()) return;
    const uint32_t tile = shared_address(shared_.tile(kOfV, kv_use_));
    full.arrive_expecting(Walk::kRuns * (kPanels * kBytes + (kOfV ? 0 : sizeof(Source::scales))));
#pragma unroll
    for (int n = 0; n < Walk::kRuns; ++n) {
      const int i = warp_ * Walk::kRuns + n;
      const Source& run = Source::at(a_, run_at(i));
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        copy_bytes(tile + panel * Shared::kPanelBytes + i * kBytes,
                   run.panels[kOfV * Shared::kPanels + panel], kBytes, full);
      }
      if (kOfV) continue;
      copy_bytes(shared_address(shared_.scales(kv_use_) + i), &run.scales, sizeof run.scales, full);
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
