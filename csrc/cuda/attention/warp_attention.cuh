// One warp's attention with mma instructions: 16 rows of queries, in registers, over stages of the
// cache in shared memory.
#pragma once

#include "cuda/attention/pages.cuh"
#include "cuda/attention/softmax.cuh"
#include "cuda/ptx/mma.cuh"

namespace fd::cuda {

// The warp sums kTiles * 8 columns of V, from tile `first_tile` on.
//
// FP8 codes become float16 in registers. Scales multiply scores and probabilities, not elements.
// ldmatrix deals out bytes in fours, so a lane gets columns 4t to 4t + 3 of every 16: Q is loaded
// in that order, and the sums come out in it.
template <typename T, int kHeadDim, bool kFp8, typename Stage, int kTiles>
class WarpAttention {
 public:
  Softmax softmax;
  float values[kTiles][4] = {};

  __device__ WarpAttention(const AttentionArgs& a, const Piece& piece, int first_row,
                           int first_tile)
      : a_(a), logits_(a, piece, first_row), first_tile_(first_tile) {
#pragma unroll
    for (int half = 0; half < 2; ++half) load_query(piece, lane_row(first_row, half), half);
  }

  // Call once before attending. Apart from the constructor, so that Q's loads are not waited for
  // until the first stages are on their way.
  __device__ void prepare() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      factor_[half] = a_.scale * kLog2E;
      if constexpr (!std::is_same_v<Operand, T>) factor_[half] *= convert_query(half);
    }
  }

  // Attends to kKeys keys from row `first` of the stage on; the first is at position `key`.
  template <int kKeys>
  __device__ void attend(const char* stage, int first, int key) {
    float scores[kKeys / 8][4] = {};
    multiply_keys(scores, shared_address(stage), first);
    float factor[2] = {factor_[0], factor_[1]}, decay[2];
    if constexpr (kFp8) {
      for_each_scale<kKeys>(stage + Stage::kKScales, first, [&](int j, int i, float scale) {
        scores[j][i] *= scale;
        scores[j][i + 2] *= scale;
      });
    }
    logits_.transform(scores, factor, key);
    if constexpr (kFp8) {
      // V's scale joins the logit, so probability * scale peaks at the top of float16's range
      // whatever the scales are. The sum of probabilities divides it out again.
      float inverse[kKeys / 8][2];
      for_each_scale<kKeys>(stage + Stage::kVScales, first, [&](int j, int i, float scale) {
        scale = fmaxf(scale, 0x1p-90f);
        inverse[j][i] = fast_reciprocal(scale);
        scores[j][i] = fmaf(scores[j][i], factor[0], fast_log2(scale));
        scores[j][i + 2] = fmaf(scores[j][i + 2], factor[1], fast_log2(scale));
      });
      logits_.mask(scores, key);
      softmax.advance<Operand>(scores, {1.f, 1.f}, decay);
      for_each(scores, [&](float& p, int half, int column) {
        softmax.sum[half] = fmaf(p, inverse[column / 8][column % 2], softmax.sum[half]);
      });
    } else {
      logits_.mask(scores, key);
      softmax.advance<Operand>(scores, factor, decay);
      softmax.add(scores);
    }
    rescale(values, decay);
    multiply_values(scores, shared_address(stage + Stage::kV), first);
  }

  // Call once after attending: puts FP8's columns in the order that Result expects.
  __device__ void conclude() {
    if constexpr (kFp8) {
#pragma unroll
      for (int j = 0; j < kTiles; j += 2) {
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
          const float second = values[j + 1][i];
          values[j + 1][i] = values[j][i + 1];
          values[j][i + 1] = second;
        }
      }
    }
  }

 private:
  using Operand = std::conditional_t<kFp8, fp16, T>;
  using Layout = typename Stage::Layout;
  static constexpr int kSlices = kHeadDim / 16;

  __device__ uint32_t& low(int slice, int half) { return half ? q_[slice].y : q_[slice].x; }
  __device__ uint32_t& high(int slice, int half) { return half ? q_[slice].w : q_[slice].z; }

  __device__ void load_query(const Piece& piece, int row, int half) {
    const T* q = Query(a_, piece, min(row, piece.num_rows - 1)).in<T>(a_.q);
    const auto* pairs = reinterpret_cast<const uint32_t*>(q) + lane_id() % 4 * (kFp8 ? 2 : 1);
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      if constexpr (kFp8) {
        const uint2 four = *reinterpret_cast<const uint2*>(pairs + 8 * slice);
        low(slice, half) = four.x;
        high(slice, half) = four.y;
      } else {
        low(slice, half) = pairs[8 * slice];
        high(slice, half) = pairs[8 * slice + 4];
      }
    }
  }

  // Moves a bfloat16 row into float16's range, and returns the unit that it is then in.
  __device__ float convert_query(int half) {
    uint32_t largest = 0;
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      largest = larger_magnitudes(larger_magnitudes(largest, low(slice, half)), high(slice, half));
    }
    const float unit = float16_unit(largest);
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      low(slice, half) = to_float16(low(slice, half), unit);
      high(slice, half) = to_float16(high(slice, half), unit);
    }
    return unit;
  }

  template <int kKeys, typename Visit>
  __device__ void for_each_scale(const char* scales, int first, Visit visit) const {
    float2 pairs[kKeys / 8];
#pragma unroll
    for (int j = 0; j < kKeys / 8; ++j) {
      pairs[j] = Stage::scale_pair(a_.cache, scales, lane_key(first) + 8 * j);
    }
#pragma unroll
    for (int j = 0; j < kKeys / 8; ++j) {
      visit(j, 0, pairs[j].x);
      visit(j, 1, pairs[j].y);
    }
  }

  // Where this lane points ldmatrix for 16 keys by two chunks. The matrices come as (first keys,
  // first chunk), (last keys, first chunk), and the same for the second chunk.
  __device__ static uint32_t matrix_address(uint32_t tile, int first, int chunk) {
    return tile + Layout::offset(lane_id() % 16, chunk + lane_id() / 16) + Layout::offset(first, 0);
  }

  template <int kKeyTiles>
  __device__ void multiply_keys(float (&scores)[kKeyTiles][4], uint32_t keys, int first) const {
#pragma unroll
    for (int chunk = 0; chunk < Layout::kChunks; chunk += 2) {
#pragma unroll
      for (int j = 0; j < kKeyTiles; j += 2) {
        const uint4 k = load_matrices(matrix_address(keys, first + 8 * j, chunk));
        if constexpr (kFp8) {
          const uint2 a = widen_fp8(k.x), b = widen_fp8(k.y), c = widen_fp8(k.z),
                      d = widen_fp8(k.w);
          mma<Operand>(scores[j], q_[chunk], a.x, a.y);
          mma<Operand>(scores[j + 1], q_[chunk], b.x, b.y);
          mma<Operand>(scores[j], q_[chunk + 1], c.x, c.y);
          mma<Operand>(scores[j + 1], q_[chunk + 1], d.x, d.y);
        } else {
          mma<Operand>(scores[j], q_[chunk / 2], k.x, k.z);
          mma<Operand>(scores[j + 1], q_[chunk / 2], k.y, k.w);
        }
      }
    }
  }

  template <int kKeyTiles>
  __device__ void multiply_values(const float (&probabilities)[kKeyTiles][4], uint32_t tile,
                                  int first) {
    constexpr int kTilesPerChunk = kFp8 ? 2 : 1;
#pragma unroll
    for (int k = 0; k < kKeyTiles; k += 2) {
      const uint4 p = as_operand<Operand>(probabilities[k], probabilities[k + 1]);
#pragma unroll
      for (int j = 0; j < kTiles; j += 2 * kTilesPerChunk) {
        const uint4 v = load_matrices_transposed(
            matrix_address(tile, first + 8 * k, (first_tile_ + j) / kTilesPerChunk));
        if constexpr (kFp8) {
          // A register holds two columns of two keys: regroup it by column.
          const auto columns = [](uint32_t codes) {
            return widen_fp8(__byte_perm(codes, 0, 0x3120));
          };
          const uint2 a = columns(v.x), b = columns(v.y), c = columns(v.z), d = columns(v.w);
          mma<Operand>(values[j], p, a.x, b.x);
          mma<Operand>(values[j + 1], p, a.y, b.y);
          mma<Operand>(values[j + 2], p, c.x, d.x);
          mma<Operand>(values[j + 3], p, c.y, d.y);
        } else {
          mma<Operand>(values[j], p, v.x, v.y);
          mma<Operand>(values[j + 1], p, v.z, v.w);
        }
      }
    }
  }

  const AttentionArgs& a_;
  const Logits logits_;
  int first_tile_;
  uint4 q_[kSlices];
  float factor_[2];
};

}  // namespace fd::cuda
