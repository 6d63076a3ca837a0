// Reading a plan inside the attention kernels.
#pragma once

#include "cuda/attention/common/plan.h"
#include "cuda/numeric.cuh"

namespace fd::cuda {

// Tells the compiler that the whole warp holds this value, which spares it the code for lanes that
// part ways.
template <typename T>
__device__ inline T uniform(T value) {
  int words[sizeof(T) / 4];
  memcpy(words, &value, sizeof value);
#pragma unroll
  for (int i = 0; i < sizeof(T) / 4; ++i) words[i] = __shfl_sync(kAllLanes, words[i], 0);
  memcpy(&value, words, sizeof value);
  return value;
}

// A part of the plan on its way from memory, a word in each lane. It arrives `uniform`.
// kEarly: the previous kernel may still write it, so it must not stay in L1.
template <typename T, bool kEarly = false>
class Coming {
 public:
  // With a negative index every field is -1.
  __device__ Coming(const T* array, int index) {
    const int* word = reinterpret_cast<const int*>(array + index) + lane_id() % kWords;
    if (index >= 0) word_ = kEarly ? __ldcg(word) : *word;
  }

  __device__ T get() const {
    int words[kWords];
#pragma unroll
    for (int i = 0; i < kWords; ++i) words[i] = __shfl_sync(kAllLanes, word_, i);
    return bits_as<T>(words);
  }

 private:
  static constexpr int kWords = sizeof(T) / 4;
  static_assert(kWords <= 32);
  int word_ = -1;
};

// Whether the plan can be followed. One that was made for other lengths still can: its pieces stay
// inside the tensors. The last block, which has the least to do, reports it.
__device__ inline bool accept_plan(const AttentionArgs& a, const PlanHeader& header) {
  if (header.signature != a.schedule.signature) {
    if (threadIdx.x == 0) a.fault->raise(FaultKind::kForeignPlan);
    return false;
  }
  if (blockIdx.x == gridDim.x - 1) {
    for (int seq = threadIdx.x; seq < a.sequences.num_seqs; seq += blockDim.x) {
      const bool moved = a.cu_seqlens_q && a.cu_seqlens_q[seq + 1] != a.view.q_offsets[seq];
      const bool grown = a.sequences.seq_lens[seq] != a.view.seq_lens[seq];
      const bool remapped = header.num_shared > 0 && *table_row(a, seq) != a.view.first_blocks[seq];
      if (moved || grown || remapped) a.fault->raise(FaultKind::kStalePlan, seq);
    }
    __syncwarp();
  }
  return true;
}

// The steps of kStep keys, from a multiple of `alignment` on, that cover a piece. One without keys
// takes one.
template <int kStep>
struct Steps {
  int first_key, count;

  __device__ explicit Steps(const Piece& piece, int alignment = kStep)
      : first_key(piece.kv_begin & -alignment),
        count(max(1u, ceil_div(uint32_t(piece.kv_end - first_key), kStep))) {}

  __device__ int key(int step) const { return first_key + step * kStep; }
};

// Where a row of a piece lies in q and out.
struct Query {
  int token, head;

  __device__ Query(const AttentionArgs& a, const Piece& piece, int row) {
    const uint32_t packed = piece.row_begin + row, offset = packed / a.by_group;
    token = piece.q_begin + offset;
    if (piece.is_shared_prefix()) token = a.view.shared_tokens[token];
    head = piece.kv_head * a.group + (packed - offset * a.group);
  }

  template <typename T>
  __device__ T* in(const FdHeads& heads) const {
    return static_cast<T*>(heads.data) + token * heads.token_stride + head * heads.head_stride;
  }
};

// A warp holds 16 rows from `first_row` on, and each lane two of them: `half` is 0 or 1.
__device__ inline int lane_row(int first_row, int half) {
  return first_row + lane_id() / 4 + 8 * half;
}

}  // namespace fd::cuda
