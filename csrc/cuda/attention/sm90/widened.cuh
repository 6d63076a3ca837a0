// What a quantised cache becomes for the Hopper kernel: K's codes as float16, and V's times as much
// of their scale as float16 can hold.
#pragma once

namespace fd::cuda {

// Widened values are multiples of this, times the unit of their codes.
constexpr float kValueUnit = 0x1p-5f;

// V's scale in two factors: one for the codes, and one that is left to the softmax. With FP8 the
// second is 1 for any token with a largest value from 0.001 to 1,700. The first takes the sign.
struct SplitScale {
  static constexpr float kMostApplied = 128.f;

  float applied, left;

  template <typename Codes>
  __device__ static SplitScale of(float scale) {
    if (!Codes::kSignedScale) return of_size(scale);
    const SplitScale size = of_size(fabsf(scale));
    return {copysignf(size.applied, scale), size.left};
  }

 private:
  __device__ static SplitScale of_size(float scale) {
    const float units = scale * (1.f / kValueUnit);
    if (units > kMostApplied) return {kMostApplied, scale * (1.f / kValueUnit / kMostApplied)};
    const bool fits = units == 0.f || units >= 0x1p-14f;
    return {fits ? units : 1.f, fits ? 1.f : units};
  }
};

}  // namespace fd::cuda
