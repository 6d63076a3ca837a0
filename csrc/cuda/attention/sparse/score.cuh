// The indexer's scores. Keys are the tensor cores' left operand, and a token's heads the right one.
#pragma once

#include "cuda/attention/common/pages.cuh"
#include "cuda/attention/sparse/selection.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace fd::cuda {

constexpr int kScoreWarps = 4, kScoreBlocksPerSm = 4;
constexpr int kScoreKeys = kScoreWarps * kGroupKeys;  // that a block scores at a time
constexpr int kFewestSplitKeys = 4 * kScoreKeys;      // that are worth a block's set-up
constexpr int kIndexDim = 128, kIndexSlices = kIndexDim / 16;

// The key of a group whose score this lane gets.
__device__ inline int own_key() { return lane_id() % 4 * 8 + lane_id() / 4; }

// One warp's groups of keys, `stride` apart. Each of a group's two runs is copied to shared memory
// as soon as its place is free, and its block's id is looked up a group before that.
template <typename T, typename Format>
class KeyStream {
  using Layout = Swizzled<kRunTokens, Format::bytes_of(false, kIndexDim)>;

 public:
  using Buffer = char[2][Layout::kBytes];

  __device__ KeyStream(const SelectArgs& a, const Candidates& keys, Buffer& buffer, int first,
                       int stride)
      : a_(a),
        keys_(keys),
        buffer_(shared_address(buffer)),
        stride_(stride),
        key_(first + own_key()) {
    look_up();
    advance();
    fetch(0), fetch(1);
  }

  // Turns to the next group, and returns the scale of this lane's key in it: NaN if it has none.
  __device__ float next_group() {
    const float scale = Format::kQuantized ? scale_from_bits<T>(a_.cache, scale_bits_) : 1.f;
    const bool exists = row_.block >= 0;
    advance();
    return exists ? scale : NAN;
  }

  // A run of the group, as left operands. Of codes, a lane gets four neighbouring columns of each.
  __device__ void take(int run, uint4 (&operands)[kIndexSlices]) {
    wait_for_copies<1>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < Layout::kChunks / 2; ++i) {
      const uint4 k = load_matrices(buffer_ + run * Layout::kBytes +
                                    Layout::offset(lane_id() % 16, 2 * i + lane_id() / 16));
      if constexpr (Format::kQuantized) {
        operands[2 * i] = widen(k.x, k.y), operands[2 * i + 1] = widen(k.z, k.w);
      } else {
        operands[i] = k;
      }
    }
    __syncwarp();
    fetch(run);
  }

 private:
  __device__ static uint4 widen(uint32_t first_row, uint32_t second_row) {
    const Pairs<8> first = Format::Key::widen(first_row), second = Format::Key::widen(second_row);
    return {first.at[0], second.at[0], first.at[1], second.at[1]};
  }

  __device__ void look_up() {
    if (key_ < keys_.count) entry_ = keys_.table_entry(key_);
  }

  __device__ void advance() {
    const bool exists = key_ < keys_.count && keys_.is_block(entry_);
    row_ = {exists ? entry_ : -1, 0, uint32_t(key_ % a_.by_block)};
    if (Format::kQuantized && exists)
      scale_bits_ = load_scale_bits(a_.cache, row_.in(a_.cache.k_scale));
    key_ += stride_;
    look_up();
  }

  template <Reuse kReuse>
  __device__ void copy(int run, const Run& keys) const {
    copy_run<Layout, kRunTokens, kReuse, 0>(buffer_ + run * Layout::kBytes, 0, a_.cache.k,
                                            lane_start<Layout>(a_.cache.k, 0), keys);
  }

  // Lanes 0 and 2 have the runs' first keys.
  __device__ void fetch(int run) const {
    const int block = __shfl_sync(kAllLanes, row_.block, 2 * run);
    const uint32_t token = __shfl_sync(kAllLanes, row_.token, 2 * run);
    if (block >= 0) {
      const Run whole{block, 0, token << 16 | 0xffff};
      a_.keys_read_once ? copy<Reuse::kOnce>(run, whole) : copy<Reuse::kShared>(run, whole);
    }
    commit_copies();
  }

  const SelectArgs& a_;
  const Candidates& keys_;
  uint32_t buffer_;
  int stride_;
  Row row_;  // of this lane's key in the group that is under way; no block if it has none
  uint32_t scale_bits_ = 0;
  int key_, entry_ = 0;  // and in the group after that
};

// Up to kHeads heads of a token, as right operands. kTogether: the four warps multiply as a
// warpgroup (sm_90a).
template <typename T, typename Format, int kHeads, bool kTogether>
class IndexHeads {
 public:
  // The whole block calls it. Heads are taken kAtOnce at a time, and missing ones have no weight.
  __device__ void load(const SelectArgs& a, int token) {
    for (int head = threadIdx.x / 4; head < ceil_div(a.num_heads, kAtOnce) * kAtOnce;
         head += 8 * kScoreWarps) {
      load_head(a, token, head);
    }
    if constexpr (kTogether) fence_async_proxy();
    __syncthreads();
  }

