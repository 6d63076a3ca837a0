// The rotation of the integer formats (common/integer_rows.h), on a row that lies in registers.
#pragma once

#include "common/integer_rows.h"
#include "cuda/numeric.cuh"

namespace fd::cuda {

constexpr int kShortestRun = 16;

// kLanes neighbouring lanes hold columns from a multiple of kLongestRun on. They take turns, kOwn
// columns at a time. The whole warp calls each function.
template <int kLanes, int kOwn>
class Hadamard {
 public:
  // `columns` is the size of the whole row.
  __device__ explicit Hadamard(int columns) : run_(run_length(columns)) {}

  template <int kCount>
  __device__ void rotate(float (&x)[kCount]) const {
    flip(x, 1.f / root_of_run(run_));
    mix(x);
  }

  // The same, but so much smaller that no value can overflow.
  template <int kCount>
  __device__ void spread(float (&x)[kCount]) const {
    flip(x, 1.f / run_);
    mix(x);
  }

  template <int kCount>
  __device__ void restore(float (&x)[kCount]) const {
    mix(x);
    flip(x, 1.f / root_of_run(run_));
  }

 private:
  static constexpr int kTurn = kLanes * kOwn;
  static_assert(kLongestRun % kTurn == 0);

  // Multiplies each column by its sign and by `factor`.
  template <int kCount>
  __device__ void flip(float (&x)[kCount], float factor) const {
    const uint64_t signs = kNegatedChannels >> threadIdx.x % kLanes * kOwn;
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      const bool negated = signs >> (n / kOwn * kTurn + n % kOwn) % kLongestRun & 1;
      x[n] = __fmul_rn(x[n], negated ? -factor : factor);
    }
  }

  template <int kCount>
  __device__ void mix(float (&x)[kCount]) const {
    static_assert(kCount * kLanes % kLongestRun == 0);
#pragma unroll
    for (int stride = 1; stride < kLongestRun; stride *= 2) {
      const bool active = stride < kShortestRun || stride < run_;
      if (stride >= kOwn && stride < kTurn) {
        mix_lanes(x, stride / kOwn, active);
      } else if (active) {
        mix_registers<kCount>(x, stride < kOwn ? stride : stride / kLanes);
      }
    }
  }

  // The butterflies between values that lie `distance` apart, among a lane's kCount.
  template <int kCount>
  __device__ static void mix_registers(float* x, int distance) {
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      if (n & distance) continue;
      const float low = x[n], high = x[n + distance];
      x[n] = low + high, x[n + distance] = low - high;
    }
  }

  template <int kCount>
  __device__ static void mix_lanes(float (&x)[kCount], int distance, bool active) {
    const float sign = threadIdx.x & distance ? -1.f : 1.f;
#pragma unroll
    for (float& own : x) {
      const float other = __shfl_xor_sync(kAllLanes, own, distance);
      if (active) own = fmaf(own, sign, other);
    }
  }

  int run_;
};

}  // namespace fd::cuda
