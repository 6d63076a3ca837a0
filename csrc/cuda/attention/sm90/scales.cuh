// The scales of a quantised cache, on their way from memory to the consumers' softmax.
#pragma once

#include "cuda/attention/common/pages.cuh"
#include "cuda/attention/common/softmax.cuh"
#include "cuda/attention/sm90/widened.cuh"

namespace fd::cuda {

// A step's scales, placed so that a lane finds those of four of its columns in 16 bytes.
template <int kKeys>
struct alignas(16) ScaleTable {
  float keys[kKeys], logs[kKeys], inverses[kKeys];
  bool unscaled_values[kLoadingWarps];  // among each warp's keys

  __device__ void set(int key, float k_scale, ValueScale v_scale) {
    const int i = key / 16 * 16 + key % 8 / 2 * 4 + key / 8 % 2 * 2 + key % 2;
    keys[i] = k_scale, logs[i] = v_scale.log, inverses[i] = v_scale.inverse;
  }
};

// A lane's part of the table. Shared memory is slow to answer while wgmma reads it, so the scales
// that are needed first are fetched at once.
template <int kKeys, bool kMla>
class LaneScales {
 public:
  __device__ LaneScales(const ScaleTable<kKeys>& table, int quad_lane)
      : table_(table), quad_lane_(quad_lane) {
#pragma unroll
    for (int i = 0; i < kEarly; ++i) early_[i] = four(table.keys, 16 * i);
    scaled_ = __all_sync(kAllLanes, *reinterpret_cast<const uint32_t*>(table.unscaled_values) == 0);
  }

  __device__ bool values_are_scaled() const { return !kMla && scaled_; }
  __device__ float key(int column) const {
    return pick(column < 16 * kEarly ? early_[column / 16] : four(table_.keys, column), column);
  }
  __device__ float log_value(int column) const { return pick(four(table_.logs, column), column); }
  __device__ float inverse_value(int column) const {
    return pick(four(table_.inverses, column), column);
  }

 private:
  static constexpr int kEarly = kKeys > 64 ? 2 : kKeys / 16;  // as many as there are registers for

  __device__ float4 four(const float* values, int column) const {
    return (reinterpret_cast<const float4*>(values) + quad_lane_)[column / 16 * 4];
  }

  __device__ static float pick(const float4& four, int column) {
    return column / 8 % 2 ? (column % 2 ? four.w : four.z) : (column % 2 ? four.y : four.x);
  }

  const ScaleTable<kKeys>& table_;
  int quad_lane_;
  bool scaled_;
  float4 early_[kEarly];
};

// Lane i looks after the scale of a slab's key i, and this is that key's run.
template <typename Slab>
__device__ inline auto run_of_lane(const Slab& slab, uint32_t lane) {
  return lane < 16 ? slab.runs[0] : slab.runs[sizeof slab.runs / sizeof *slab.runs - 1];
}

// The scales of one loading warp's slab, which are fetched a step before they are due.
template <typename Shared>
class SlabScales {
 public:
  __device__ SlabScales(const AttentionArgs& a, int warp, uint32_t lane)
      : a_(a), warp_(warp), lane_(lane) {}

  template <typename Slab>
  __device__ void fetch(const Slab& slab) {
    const auto run = run_of_lane(slab, lane_);
    const auto load = [&](const FdPaged& scales) -> uint32_t {
      if (!(run.bits >> lane_ % 16 & 1)) return 0;
      return load_scale_bits(a_.cache, run.scale(lane_ % 16).in(scales));
    };
    k_bits_ = load(a_.cache.k_scale);
    if (!Shared::kMla) v_bits_ = load(a_.cache.v_scale);
  }

  // Call once the step's tile of K has been acquired. Returns what the codes of V are to be
  // multiplied by. MLA's are K's too, and so stay unscaled.
  __device__ half2 publish(ScaleTable<Shared::kStep>& table) const {
    using Format = typename Shared::Format;
    constexpr int kSlabKeys = Shared::kStep / kLoadingWarps;
    const float k = scale_of(k_bits_);
    const SplitScale v = Shared::kMla ? SplitScale{1.f, k}
                                      : SplitScale::of<typename Format::Value>(scale_of(v_bits_));
    if (lane_ < kSlabKeys) {
      table.set(warp_ * kSlabKeys + lane_, k * (a_.scale * (kLog2E * Format::Key::kUnit)),
                ValueScale::of<Format>(v.left));
    }
    const bool unscaled = __any_sync(kAllLanes, v.left != 1.f);
    if (lane_ == 0) table.unscaled_values[warp_] = unscaled;
    return __float2half2_rn(v.applied);
  }

 private:
  __device__ float scale_of(uint32_t bits) const {
    return scale_from_bits<typename Shared::T>(a_.cache, bits);
  }

  const AttentionArgs& a_;
  int warp_;
  uint32_t lane_;
  uint32_t k_bits_, v_bits_;
};

}  // namespace fd::cuda
