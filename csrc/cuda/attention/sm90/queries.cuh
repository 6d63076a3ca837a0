// A warp's 16 rows of queries, in slices of 16 columns that are the left operands of its products.
#pragma once

#include "cuda/attention/sm90/rotation.cuh"
#include "cuda/attention/sm90/shared.cuh"

namespace fd::cuda {

// Where the producer has put them.
template <typename Shared>
class SharedQueries {
 public:
  __device__ SharedQueries(Shared& shared, int first_row)
      : tile_(shared_address(shared.q)), row_(first_row + lane_id() % 16) {}

  __device__ uint4 get(int slice) const { return load_matrices(address(slice)); }
  __device__ void set(int slice, const uint4& operand) { store_matrices(address(slice), operand); }

 private:
  __device__ uint32_t address(int slice) const {
    return tile_ + Shared::QLayout::offset(row_, 2 * slice + lane_id() / 16);
  }

  uint32_t tile_, row_;
};

template <int kSlices>
struct HeldQueries {
  uint4 slices[kSlices];

  __device__ const uint4& get(int slice) const { return slices[slice]; }
  __device__ void set(int slice, const uint4& operand) { slices[slice] = operand; }
};

// To float16, and rotated if the keys are. Gives the unit that each of the lane's rows counts in.
template <typename Shared, typename Queries>
__device__ inline void convert_queries(const AttentionArgs& a, Queries& queries,
                                       float (&units)[2]) {
  using T = typename Shared::T;
  constexpr bool kRotated = Shared::Format::kRotated;
  constexpr int kSlices = Shared::kHeadDim / 16, kAtOnce = kSlices % 4 ? kSlices : 4;
  uint32_t largest[2] = {};
#pragma unroll
  for (int i = 0; i < kSlices; ++i) {
    const uint4 slice = queries.get(i);
    largest[0] = larger_magnitudes(larger_magnitudes(largest[0], slice.x), slice.z);
    largest[1] = larger_magnitudes(larger_magnitudes(largest[1], slice.y), slice.w);
  }
  constexpr int kGrowth = kRotated ? 3 : 0;  // bits, that rotating can add to the largest value
#pragma unroll
  for (int half = 0; half < 2; ++half)
    units[half] = float16_unit_or_one<kGrowth>(row_magnitude<T>(largest[half]));

  constexpr int kUnroll = kSlices <= 8 ? 2 : 1;  // as far as they may be held in registers
#pragma unroll kUnroll
  for (int first = 0; first < kSlices; first += kAtOnce) {
    uint4 some[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) some[i] = queries.get(first + i);
    if constexpr (kRotated) {
      rotate_queries<T, Shared::Format::kStoredKeyBits>(a, some, units);
    } else {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        some[i] = {to_float16(some[i].x, units[0]), to_float16(some[i].y, units[1]),
                   to_float16(some[i].z, units[0]), to_float16(some[i].w, units[1])};
      }
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) queries.set(first + i, some[i]);
  }
}

}  // namespace fd::cuda
