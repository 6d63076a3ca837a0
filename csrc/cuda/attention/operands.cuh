// What a warp of the mma kernel keeps in registers: its queries, and a step's FP8 scales.
#pragma once

#include "cuda/attention/softmax.cuh"

namespace fd::cuda {

// 16 rows of Q as left operands, kSlices slices of 16 columns from `first_slice` on. Slices past
// the end of a head are zero.
//
// With FP8 they are float16, each row in multiples of its `unit`. ldmatrix deals out bytes in
// fours, so a lane gets columns 4t to 4t + 3 of every 16 of K, and takes the same ones of Q.
template <typename T, int kHeadDim, bool kFp8, int kSlices>
class Queries {
 public:
  uint4 slices[kSlices] = {};
  float unit[2] = {1.f, 1.f};

  __device__ Queries(const AttentionArgs& a, const Piece& piece, int first_row, int first_slice) {
    const bool both_halves = piece.num_rows > first_row + 8;
    load(a, piece, lane_row(first_row, 0), first_slice, 0);
    if (both_halves) load(a, piece, lane_row(first_row, 1), first_slice, 1);
    if constexpr (kFp8 && std::is_same_v<T, bf16>) {
      convert(0);
      if (both_halves) convert(1);
    }
  }

 private:
  __device__ uint32_t& low(int slice, int half) { return half ? slices[slice].y : slices[slice].x; }
  __device__ uint32_t& high(int slice, int half) {
    return half ? slices[slice].w : slices[slice].z;
  }

  __device__ void load(const AttentionArgs& a, const Piece& piece, int row, int first_slice,
                       int half) {
    const T* q = Query(a, piece, min(row, piece.num_rows - 1)).in<T>(a.q) + 16 * first_slice;
    const auto* pairs = reinterpret_cast<const uint32_t*>(q) + lane_id() % 4 * (kFp8 ? 2 : 1);
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      if (kHeadDim / 16 % kSlices && first_slice + slice >= kHeadDim / 16) break;
      const uint2 four = kFp8 ? *reinterpret_cast<const uint2*>(pairs + 8 * slice)
                              : uint2{pairs[8 * slice], pairs[8 * slice + 4]};
      low(slice, half) = four.x;
      high(slice, half) = four.y;
    }
  }

  __device__ void convert(int half) {
    uint32_t largest = 0;
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      largest = larger_magnitudes(larger_magnitudes(largest, low(slice, half)), high(slice, half));
    }
    unit[half] = float16_unit(largest);
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      low(slice, half) = to_float16(low(slice, half), unit[half]);
      high(slice, half) = to_float16(high(slice, half), unit[half]);
    }
  }
};

// The FP8 scales of this lane's columns, among kKeys keys from row `first` of a stage on.
template <typename T, typename Stage, int kKeys>
class StageScales {
 public:
  __device__ StageScales(const FdCache& cache, const char* stage, int first) {
    const auto load = [&](float2(&pairs)[kKeys / 8], const char* scales) {
#pragma unroll
      for (int j = 0; j < kKeys / 8; ++j) {
        const int i = lane_key(first) / 2 + 4 * j;
        pairs[j] = cache.scale_dtype == FD_FLOAT32
                       ? reinterpret_cast<const float2*>(scales)[i]
                       : unpack<T>(reinterpret_cast<const uint32_t*>(scales)[i]);
      }
    };
    load(keys_, stage + Stage::kKScales);
    load(values_, stage + Stage::kVScales);
  }

  __device__ float key(int column) const { return pick(keys_, column); }
  __device__ float log_value(int column) const { return ValueScale::of(pick(values_, column)).log; }
  __device__ float inverse_value(int column) const {
    return ValueScale::of(pick(values_, column)).inverse;
  }

 private:
  __device__ static float pick(const float2 (&pairs)[kKeys / 8], int column) {
    return column % 2 ? pairs[column / 8].y : pairs[column / 8].x;
  }

  float2 keys_[kKeys / 8], values_[kKeys / 8];
};

}  // namespace fd::cuda
