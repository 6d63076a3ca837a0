// The warpgroup that takes pieces from the queue and fills Q, K and V for the consumers.
#pragma once

#include "cuda/attention/sm90/shared.cuh"

namespace fd::cuda {

template <typename Shared>
class Producer {
 public:
  __device__ Producer(const AttentionArgs& a, const CacheMaps& maps, Shared& shared)
      : a_(a), maps_(maps), shared_(shared), warp_(warp_id()) {}

  __device__ void run(int first_piece, int num_pieces) {
    for (;; ++piece_use_) {
      if (thread_ == 0) {
        const int taken = atomicInc(&a_.view.header->hopper_cursor, num_pieces + gridDim.x - 1);
        shared_.piece(piece_use_) =
            taken < num_pieces ? a_.view.queue[first_piece + taken] : Piece{};
      }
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

  __device__ void copy_steps(const Piece& piece) {
    Walk walk(a_, piece, warp_);
    const int steps = Steps<Shared::kStep>(piece).count;
    for (int step = 0; step < steps; ++step, ++kv_use_) {
      const typename Walk::Slab slab = walk.next(a_);
      copy_slab(0, slab);
      if (step == 0) send_queries();
      if (!Shared::kMla) copy_slab(1, slab);
    }
  }

  // Whole runs go by TMA. It cannot leave rows out, and the slots after a sequence's last token may
  // hold NaN, so the other runs go by cp.async.
  __device__ void copy_slab(int of_v, const typename Walk::Slab& slab) {
    Barrier& full = shared_.kv_pipes[of_v].acquire(kv_use_);
    const uint32_t tile = shared_.tile(of_v, kv_use_);
#pragma unroll
    for (int i = 0; i < Walk::kRuns; ++i) {
      const int first = warp_ * Walk::kSlabKeys + i * Walk::kRunKeys;
      const Run& run = slab.runs[i];
      if (__builtin_expect(run.keys() != Walk::kWholeRun, false)) {
        copy_run<KvLayout, Walk::kRunKeys, kRowBytes, Reuse::kShared, /*kUnroll=*/1>(
            tile, first, of_v ? a_.cache.v : a_.cache.k, run);
        commit_copies();
        wait_for_copies<0>();
        fence_async_proxy();
      } else if (elect()) {
        full.expect(Shared::kPanels * Walk::kRunKeys * 128);
#pragma unroll
        for (int panel = 0; panel < Shared::kPanels; ++panel) {
          copy_box(tile + panel * KvLayout::kPanelBytes + first * 128, of_v ? maps_.v : maps_.k,
                   run.block, run.head, run.token(), panel * kPanelColumns, full);
        }
      }
    }
    __syncwarp();
    if (elect()) full.arrive();
  }

  // FP8 codes land in shared memory a step ahead, and each thread widens one key's to float16.
  __device__ void convert_steps(const Piece& piece) {
    static_assert(Shared::kStep == kWarpgroup);
    Walk walk(a_, piece, warp_);
    const int steps = Steps<Shared::kStep>(piece).count;
    StoredScales stored{};
    for (int step = -1; step < steps; ++step) {
      const typename Walk::Slab next = walk.next(a_);
      const OwnKey key = decode(stored);
      if (step >= 0) widen_slab<0>(key);
      if (step + 1 < steps) fetch_codes(0, next);
      stored = fetch_scales(next);
      if (step == 0) send_queries();
      if (step >= 0) widen_slab<1>(key);
      if (step + 1 < steps) fetch_codes(1, next);
      kv_use_ += step >= 0;
    }
  }

  __device__ void fetch_codes(int of_v, const typename Walk::Slab& slab) {
    constexpr int kRunBytes = Walk::kRunKeys * Shared::kHeadDim;
    if (!elect()) return;
    Barrier& landed = shared_.extra.landed[of_v][warp_];
#pragma unroll
    for (int i = 0; i < Walk::kRuns; ++i) {
      const Run& run = slab.runs[i];
      if (!run.keys()) continue;
      landed.expect(kRunBytes);
      copy_box(shared_address(shared_.extra.codes[of_v]) + (warp_ * Walk::kRuns + i) * kRunBytes,
               of_v ? maps_.v : maps_.k, run.block, run.head, run.token(), 0, landed);
    }
    landed.arrive();
  }

  // The scales of the key that this thread widens, as bits, so that nothing waits for their loads.
  struct StoredScales {
    bool present;  // the key belongs to the piece
    uint32_t k, v;
  };

  struct OwnKey {
    bool present;
    float k_scale;
    float v_now, v_later;  // V's scale in two factors: the producer's and the consumers'
  };

  __device__ StoredScales fetch_scales(const typename Walk::Slab& slab) const {
    const Run run = thread_ % 32 < Walk::kRunKeys ? slab.runs[0] : slab.runs[1];
    const int offset = thread_ % 32 % Walk::kRunKeys;
    if (!(run.bits >> offset & 1)) return {};
    const auto load = [&](const FdPaged& scales) -> uint32_t {
      const char* scale = run.in(scales, offset);
      return a_.cache.scale_dtype == FD_FLOAT32 ? *reinterpret_cast<const uint32_t*>(scale)
                                                : *reinterpret_cast<const uint16_t*>(scale);
    };
    return {true, load(a_.cache.k_scale), load(a_.cache.v_scale)};
  }

  __device__ OwnKey decode(const StoredScales& stored) const {
    const auto scale_of = [&](uint32_t bits) {
      return a_.cache.scale_dtype == FD_FLOAT32 ? __uint_as_float(bits) : unpack<T>(bits).x;
    };
    const float v = scale_of(stored.v) * (1.f / kValueUnit);
    const bool fits = v == 0.f || (v >= 0x1p-14f && v <= 128.f);
    return {stored.present, scale_of(stored.k), fits ? v : 1.f, fits ? 1.f : v};
  }

  template <int of_v>
  __device__ void widen_slab(const OwnKey& own) {
    constexpr int kChunks = Shared::kHeadDim / 16;
    const uint32_t key = thread_;
    // Neighbours take their chunks in different orders, or they would meet in the same banks. The
    // order and the swizzle are both XORs, so each further address costs one more.
    const uint32_t order = kChunks == 8 ? key % 8 : kChunks == 4 ? key / 2 % 4 : 0;
    const uint32_t from = key * Shared::kHeadDim + 16 * order,
                   to = KvLayout::offset(key, 2 * order);
    const char* source = shared_.extra.codes[of_v];
    char* tile = shared_.kv[of_v][kv_use_ % Shared::kSlots];

    shared_.extra.landed[of_v][warp_].wait(kv_use_);
    uint4 codes[kChunks] = {};
#pragma unroll
    for (uint32_t i = 0; i < kChunks; ++i) {
      const uint32_t at = kChunks == 6 ? from + 16 * i : from ^ 16 * i;
      if (own.present) codes[i] = *reinterpret_cast<const uint4*>(source + at);
    }
    Barrier& full = shared_.kv_pipes[of_v].acquire(kv_use_);
#pragma unroll
    for (int i = 0; i < 2 * kChunks; ++i) {
      const uint4& four = codes[i / 2];
      const uint2 a = Format::widen(i % 2 ? four.z : four.x),
                  b = Format::widen(i % 2 ? four.w : four.y);
      const auto scaled = [&](uint32_t pair) {
        return of_v ? bits_as<uint32_t>(__hmul2(bits_as<half2>(pair), __float2half2_rn(own.v_now)))
                    : pair;
      };
      *reinterpret_cast<uint4*>(tile + (to ^ KvLayout::offset(0, i))) = {scaled(a.x), scaled(a.y),
                                                                         scaled(b.x), scaled(b.y)};
    }
    if (!of_v) {
      auto& table = shared_.scales(kv_use_);
      table.set(key, own.k_scale, ValueScale::of(own.v_later));
      const bool unscaled = __any_sync(kAllLanes, own.v_later != 1.f);
      if (thread_ % 32 == 0) table.unscaled_values[warp_] = unscaled;
    }
    fence_async_proxy();
    __syncwarp();
    if (elect()) full.arrive();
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
