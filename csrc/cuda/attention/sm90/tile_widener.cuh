// A quantised cache on its way through a warpgroup's registers into tiles of float16.
#pragma once

#include "cuda/attention/sm90/shared.cuh"

namespace fd::cuda {

// The staging area's rows, for `copy_padded_run`.
template <int kRowBytes>
struct Unswizzled {
  static constexpr int kChunks = kRowBytes / 16;

  __device__ static uint32_t offset(uint32_t row, uint32_t chunk) {
    return row * kRowBytes + 16 * chunk;
  }
};

// One warp's slabs of a piece. A slab goes in parts: K and then V, each whole or, if it
// would take over kCodeRegisters, in two halves of its keys. Four lanes take a key's panel, so that
// two keys' stores meet every bank. A `part` must be known when compiling.
// kPadded: the rows need not be aligned to 16 bytes, so TMA cannot bring them.
template <typename Shared, bool kPadded>
class TileWidener {
  using Format = typename Shared::Format;
  using Walk = WalkOf<Format, Shared::kStep>;
  using Slab = typename Walk::Slab;

 public:
  __device__ TileWidener(const AttentionArgs& a, const CacheMaps& maps, Shared& shared, int warp,
                         uint32_t lane, uint64_t policy)
      : a_(a), maps_(maps), shared_(shared), warp_(warp), lane_(lane), policy_(policy) {}

  // Fills the pipes' uses from `use` to `end`. Calls started(use) after each step's first part.
  //
  // The fence behind a widened tile waits for every load, so loads cannot run ahead of it. TMA
  // can: it is asked for each part of the next step as soon as there is room for it.
  template <typename Started>
  __device__ void run(Walk& walk, uint32_t use, uint32_t end, Started started) {
    Slab slab = walk.next(a_);
    SlabScales<Shared> scales(a_, lane_);
    scales.fetch(slab);
#pragma unroll
    for (int part = 0; part < kParts; ++part) request(part, slab);
    for (bool more = true; more; ++use) {
      more = use + 1 != end;
      Slab next;
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        fetch(part, slab, use);
        if (part == 0) next = walk.next(a_);
        if (more && !kStaged) request(part, next);
        if (part == kParts - 1) scales.fetch(next);
        widen(part, use, scales);
        if (more && kStaged) request(part, next);
        if (part == 0) started(use);
      }
      slab = next;
    }
  }

 private:
  static constexpr bool kStaged = Shared::kStaged;
  static constexpr bool kEndsInHalfPanel = Shared::kHeadDim % kPanelColumns != 0;
  static constexpr int kCodeRegisters = kStaged ? 16 : 32;
  static constexpr int kHalves = Shared::kHeadDim * Walk::kSlabKeys > 128 * kCodeRegisters ? 2 : 1;
  static constexpr int kParts = (Shared::kMla ? 1 : 2) * kHalves;
  static constexpr int kKeys = Walk::kSlabKeys / 8 / kHalves;  // that a lane holds of a part
  static_assert(kParts > 1, "the next scales are fetched after these are published");

  // Asks for a part to be brought nearer: into the staging area, which has been read, or into L2.
  __device__ void request(int part, const Slab& slab) const {
    if (part % kHalves != (kStaged ? kHalves - 1 : 0)) return;
    const int of_v = part / kHalves;
    if constexpr (kPadded && kStaged) {
      of_v ? stage_padded<true>(slab) : stage_padded<false>(slab);
    } else if constexpr (kPadded || Format::kGathered) {
      request_lines(of_v, slab);
    } else if (elect()) {
#pragma unroll
      for (int i = 0; i < Walk::kRuns; ++i) {
        const Run& run = slab.runs[i];
        const int block = run.keys() ? run.block : -1;
        if constexpr (kStaged) {
          auto& staging = shared_.staging[warp_];
          copy_box(shared_address(staging.codes[of_v] + 16 * i * row_bytes(of_v)),
                   maps_.cache[of_v], block, run.head, run.token(), 0, staging.landed[of_v],
                   policy_);
        } else {
          prefetch_box(maps_.cache[of_v], block, run.head, run.token(), policy_);
        }
      }
      if constexpr (kStaged) {
        shared_.staging[warp_].landed[of_v].arrive_expecting(Walk::kSlabKeys * row_bytes(of_v));
      }
    }
  }

