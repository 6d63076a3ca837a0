// Reading a plan inside the attention kernels.
#pragma once

#include "cuda/attention/plan.h"
#include "cuda/numeric.cuh"

namespace fd::cuda {

// Reads past L1, which may hold what the address held before the previous kernel ended.
template <typename T>
__device__ inline T load_fresh(const T* address) {
  struct Words {
    int4 at[sizeof(T) / 16];
  } words;
#pragma unroll
  for (int i = 0; i < sizeof(T) / 16; ++i) {
    int4& w = words.at[i];
    asm volatile("ld.global.cg.v4.s32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w.x), "=r"(w.y), "=r"(w.z), "=r"(w.w)
                 : "l"(reinterpret_cast<const int4*>(address) + i)
                 : "memory");
  }
  return bits_as<T>(words);
}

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
      if (moved || grown) a.fault->raise(FaultKind::kStalePlan, seq);
    }
  }
  return true;
}

// The steps of kStep keys, at multiples of kStep, that cover a piece. One without keys takes one.
template <int kStep>
struct Steps {
  int first_key, count;

  __device__ explicit Steps(const Piece& piece)
      : first_key(piece.kv_begin / kStep * kStep),
        count(max(1, ceil_div(piece.kv_end - first_key, kStep))) {}

  __device__ int key(int step) const { return first_key + step * kStep; }
};

// Where a row of a piece lies in q and out.
struct Query {
  int token, head;

  __device__ Query(const AttentionArgs& a, const Piece& piece, int row) {
    const uint32_t packed = piece.row_begin + row, offset = packed / a.group;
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
