// The rules by which int8, k8v4 and int4 store a row. Every device follows them bit for bit, in
// float32 without fused multiply-add.
//
// 1. Spread the row over its channels: z = H(sign * x * (1 / run)), where H is the Walsh-Hadamard
//    transform of each run, as butterflies (a + b, a - b) from stride 1 up. No z can overflow.
//    The row that is stored is z * sqrt(run): x in other orthonormal axes.
// 2. absmax is the largest |z|. Below kSmallestAbsmax the scale is 0 and every code is the middle
//    one, 128 or 8. A row that is not finite gets the scale NaN.
// 3. Int8Row or Int4Row gives the codes and the scale. A value is the scale times an integer from
//    -128 to 127, its code's level. A 4-bit row has channel 2j in the low half of byte j.
//
// Attention rotates q alike, and rotates its output back, saturating at the model dtype's largest
// value. `Floats` and `Ints` below are scalars or the compiler's vectors.
#pragma once

#include <stdint.h>

// Always inlined, because the CPU compiles this for several instruction sets.
#ifdef __CUDACC__
#define FD_RULE __host__ __device__ __forceinline__ static constexpr
#else
#define FD_RULE __attribute__((always_inline)) static constexpr
#endif

namespace fd {

constexpr int kLongestRun = 64;
// Channel c is negated if bit c % 64 is set. Any irregular pattern would do.
constexpr uint64_t kNegatedChannels = 0xd44e2e09540f51bf;
constexpr float kSmallestAbsmax = 0x1p-110f;

// 16, 32 or 64, for a row of a multiple of 16 values.
FD_RULE int run_length(int row_size) {
  return row_size % kLongestRun ? row_size & -row_size : kLongestRun;
}

FD_RULE float root_of_run(int run) { return run == 64 ? 8.f : run == 32 ? 5.65685425f : 4.f; }

// value = (code - kMiddle) * scale
struct Int8Row {
  static constexpr int kBits = 8;
  static constexpr int kMiddle = 128;

  // It is rounded up to scale_dtype, or else is its largest value.
  FD_RULE float scale(float absmax, int run) { return absmax / 127 * root_of_run(run); }

  // code = 128 + z * this, rounded to the nearest even integer.
  FD_RULE float code_factor(float stored_scale, int run) { return root_of_run(run) / stored_scale; }
};

// value = level(code - kMiddle) * scale
//
// A spread row is close to normal, so the sixteen levels lie closest together near 0: they are
// -128, -105, -84 ... -9, 0, 9 ... 84, 105. The scale takes the sign that puts the row's peak, its
// z of the largest size (of two the positive one), on the longer side. Several sizes of it are
// tried, and the closest fit is kept. The search is in integers, so its sums have the same bits in
// any order.
//
// A key then gets a second search. RoPE turns channels c and c + size / 2 together, so rounding
// that turns a key looks like a change of its position, and costs far more than other errors. The
// key's tangent, (-x[size / 2:], x[:size / 2]), points that way. It is spread as in step 1, and put
// in fixed point with the key's factor. The key is turned a little before it is rounded, so that
// its levels come out at right angles to the tangent. A reader need not know.
struct Int4Row {
  static constexpr int kBits = 4;
  static constexpr int kMiddle = 8;
  // The sizes, among the levels, that the peak may have.
  static constexpr int kFirstReach = 104, kLastReach = 146, kReachStride = 6;

  template <typename Ints>
  FD_RULE Ints level(Ints step) {
    return step * ((step < 0 ? -step : step) + 8);
  }

  // A value in fixed point is the odd number u = 2 * floor(z * this) + 1, where the peak is -1024.
  FD_RULE float fixed_point_factor(float peak) { return -512 / peak; }

  // The step from -8 to 7 whose level is nearest to u * reach / 1024. A tie goes towards 0.
  template <typename Ints>
  FD_RULE Ints nearest_step(Ints u, int reach) {
    const Ints size = (u < 0 ? -u : u) * reach;
    // A straight line gives the right number of steps, or one too few.
    const Ints line = (size + (8 << 10)) >> 14, low = line > 7 ? 7 : line;
    const Ints halfway = (low * (low + 9) << 10) + (9 << 9);
    const Ints steps = size > halfway ? low + 1 : low;
    return u < 0 ? -steps : steps > 7 ? 7 : steps;
  }

  // From a row's sums of u * level and level * level.
  FD_RULE float fit(int32_t u_level, int32_t level_level) {
    return float(u_level) * float(u_level) / float(level_level);
  }

  // The first reach with the best fit.
  template <typename Fit>
  FD_RULE int best_reach(Fit fit_at) {
    int best = 0;
    float closest = 0;
    for (int reach = kFirstReach; reach <= kLastReach; reach += kReachStride) {
      const float fit = fit_at(reach);
      if (fit > closest) best = reach, closest = fit;
    }
    return best;
  }

  // The row, turned by about `turn` / 512 radians.
  template <typename Ints>
  FD_RULE Ints turned(Ints u, Ints tangent, int turn) {
    return u + ((tangent * turn) >> 9);
  }

  // Bisects for the turn whose twist, the row's sum of tangent * level at the best reach, is
  // nearest to 0. Of equals the first wins.
  template <typename Twist>
  FD_RULE int best_turn(Twist twist_at) {
    int best = 0;
    int32_t least = INT32_MAX;
    for (int turn = 0, stride = 16; stride > 0;) {
      const int32_t twist = twist_at(turn), size = twist < 0 ? -twist : twist;
      if (size < least) best = turn, least = size;
      stride /= 2;
      turn += twist > 0 ? -stride : stride;
    }
    return best;
  }

  // The scale with which the error is at right angles to the row. Least squares would shrink every
  // row, and that error does not average out over tokens. It is rounded to nearest.
  FD_RULE float scale(float peak, int run, int32_t u_u, int32_t u_level) {
    return peak / -1024 * (float(u_u) / float(u_level)) * root_of_run(run);
  }
};

}  // namespace fd
