// One warp's attention with mma instructions: 16 rows of queries, in registers, over stages of the
// cache in shared memory.
#pragma once

#include "cuda/attention/sm80/operands.cuh"
#include "cuda/attention/sm80/stage.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace fd::cuda {

// The warp sums kTiles * 8 columns of V, from tile `first_tile` on. Codes become float16 in
// registers. With codes and a kHalves of 1 it has only eight rows, which halves the softmax.
//
// The queries of huge heads would fill a warp's registers. So each of the four warps, which share
// their keys, multiplies a quarter of the columns, and they add up their scores in shared memory.
template <typename T, int kHeadDim, typename Format, typename Stage, int kKeys, int kTiles,
          int kHalves = 2>
class WarpAttention {
 public:
  static constexpr bool kQuantized = Format::kQuantized;
  static constexpr bool kSharesScores = is_huge(kHeadDim);
  static constexpr int kTilesPerChunk = 16 / Format::Value::kBits;
  using SharedScores = float4[kLoadingWarps][Stage::kKeys / 8][32];

  Softmax softmax;
  float values[kTiles][4] = {};

  __device__ WarpAttention(const AttentionArgs& a, const Piece& piece, int first_row,
                           int first_tile, bool usual, SharedScores* shared_scores = nullptr)
      : a_(a),
        logits_(a, piece, first_row, usual),
        first_tile_(first_tile),
        shared_scores_(shared_scores),
        queries_(a, piece, first_row, first_slice()) {
    for (int of_v : {0, 1})
      scale_offsets_[of_v] = Stage::scale_offset(a, of_v, piece.kv_head, lane_id() % kKeys);
    for (int half : {0, 1})
      factor_[half] =
          a.scale * (kLog2E * Format::Key::kUnit) * (kSharesScores ? 1.f : queries_.unit[half]);
  }

  __device__ auto rescaler() {
    return [this](const float (&decay)[2]) { rescale(values, decay); };
  }

  // Attends to kKeys keys from row `first` of the stage on; the first is at position `key`.
  __device__ void attend(const char* stage, int first, int key) {
    float scores[kKeys / 8][4] = {};
    if constexpr (kQuantized) {
      const StageScales<T, Stage, kKeys> scales(a_, stage, first, scale_offsets_);
      multiply_keys(scores, shared_address(stage), first);
      float kept[kKeys / 8][2 * kHalves];
      copy_rows(kept, scores);
      weigh_codes(kept, factor_, logits_, key, softmax, scales, rescaler());
      scales.apply_signs(kept);
      copy_rows(scores, kept);
    } else {
      multiply_keys(scores, shared_address(stage), first);
      weigh<T>(scores, factor_, logits_, key, softmax, rescaler());
    }
    multiply_values(scores, shared_address(stage + Stage::kV), first);
  }

  // The same for a whole stage of a 16-bit cache, by the four warps as a warpgroup (sm_90a).
  __device__ void attend_together(const char* stage, int key) {
    constexpr int kPanelBytes = KLayout::kPanelBytes;
    const Descriptor k(shared_address(stage), kPanelBytes),
        v(shared_address(stage + Stage::kV), kPanelBytes);
    float scores[Stage::kKeys / 8][4] = {};
    pin(scores);
    begin_wgmma();
#pragma unroll
    for (int i = 0; i < kSlices; ++i) {
      wgmma<T, 0, Stage::kKeys / 8, /*kTransposed=*/true>(scores, queries_.slices[i], k.slice(i));
    }
    commit_wgmma();
    wait_for_wgmma(scores);
    weigh<T>(scores, factor_, logits_, key, softmax, rescaler());
    uint4 probabilities[Stage::kKeys / 16];
    to_operands<T>(scores, probabilities);
    issue_product<T>(values, probabilities, v);
    wait_for_wgmma(values);
  }

  // Call once after attending. A lane then holds neighbouring columns in kTilesPerChunk tiles,
  // which until now took the columns of a chunk of codes in turn.
  __device__ void conclude() {
    constexpr int kCount = kTilesPerChunk;
#pragma unroll
    for (int j = 0; j < kTiles; j += kCount) {
      float summed[kCount][4];
#pragma unroll
      for (int n = 0; n < 4 * kCount; ++n) summed[n / 4][n % 4] = values[j + n / 4][n % 4];
#pragma unroll
      for (int n = 0; n < 4 * kCount; ++n) {
        const int half = n / (2 * kCount), column = n % (2 * kCount);
        values[j + column / 2][2 * half + column % 2] =
            summed[column % kCount][2 * half + column / kCount];
      }
    }
    if constexpr (Format::kRotated)
      restore_values<T, kCount, kHalves>(a_, values, softmax, Format::Value::kUnit);
  }

 private:
  using Operand = std::conditional_t<kQuantized, fp16, T>;
  using KLayout = typename Stage::KLayout;
  using VLayout = typename Stage::VLayout;
  static constexpr int kSlicesPerLoad = 16 / Format::Key::kBits;  // of ldmatrix
  // A warp has whole loads, and whole runs of the rotation.
  static constexpr int kSliceUnit = Format::kRotated ? kLongestRun / 16 : kSlicesPerLoad;
  static constexpr int kSlices =
      ceil_div(kHeadDim / 16, (kSharesScores ? kLoadingWarps : 1) * kSliceUnit) * kSliceUnit;

  static_assert(kQuantized || kHalves == 2);

