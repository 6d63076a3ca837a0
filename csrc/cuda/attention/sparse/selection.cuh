// What the two kernels of select_tokens share.
#pragma once

#include "cuda/attention/planner/tools.cuh"
#include "fd_ops/select_tokens.h"

namespace fd::cuda {

struct SelectArgs : FdSelectTokensParams {
  int first_token, tokens_in_round;
  int capacity;         // the keys that a row of the block table holds
  int splits;           // the most blocks that score one token's keys
  bool keys_read_once;  // they then leave L2 before the ranks do
  int row_ranks;        // capacity, in whole pages of ranks
  uint32_t* ranks;      // [token of the round][row_ranks]
  Divisor by_block;
  Fault* fault;
};

// A score as a whole number that sorts alike. NaN comes last, and adding 0 turns -0 into 0.
__device__ inline uint32_t rank_of(float score) {
  const uint32_t bits = __float_as_uint(__fadd_rn(fmaxf(score, -INFINITY), 0.f));
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

// A warp scores a group of keys, and a thread picks from one. So that the threads of a warp read
// neighbouring bytes, a page holds the first four ranks of each of its groups, then the next four.
constexpr int kGroupKeys = 32, kPageRanks = 32 * kGroupKeys;

__device__ inline uint32_t place_of_rank(uint32_t group, uint32_t key) {
  return group / 32 * kPageRanks + key / 4 * 128 + group % 32 * 4 + key % 4;
}

__device__ inline int query_offset(const SelectArgs& a, int seq) {
  return a.cu_seqlens_q ? a.cu_seqlens_q[seq] : seq;
}

// The keys that a token chooses from. Padding has none, nor has a token of a bad sequence.
class Candidates {
 public:
  int count = 0;

  __device__ Candidates(const SelectArgs& a, int token) : a_(a), seq_(token) {
    const FdSequences& s = a.sequences;
    if (a.cu_seqlens_q)
      seq_ = last_starting_by(token, s.num_seqs + 1, [&](int seq) { return a.cu_seqlens_q[seq]; });
    if (seq_ >= s.num_seqs) return;
    const int length = s.seq_lens[seq_], later = query_offset(a, seq_ + 1) - 1 - token;
    if (length >= 0 && length <= a.capacity) count = max(length - later, 0);
  }

  __device__ int table_entry(int key) const {
    const FdSequences& s = a_.sequences;
    return s.block_table[seq_ * s.table_stride + key / a_.by_block];
  }

  // Reports the entry if it is no block's id.
  __device__ bool is_block(int entry) const {
    if (uint32_t(entry) < a_.cache.num_blocks) return true;
    a_.fault->raise(FaultKind::kBlockId, seq_, entry, a_.cache.num_blocks);
    return false;
  }

  __device__ int slot_of(int key) const {
    const int block = table_entry(key);
    return is_block(block) ? block * a_.cache.block_size + key % a_.by_block : -1;
  }

 private:
  const SelectArgs& a_;
  int seq_;
};

// One block calls it, to report what `Candidates` only steers round.
__device__ inline void check_sequences(const SelectArgs& a) {
  for (int seq = threadIdx.x; seq <= a.sequences.num_seqs; seq += blockDim.x) {
    const int begin = query_offset(a, seq);
    if (begin > a.num_tokens || (seq == 0 ? begin != 0 : begin < query_offset(a, seq - 1)))
      a.fault->raise(FaultKind::kQueryOffsets, seq, begin, a.num_tokens);
    if (seq == a.sequences.num_seqs) break;
    const int length = a.sequences.seq_lens[seq];
    if (length < 0 || length > a.capacity)
      a.fault->raise(FaultKind::kSeqLen, seq, length, a.capacity);
  }
}

}  // namespace fd::cuda
