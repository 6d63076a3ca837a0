// The scales of a quantised cache, on their way from memory to the consumers' softmax.
#pragma once

#include "cuda/attention/common/pages.cuh"
#include "cuda/attention/common/softmax.cuh"

namespace fd::cuda {

// The Hopper kernel multiplies K's codes as float16, and V's times as much of their scale as
// float16 can hold. Those values are multiples of this.
constexpr float kValueUnit = 0x1p-5f;

// V's scale in two factors: one for the codes, and a power of two that is left to the softmax. With
// FP8 the exponent is 0 for any token with a largest value from 0.001 to 1,700.
struct SplitScale {
  float applied;
  int exponent;

  __device__ explicit SplitScale(float scale) {
    constexpr int kLowest = -14, kHighest = 6;  // of the factor that is applied
    constexpr int kUnitExponent = -5, kFloor = -90;
    static_assert(kValueUnit * (1 << -kUnitExponent) == 1.f);
    const int own = int(__float_as_uint(scale) >> 23 & 0xff) - 127 - kUnitExponent;
    const int excess = own - max(min(own, kHighest), kLowest);
    exponent = scale == 0.f ? 0 : max(min(excess, 126), kFloor);
    applied = scale * power_of_two(-exponent) * (1.f / kValueUnit);
  }

  __device__ static float power_of_two(int exponent) {
    return __int_as_float(127 + exponent << 23);
  }
};

// Where a run's key lies in its scales, so that the four columns of a lane lie together.
__device__ inline int place_in_run(int key) { return key % 8 / 2 * 4 + key / 8 * 2 + key % 2; }

template <bool kMla>
struct alignas(16) RunScales {
  float keys[kRunTokens];
  int8_t exponents[kRunTokens];  // of SplitScale
};

// MLA's values are its keys, and so their whole scale is left to the softmax, as a ValueScale.
template <>
struct alignas(16) RunScales<true> {
  float keys[kRunTokens], logs[kRunTokens], inverses[kRunTokens];
};

// A lane's part of a step's scales. Shared memory is slow to answer while wgmma reads it, so those
// that are needed first are fetched at once.
template <int kKeys, bool kMla>
class LaneScales {
 public:
  __device__ LaneScales(const RunScales<kMla>* runs, int quad_lane)
      : runs_(runs), quad_lane_(quad_lane) {
#pragma unroll
    for (int i = 0; i < kEarly; ++i) early_[i] = four(runs[i].keys);
    if constexpr (!kMla) {
      uint32_t any = 0;  // a quad's lanes look at a run each
#pragma unroll
      for (int first = 0; first < kRuns; first += 4) {
        const uint4 words = *reinterpret_cast<const uint4*>(runs[first + quad_lane].exponents);
        any |= words.x | words.y | words.z | words.w;
      }
      scaled_ = __all_sync(kAllLanes, any == 0);
    }
  }

  __device__ bool values_are_scaled() const { return scaled_; }
  __device__ float key(int column) const {
    return pick(column < 16 * kEarly ? early_[column / 16] : four(run_of(column).keys), column);
  }

  __device__ float log_value(int column) const {
    if constexpr (kMla) {
      return pick(four(run_of(column).logs), column);
    } else {
      return exponent(column);
    }
  }

  __device__ float inverse_value(int column) const {
    if constexpr (kMla) {
      return pick(four(run_of(column).inverses), column);
    } else {
      return SplitScale::power_of_two(-exponent(column));
    }
  }

 private:
  static constexpr int kRuns = kKeys / kRunTokens;
  static constexpr int kEarly = kRuns > 4 ? 2 : kRuns;  // as many as there are registers for

  __device__ const auto& run_of(int column) const { return runs_[column / kRunTokens]; }

  __device__ int exponent(int column) const {
    return run_of(column).exponents[4 * quad_lane_ + place_in_run(column % kRunTokens)];
  }

  __device__ float4 four(const float* values) const {
    return reinterpret_cast<const float4*>(values)[quad_lane_];
  }

  __device__ static float pick(const float4& four, int column) {
    return column / 8 % 2 ? (column % 2 ? four.w : four.z) : (column % 2 ? four.y : four.x);
  }

  const RunScales<kMla>* runs_;
  int quad_lane_;
  bool scaled_ = false;
  float4 early_[kEarly];
};

// Lane i looks after the scale of a slab's key i, and this is that key's run.
template <typename Slab>
__device__ inline auto run_of_lane(const Slab& slab, uint32_t lane) {
  return lane < 16 ? slab.runs[0] : slab.runs[sizeof slab.runs / sizeof *slab.runs - 1];
}

// The scales of a warp's slab of kRuns runs. They are fetched some time before they are due.
template <typename Shared, int kRuns = Shared::kStep / kLoadingWarps / kRunTokens>
class SlabScales {
 public:
  __device__ SlabScales(const AttentionArgs& a, uint32_t lane) : a_(a), lane_(lane) {}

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

  // Returns what the codes of V are to be multiplied by.
  __device__ half2 publish(typename Shared::Scales* runs) const {
    using Format = typename Shared::Format;
    const bool has_key = lane_ < kRuns * kRunTokens;
    auto& run = runs[lane_ / kRunTokens];
    const int i = place_in_run(lane_ % kRunTokens);
    const float k = scale_of(k_bits_), to_logit = k * (a_.scale * (kLog2E * Format::Key::kUnit));
    if constexpr (Shared::kMla) {
      const ValueScale v = ValueScale::of<Format>(k);
      if (has_key) run.keys[i] = to_logit, run.logs[i] = v.log, run.inverses[i] = v.inverse;
      return {};
    } else {
      // No integer is NaN, so the logit passes that on, where the mask can still hide it.
      const float scale = scale_of(v_bits_);
      const bool spoilt = Format::kRotated && !isfinite(scale);
      const SplitScale v(spoilt ? 0.f : scale);
      if (has_key) run.keys[i] = spoilt ? NAN : to_logit, run.exponents[i] = v.exponent;
      return __float2half2_rn(v.applied * Format::Value::kUnit);
    }
  }

 private:
  __device__ float scale_of(uint32_t bits) const {
    return scale_from_bits<typename Shared::T>(a_.cache, bits);
  }

  const AttentionArgs& a_;
  uint32_t lane_;
  uint32_t k_bits_, v_bits_;
};

}  // namespace fd::cuda