  // Rows that `from` lacks become zero.
  template <int kKeyTiles, int kTo, int kFrom>
  __device__ static void copy_rows(float (&to)[kKeyTiles][kTo],
                                   const float (&from)[kKeyTiles][kFrom]) {
#pragma unroll
    for (int n = 0; n < kKeyTiles * kTo; ++n)
      to[n / kTo][n % kTo] = n % kTo < kFrom ? from[n / kTo][n % kTo % kFrom] : 0.f;
  }

  __device__ static uint4 needed(const uint4& a) { return kHalves == 1 ? first_rows(a) : a; }

  // In the order that costs least, which the queries share.
  using KeyPairs = Pairs<Format::Key::kBits>;
  __device__ static KeyPairs widen_key(uint32_t codes) {
    if constexpr (Format::Key::kBits == 4) {
      return Format::Key::widen_across(codes);
    } else {
      return Format::Key::widen(codes);
    }
  }

  __device__ int own_quarter() const { return first_tile_ / kTiles; }
  __device__ int first_slice() const { return kSharesScores ? own_quarter() * kSlices : 0; }

  // Where this lane points ldmatrix for 16 keys by two chunks. The matrices come as (first keys,
  // first chunk), (last keys, first chunk), and the same for the second chunk.
  template <typename Layout>
  __device__ static uint32_t matrix_address(uint32_t tile, int first, int chunk) {
    return tile + Layout::offset(lane_id() % 16, chunk + lane_id() / 16) + Layout::offset(first, 0);
  }

  template <int kKeyTiles>
  __device__ void multiply_keys(float (&scores)[kKeyTiles][4], uint32_t keys, int first) const {
#pragma unroll
    for (int i = 0; i < kSlices; i += kSlicesPerLoad) {
      const int chunk = min((first_slice() + i) * 2 / kSlicesPerLoad, KLayout::kChunks - 2);
      uint4 q[kSlicesPerLoad];
#pragma unroll
      for (int n = 0; n < kSlicesPerLoad; ++n) q[n] = needed(queries_.slices[i + n]);
#pragma unroll
      for (int j = 0; j < kKeyTiles; j += 2) {
        const uint4 k = load_matrices(matrix_address<KLayout>(keys, first + 8 * j, chunk));
        if constexpr (kQuantized) {
          constexpr int kPerChunk = kSlicesPerLoad / 2;
          const KeyPairs keys[] = {widen_key(k.x), widen_key(k.y), widen_key(k.z), widen_key(k.w)};
#pragma unroll
          for (int n = 0; n < 2 * kSlicesPerLoad; ++n) {
            const int slice = n / 2, tile = n % 2, pair = slice % kPerChunk * 2;
            const KeyPairs& b = keys[slice / kPerChunk * 2 + tile];
            mma<Operand>(scores[j + tile], q[slice], b.at[pair], b.at[pair + 1]);
          }
        } else {
          mma<Operand>(scores[j], q[0], k.x, k.z);
          mma<Operand>(scores[j + 1], q[0], k.y, k.w);
        }
      }
    }
    if constexpr (kSharesScores) add_up(scores);
  }

  // The ring's barrier between two steps keeps their scores apart.
  template <int kKeyTiles>
  __device__ void add_up(float (&scores)[kKeyTiles][4]) const {
    for_each(scores, [&](float& s, int half, int) { s *= queries_.unit[half]; });
#pragma unroll
    for (int j = 0; j < kKeyTiles; ++j)
      (*shared_scores_)[own_quarter()][j][lane_id()] = bits_as<float4>(scores[j]);
    __syncthreads();
    for_each(scores, [](float& s, int, int) { s = 0.f; });
#pragma unroll
    for (int n = 0; n < kLoadingWarps * kKeyTiles; ++n) {
      add_to(scores[n % kKeyTiles], (*shared_scores_)[n / kKeyTiles][n % kKeyTiles][lane_id()]);
    }
  }

  template <int kKeyTiles>
  __device__ void multiply_values(const float (&probabilities)[kKeyTiles][4], uint32_t tile,
                                  int first) {
#pragma unroll
    for (int k = 0; k < kKeyTiles; k += 2) {
      const uint4 p = needed(as_operand<Operand>(probabilities[k], probabilities[k + 1]));
#pragma unroll
      for (int j = 0; j < kTiles; j += 2 * kTilesPerChunk) {
        const uint4 v = load_matrices_transposed(
            matrix_address<VLayout>(tile, first + 8 * k, (first_tile_ + j) / kTilesPerChunk));
        if constexpr (kQuantized) {
          // Each half of a register holds a few columns of one key.
          using Codes = typename Format::Value;
          const Pairs<Codes::kBits> columns[] = {Codes::widen_across(v.x), Codes::widen_across(v.y),
                                                 Codes::widen_across(v.z),
                                                 Codes::widen_across(v.w)};
#pragma unroll
          for (int n = 0; n < 2 * kTilesPerChunk; ++n) {
            const int chunk = n / kTilesPerChunk, i = n % kTilesPerChunk;
            mma<Operand>(values[j + n], p, columns[2 * chunk].at[i], columns[2 * chunk + 1].at[i]);
          }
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
  SharedScores* shared_scores_;
  const Queries<T, Format, kSlices, kHalves> queries_;
  float factor_[2];
  int scale_offsets_[2];
};

}  // namespace fd::cuda