  // Starts a part's loads. Keys outside the piece get codes of zero.
  __device__ void fetch(int part, const Slab& slab, uint32_t use) {
    const int of_v = part / kHalves, bits = Format::bits(of_v);
    if constexpr (kPadded && !kStaged) {
      const int columns = columns_of(of_v);
      fetch_each(part, slab, [&](const Row& row, int, uint32_t panel) {
        const uint32_t column = column_in(panel);
        const char* codes = row.in(rows_of(of_v)) + Format::bytes_of(of_v, column);
        const uint2 low = column < columns ? load_eight(codes, bits) : uint2{},
                    high = column + 8 < columns ? load_eight(codes + bits, bits) : uint2{};
        return uint4{low.x, low.y, high.x, high.y};
      });
    } else if constexpr (kStaged) {
      auto& staging = shared_.staging[warp_];
      staging.landed[of_v].wait(use);
      fetch_each(part, slab, [&](const Row&, int key, uint32_t panel) {
        const char* codes =
            staging.codes[of_v] + key * row_bytes(of_v) + Format::bytes_of(of_v, column_in(panel));
        if (is_half(panel)) {
          const uint2 eight = load_eight(codes, bits);
          return uint4{eight.x, eight.y, 0, 0};
        }
        return bits == 4 ? load_nibbles(codes) : *reinterpret_cast<const uint4*>(codes);
      });
    } else {
      fetch_each(part, slab, [&](const Row& row, int, uint32_t panel) {
        // In two sums, so that the panels' addresses differ by constants.
        const char* own = advance(row.in(rows_of(of_v)), lane_ % 4, Format::bytes_of(of_v, 16));
        const char* codes = own + Format::bytes_of(of_v, kPanelColumns * panel);
        return bits == 4 ? load_nibbles(codes) : load_once(reinterpret_cast<const uint4*>(codes));
      });
    }
  }