  // This lane's part of the scores of its two rows of `keys`.
  __device__ float2 score(const uint4 (&keys)[kIndexSlices], int num_heads) const {
    float sums[2] = {};
#pragma unroll 1
    for (int first = 0; first < (kHeads == kAtOnce ? kHeads : num_heads); first += kAtOnce) {
      float dots[kAtOnce / 8][4];
      multiply(dots, keys, shared_address(columns_) + Layout::offset(first, 0));
#pragma unroll
      for (int j = 0; j < kAtOnce / 8; ++j) {
        const float2 weight =
            reinterpret_cast<const float2*>(weights_ + first + 8 * j)[lane_id() % 4];
#pragma unroll
        for (int i = 0; i < 4; ++i)
          sums[i / 2] = fmaf(i % 2 ? weight.y : weight.x, max_or_nan(dots[j][i], 0.f), sums[i / 2]);
      }
    }
    return {sums[0], sums[1]};
  }

 private:
  using Operand = std::conditional_t<Format::kQuantized, fp16, T>;
  using Layout = Swizzled<kHeads, 2 * kIndexDim>;
  static constexpr int kAtOnce = kTogether ? 64 : 32;

  // By a quad, in the keys' order of columns. A head's unit is positive, so it passes through the
  // ReLU into its weight.
  __device__ void load_head(const SelectArgs& a, int token, int head) {
    uint32_t pairs[2 * kIndexSlices] = {};
    float weight = 0.f;
    if (head < a.num_heads) {
      const T* q =
          static_cast<const T*>(a.q.data) + token * a.q.token_stride + head * a.q.head_stride;
#pragma unroll
      for (int i = 0; i < 2 * kIndexSlices; ++i) {
        const int t = lane_id() % 4,
                  pair = Format::kQuantized ? i / 2 * 8 + 2 * t + i % 2 : 4 * i + t;
        pairs[i] = reinterpret_cast<const uint32_t*>(q)[pair];
      }
      const int64_t index = token * a.weights_stride + head;
      weight = a.weights_dtype == FD_FLOAT32 ? static_cast<const float*>(a.weights)[index]
                                             : float(static_cast<const T*>(a.weights)[index]);
    }
    if constexpr (!std::is_same_v<Operand, T>) weight *= convert_to_float16(pairs);
    weights_[head] = weight;
#pragma unroll
    for (int i = 0; i < 2 * kIndexSlices; ++i)
      reinterpret_cast<uint32_t*>(columns_ + Layout::offset(head, i))[lane_id() % 4] = pairs[i];
  }

  __device__ static void multiply(float (&dots)[kAtOnce / 8][4], const uint4 (&keys)[kIndexSlices],
                                  uint32_t heads) {
    if constexpr (kTogether) {
      const Descriptor b(heads, Layout::kPanelBytes);
      begin_wgmma();
      wgmma<Operand, 0, kAtOnce / 8, /*kTransposed=*/true, /*kAdd=*/false>(dots, keys[0],
                                                                           b.slice(0));
#pragma unroll
      for (int i = 1; i < kIndexSlices; ++i)
        wgmma<Operand, 0, kAtOnce / 8, /*kTransposed=*/true>(dots, keys[i], b.slice(i));
      commit_wgmma();
      wait_for_wgmma(dots);
    } else {
      memset(dots, 0, sizeof dots);
#pragma unroll
      for (int i = 0; i < kIndexSlices; i += 2) {
#pragma unroll
        for (int j = 0; j < kAtOnce / 8; ++j) {
          const uint4 b =
              load_matrices(heads + Layout::offset(8 * j + lane_id() % 8, 2 * i + lane_id() / 8));
          mma<Operand>(dots[j], keys[i], b.x, b.y);
          mma<Operand>(dots[j], keys[i + 1], b.z, b.w);
        }
      }
    }
  }

  char columns_[Layout::kBytes];
  alignas(16) float weights_[kHeads];
};

template <typename T, typename Format, int kHeads, bool kTogether = false>
struct ScoreShared {
  typename KeyStream<T, Format>::Buffer keys[kScoreWarps];
  IndexHeads<T, Format, kHeads, kTogether> heads;
};

template <typename T, typename Format, int kHeads, bool kHopper>
__global__ void __launch_bounds__(32 * kScoreWarps, kScoreBlocksPerSm)
    score_kernel(const __grid_constant__ SelectArgs a) {
  extern __shared__ __align__(1024) char memory[];
  auto& [buffers, heads] =
      *reinterpret_cast<ScoreShared<T, Format, kHeads, kHopper && kHasWgmma>*>(memory);
  wait_for_predecessor();
  let_successor_start();
  const int row = blockIdx.x % a.tokens_in_round, split = blockIdx.x / a.tokens_in_round;
  const Candidates keys(a, a.first_token + row);
  const int count = uniform(keys.count), own_start = warp_id() * kGroupKeys;
  const int splits = min(a.splits, ceil_div(count, kFewestSplitKeys));
  if (count <= a.top_k || split >= splits) return;
  const int start = split * kScoreKeys, stride = splits * kScoreKeys;
  KeyStream<T, Format> stream(a, keys, buffers[warp_id()], start + own_start, stride);
  heads.load(a, a.first_token + row);
  uint32_t* ranks = a.ranks + int64_t{a.row_ranks} * row;
  for (int first = start; first < count; first += stride) {
    const float scale = stream.next_group();
    float score;
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      uint4 operands[kIndexSlices];
      stream.take(run, operands);
      const float2 parts = heads.score(operands, a.num_heads);
      const float low = quad_sum(parts.x), high = quad_sum(parts.y);
      if (own_key() / 16 == run) score = own_key() / 8 % 2 ? high : low;
    }
    const int key = first + own_start + own_key();
    ranks[place_of_rank(key / kGroupKeys, own_key())] = key < count ? rank_of(score * scale) : 0;
  }
}

}  // namespace fd::cuda
