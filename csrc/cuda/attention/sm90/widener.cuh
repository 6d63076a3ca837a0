// A quantised cache on its way through the producer's registers into tiles of float16.
#pragma once

#include "cuda/attention/sm90/shared.cuh"

namespace fd::cuda {

// One warp's slab of a step, in two halves: K and V, or MLA's first and last eight keys. Four lanes
// take a key's panel, so that two keys' stores meet every bank.
template <typename Shared>
class Widener {
  using Walk = PageWalk<Shared::kStep>;
  using Slab = typename Walk::Slab;

 public:
  __device__ Widener(const AttentionArgs& a, const CacheMaps& maps, Shared& shared, int warp,
                     uint32_t lane, uint64_t policy)
      : a_(a), maps_(maps), shared_(shared), warp_(warp), lane_(lane), policy_(policy) {}

  // Asks TMA to bring a half nearer: into the staging area, which has been read, or into L2.
  template <int kHalf>
  __device__ void request(const Slab& slab) const {
    if (kMla && kHalf) return;
    const CUtensorMap& map = kHalf ? maps_.v : maps_.k;
    if (elect()) {
#pragma unroll
      for (int i = 0; i < Walk::kRuns; ++i) {
        const Run& run = slab.runs[i];
        const int block = run.keys() ? run.block : -1;
        if constexpr (Shared::kStaged) {
          auto& staging = shared_.staging[warp_];
          copy_box(shared_address(staging.codes[kHalf][16 * i]), map, block, run.head, run.token(),
                   0, staging.landed[kHalf], policy_);
        } else {
          prefetch_box(map, block, run.head, run.token(), policy_);
        }
      }
      if constexpr (Shared::kStaged) {
        shared_.staging[warp_].landed[kHalf].arrive_expecting(Walk::kSlabKeys * Shared::kHeadDim);
      }
    }
  }

  // Starts a half's loads. Keys outside the piece become zeros.
  template <int kHalf>
  __device__ void fetch(const Slab& slab, uint32_t use) {
    if constexpr (Shared::kStaged) shared_.staging[warp_].landed[kHalf].wait(use);
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      const int eight = kMla ? kHalf : i;
      const Run& run = slab.runs[eight / 2];
      const uint32_t key = eight % 2 * 8 + lane_ / 4;
#pragma unroll
      for (int n = 0; n < Shared::kPanels; ++n) {
        const uint32_t column = 64 * panel(n) + 16 * (lane_ % 4);
        uint4& codes = codes_[i][n] = {};
        if (!(run.bits >> key & 1) || (Shared::kHeadDim % 64 && column >= Shared::kHeadDim))
          continue;
        if constexpr (Shared::kStaged) {
          codes = *reinterpret_cast<const uint4*>(
              shared_.staging[warp_].codes[kHalf][8 * i + lane_ / 4] + column);
        } else {
          codes = load_once(
              reinterpret_cast<const uint4*>(run.in(kHalf && !kMla ? a_.cache.v : a_.cache.k, key) +
                                             16 * (lane_ % 4)) +
              4 * n);
        }
      }
    }
  }

  // They stay bits for now, so that nothing waits for the loads.
  __device__ void fetch_scales(const Slab& slab) {
    const Run run = own_run(slab);
    const auto load = [&](const FdPaged& scales) -> uint32_t {
      if (!(run.bits >> lane_ % 16 & 1)) return 0;
      const char* scale = run.in(scales, lane_ % 16);
      return a_.cache.scale_dtype == FD_FLOAT32 ? *reinterpret_cast<const uint32_t*>(scale)
                                                : *reinterpret_cast<const uint16_t*>(scale);
    };
    k_bits_ = load(a_.cache.k_scale);
    if (!kMla) v_bits_ = load(a_.cache.v_scale);
  }

