// What the Hopper kernel's blocks keep about cut tiles, until they merge them (merge.cuh).
#pragma once

#include "cuda/attention/common/plan.h"

namespace fd::cuda {

// The words of PlanView::counters at the first row of a part. Part 0 has the tile's two counters,
// which grow by a piece's parts for each warp: when it has stored them, and when it has seen that
// all are stored. A piece's own first part has its link in a `CutList`.
enum PartWord { kStored, kSeen, kLink };

__device__ inline uint32_t* words_of(const AttentionArgs& a, const Piece& piece, int part) {
  return a.view.counters + (piece.partial + part * piece.partial_stride) * kCountersPerTile;
}

// The cut pieces that a block has taken, in that order. Each is named by its place from
// PlanView::narrow on. Lives in shared memory, and one thread appends.
class CutList {
 public:
  __device__ void clear() { size_ = 0, end_ = &first_; }

  __device__ void append(const AttentionArgs& a, const Piece& piece, uint32_t id) {
    *end_ = id;
    end_ = link(a, piece);
    ++size_;
  }

  __device__ int size() const { return size_; }
  __device__ uint32_t first() const { return first_; }

  // Where the next is named, unless this is the last.
  __device__ static uint32_t* link(const AttentionArgs& a, const Piece& piece) {
    return words_of(a, piece, piece.index) + kLink;
  }

 private:
  uint32_t* end_;
  uint32_t first_;
  int size_;
};

}  // namespace fd::cuda