  __device__ void widen(int part, uint32_t use, const SlabScales<Shared>& scales) {
    const int of_v = part / kHalves, half = part % kHalves;
    auto& pipe = shared_.kv_pipes[of_v];
    if (half == 0) pipe.acquire(use);
    char* tile = shared_.tile(of_v, use) + (warp_ * Walk::kSlabKeys + own_key()) * 128;
    const uint32_t first = (lane_ % 4 * 2 ^ own_key()) * 16;
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      const int eight = half * kKeys + i;
      const half2 scale = of_v ? __shfl_sync(kAllLanes, v_scale_, 8 * eight + own_key()) : half2{};
#pragma unroll
      for (int n = 0; n < 2 * Shared::kPanels; ++n) {
        if (n / 2 >= panels_of(of_v) || (is_half(n / 2) && n % 2)) break;
        const uint4& codes = codes_[i][n / 2];
        const uint2 chunk = {n % 2 ? codes.z : codes.x, n % 2 ? codes.w : codes.y};
        const uint32_t place = is_half(n / 2) ? (lane_ % 4 ^ own_key()) * 16 : first ^ n % 2 * 16;
        char* target = tile + place + panel(n / 2) * Shared::kPanelBytes + 8 * 128 * eight;
        *reinterpret_cast<uint4*>(target) =
            of_v ? scale_eight(widen_eight<typename Format::Value>(chunk), scale)
                 : widen_eight<typename Format::Key>(chunk);
      }
    }
    if (part == 0) v_scale_ = scales.publish(shared_.scales(use) + warp_ * Walk::kRuns);
    if (half < kHalves - 1) return;
    fence_async_proxy();
    pipe.full[use % Shared::kSlots].arrive_for_warp();
  }

  __device__ const FdPaged& rows_of(bool of_v) const { return of_v ? a_.cache.v : a_.cache.k; }
  __device__ int columns_of(bool of_v) const { return of_v ? a_.v_head_dim : a_.cache.head_dim; }
  __device__ static int row_bytes(bool of_v) { return Format::bytes_of(of_v, Shared::kHeadDim); }
  __device__ static int panels_of(bool of_v) {
    return of_v ? Shared::kValuePanels : Shared::kPanels;
  }

  template <bool kOfV>
  __device__ void stage_padded(const Slab& slab) const {
    constexpr int kBits = Format::bits(kOfV);
    auto& staging = shared_.staging[warp_];
#pragma unroll
    for (int i = 0; i < Walk::kRuns; ++i) {
      copy_padded_run<Unswizzled<Shared::kHeadDim * kBits / 8>, Walk::kRunKeys, kBits,
                      Reuse::kShared>(shared_address(staging.codes[kOfV]), i * Walk::kRunKeys,
                                      rows_of(kOfV), columns_of(kOfV), slab.runs[i]);
    }
    staging.landed[kOfV].expect_copies();
    staging.landed[kOfV].arrive_for_warp();
  }

  __device__ void request_lines(bool of_v, const Slab& slab) const {
    const auto run = run_of_lane(slab, lane_);
    const Row own = run.row(lane_ % 16);
    if (!(run.bits >> lane_ % 16 & 1)) return;
    const char* row = own.in(rows_of(of_v));
#pragma unroll
    for (int byte = 0; byte < row_bytes(of_v) + 128; byte += 128)
      prefetch_line_to_l2(row + min(byte, Format::bytes_of(of_v, columns_of(of_v)) - 1));
  }

  // Sixteen codes of four bits, as two of `load_eight`.
  __device__ static uint4 load_nibbles(const char* codes) {
    const uint2 words = *reinterpret_cast<const uint2*>(codes);
    return {words.x, 0, words.y, 0};
  }

  // load(row in the cache, key in the slab, panel) gives the lane's codes.
  template <typename Load>
  __device__ void fetch_each(int part, const Slab& slab, Load load) {
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      const int eight = part % kHalves * kKeys + i;
      const auto& run = slab.runs[eight / 2];
      const uint32_t key = eight % 2 * 8 + own_key();
      const Row row = run.row(key);
#pragma unroll
      for (int n = 0; n < Shared::kPanels; ++n) {
        if (n >= panels_of(part / kHalves)) break;
        codes_[i][n] = {};
        if (run.bits >> key & 1) codes_[i][n] = load(row, 8 * eight + own_key(), panel(n));
      }
    }
  }

  // Of half a panel a lane takes 8 codes, and not 16.
  __device__ static bool is_half(uint32_t panel) {
    return kEndsInHalfPanel && panel == Shared::kPanels - 1;
  }

  __device__ uint32_t column_in(uint32_t panel) const {
    return kPanelColumns * panel + (is_half(panel) ? 8 : 16) * (lane_ % 4);
  }

  // The lane's key among eight. To meet every bank, two keys must differ in bit 0 for a whole
  // panel, and in bit 2 for a half.
  __device__ uint32_t own_key() const {
    return kEndsInHalfPanel ? lane_ / 4 ^ (lane_ & 4) : lane_ / 4;
  }

  // The lane's n-th panel. Staged rows of 128 or 256 bytes all start in one bank, so odd keys take
  // theirs in the other order.
  __device__ uint32_t panel(int n) const {
    return kStaged && Shared::kHeadDim % 128 == 0 ? n ^ lane_ / 4 % 2 : n;
  }

  const AttentionArgs& a_;
  const CacheMaps& maps_;
  Shared& shared_;
  int warp_;
  uint32_t lane_;
  uint64_t policy_;
  uint4 codes_[kKeys][Shared::kPanels];
  half2 v_scale_;  // of the lane's key in this step
};

}  // namespace fd::cuda