  template <int kHalf>
  __device__ void widen(uint32_t use) {
    constexpr bool kOfV = kHalf && !kMla;
    auto& pipe = shared_.kv_pipes[kOfV];
    if (!kMla || kHalf == 0) pipe.acquire(use);
    char* tile = shared_.kv[kOfV][use % Shared::kSlots] +
                 Layout::offset(warp_ * Walk::kSlabKeys + lane_ / 4, 0) / 128 * 128;
    const uint32_t first = (lane_ % 4 * 2 ^ lane_ / 4) * 16;
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      const half2 scale =
          bits_as<half2>(kOfV ? __shfl_sync(kAllLanes, v_now_, 8 * i + lane_ / 4) : 0u);
      const auto scaled = [&](uint32_t pair) {
        return kOfV ? bits_as<uint32_t>(__hmul2(bits_as<half2>(pair), scale)) : pair;
      };
#pragma unroll
      for (int n = 0; n < 2 * Shared::kPanels; ++n) {
        const uint4& codes = codes_[i][n / 2];
        const uint2 a = Format::widen(n % 2 ? codes.z : codes.x),
                    b = Format::widen(n % 2 ? codes.w : codes.y);
        char* target = tile + (first ^ n % 2 * 16) + panel(n / 2) * Layout::kPanelBytes +
                       8 * 128 * (kMla ? kHalf : i);
        *reinterpret_cast<uint4*>(target) = {scaled(a.x), scaled(a.y), scaled(b.x), scaled(b.y)};
      }
    }
    if (kHalf == 0) publish_scales(use);
    if (kMla && kHalf == 0) return;
    fence_async_proxy();
    __syncwarp();
    if (elect()) pipe.full[use % Shared::kSlots].arrive();
  }

 private:
  using Format = typename Shared::Format;
  using Layout = typename Shared::KvLayout;
  static constexpr bool kMla = Shared::kMla;
  static constexpr int kKeys = kMla ? 1 : Walk::kSlabKeys / 8;  // that a lane holds of a half
  static_assert(Walk::kRunKeys == 16 && (!kMla || Walk::kSlabKeys == 16));

  // Lane i looks after the scales of the slab's key i.
  __device__ Run own_run(const Slab& slab) const {
    return lane_ < 16 ? slab.runs[0] : slab.runs[Walk::kRuns - 1];
  }

  // The lane's n-th panel. Staged rows of 128 bytes all start in one bank, so odd keys take theirs
  // in the other order.
  __device__ uint32_t panel(int n) const {
    return Shared::kStaged && Shared::kHeadDim == 128 ? n ^ lane_ / 4 % 2 : n;
  }

  // V's scale comes apart into the factor that this warp applies and the one that is left to the
  // consumers. MLA's tile is K too, and so stays unscaled.
  __device__ void publish_scales(uint32_t use) {
    const auto scale_of = [&](uint32_t bits) {
      return a_.cache.scale_dtype == FD_FLOAT32 ? __uint_as_float(bits)
                                                : unpack<typename Shared::T>(bits).x;
    };
    const float k = scale_of(k_bits_), v = kMla ? k : scale_of(v_bits_) * (1.f / kValueUnit);
    const bool fits = !kMla && (v == 0.f || (v >= 0x1p-14f && v <= 128.f));
    v_now_ = bits_as<uint32_t>(__float2half2_rn(fits ? v : 1.f));
    auto& table = shared_.scales(use);
    if (lane_ < Walk::kSlabKeys)
      table.set(warp_ * Walk::kSlabKeys + lane_, k, ValueScale::of(fits ? 1.f : v));
    const bool unscaled = __any_sync(kAllLanes, !fits);
    if (lane_ == 0) table.unscaled_values[warp_] = unscaled;
  }

  const AttentionArgs& a_;
  const CacheMaps& maps_;
  Shared& shared_;
  int warp_;
  uint32_t lane_;
  uint64_t policy_;
  uint4 codes_[kKeys][Shared::kPanels];
  uint32_t k_bits_, v_bits_;
  uint32_t v_now_;  // as two float16
};

}  // namespace fd::cuda
