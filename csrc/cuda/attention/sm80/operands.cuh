// What a warp of the mma kernel keeps in registers: its queries, and a step's scales.
#pragma once

#include "cuda/attention/common/rotated.cuh"
#include "cuda/paged.cuh"

namespace fd::cuda {

// 16 rows of Q as left operands, kSlices slices of 16 columns from `first_slice` on. Columns past
// the end of a head are zero, and so are the last eight rows if kHalves is 1.
//
// With codes they are float16, each row in multiples of its `unit`. ldmatrix deals out bytes in
// fours, so a lane gets four or eight neighbouring columns of K, and takes the same ones of Q.
template <typename T, typename Format, int kSlices, int kHalves>
class Queries {
 public:
  uint4 slices[kSlices] = {};
  float unit[2] = {1.f, 1.f};

  __device__ Queries(const AttentionArgs& a, const Piece& piece, int first_row, int first_slice) {
    const bool both_halves = kHalves == 2 && piece.num_rows > first_row + 8;
    load(a, piece, lane_row(first_row, 0), first_slice, 0);
    if (both_halves) load(a, piece, lane_row(first_row, 1), first_slice, 1);
    if constexpr (Format::kRotated) {
      rotate(a, 0);
      if (kHalves == 2) rotate(a, 1);
    } else if constexpr (kQuantized && std::is_same_v<T, bf16>) {
      convert(0);
      // Even if it is idle: after a branch, every step would regroup the registers.
      if (kHalves == 2) convert(1);
    }
  }

 private:
  static constexpr bool kQuantized = Format::kQuantized;
  static constexpr int kOwn = 32 / Format::Key::kBits;  // neighbouring columns of a lane

  __device__ uint32_t& low(int slice, int half) { return half ? slices[slice].y : slices[slice].x; }
  __device__ uint32_t& high(int slice, int half) {
    return half ? slices[slice].w : slices[slice].z;
  }

  __device__ void load(const AttentionArgs& a, const Piece& piece, int row, int first_slice,
                       int half) {
    const T* q = Query(a, piece, min(row, piece.num_rows - 1)).in<T>(a.q) + 16 * first_slice;
    const auto* pairs = reinterpret_cast<const uint32_t*>(q) + lane_id() % 4 * (kOwn / 2);
    const int columns =
        a.cache.head_dim - 16 * first_slice - (kQuantized ? lane_id() % 4 * kOwn : 0);
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      uint2 four = {};
      if constexpr (kQuantized) {
        const int column = 4 * slice / kOwn * 4 * kOwn + 4 * slice % kOwn;
        if (column < columns) four = *reinterpret_cast<const uint2*>(pairs + column / 2);
      } else {
        if (16 * slice < columns) four.x = pairs[8 * slice];
        if (16 * slice + 8 < columns) four.y = pairs[8 * slice + 4];
      }
      low(slice, half) = four.x;
      high(slice, half) = four.y;
    }
  }

  __device__ void rotate(const AttentionArgs& a, int half) {
    uint32_t pairs[2 * kSlices];
#pragma unroll
    for (int i = 0; i < kSlices; ++i) pairs[2 * i] = low(i, half), pairs[2 * i + 1] = high(i, half);
    unit[half] = rotate_query<T, kOwn>(a, pairs);
#pragma unroll
    for (int i = 0; i < kSlices; ++i) low(i, half) = pairs[2 * i], high(i, half) = pairs[2 * i + 1];
  }

  __device__ void convert(int half) {
    uint32_t largest = 0;
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      largest = larger_magnitudes(larger_magnitudes(largest, low(slice, half)), high(slice, half));
    }
    unit[half] = float16_unit(row_magnitude(largest));
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      low(slice, half) = to_float16(low(slice, half), unit[half]);
      high(slice, half) = to_float16(high(slice, half), unit[half]);
    }
  }
};

// The scales of this lane's columns, among kKeys keys from row `first` of a stage on. Each lane
// prepares one key's. The sign of V's scale, where it has one, travels in its inverse.
template <typename T, typename Stage, int kKeys>
class StageScales {
 public:
  // `offsets` are Stage::scale_offset of the lane's key, for K and for V.
  __device__ StageScales(const AttentionArgs& a, const char* stage, int first,
                         const int (&offsets)[2]) {
    static_assert(kKeys <= 32);
    const auto load = [&](int offset) {
      return load_scale<T>(a.cache, stage + first * a.scale_pitch + offset);
    };
    const float key = load(Stage::kKScales + offsets[0]);
    const float v_scale = load(Stage::kVScales + offsets[1]);
    ValueScale value = ValueScale::of<typename Stage::Format>(size_of(v_scale));
    if (kSigned) value.inverse = copysignf(value.inverse, v_scale);
#pragma unroll
    for (int n = 0; n < kKeys / 4; ++n) {
      const int owner = lane_key(n / 2 * 8 + n % 2);
      keys_[n] = __shfl_sync(kAllLanes, key, owner);
      values_[n] = {__shfl_sync(kAllLanes, value.log, owner),
                    __shfl_sync(kAllLanes, value.inverse, owner)};
    }
  }

  __device__ float key(int column) const { return keys_[place(column)]; }
  __device__ float log_value(int column) const { return values_[place(column)].log; }
  __device__ float inverse_value(int column) const {
    return size_of(values_[place(column)].inverse);
  }

  // Call after `weigh_codes`, which knows only the sizes of V's scales.
  template <int kTiles, int kValues>
  __device__ void apply_signs(float (&probabilities)[kTiles][kValues]) const {
    if (!kSigned) return;
    for_each(probabilities,
             [&](float& p, int, int column) { p = copysignf(p, values_[place(column)].inverse); });
  }

 private:
  static constexpr bool kSigned = Stage::Format::Value::kSignedScale;

  __device__ static float size_of(float scale) { return kSigned ? fabsf(scale) : scale; }
  __device__ static int place(int column) { return column / 8 * 2 + column % 2; }

  float keys_[kKeys / 4];
  ValueScale values_[kKeys / 4];
};

}  // namespace fd::cuda
