// Cuts an attention call into tasks for threads.
#pragma once

#include <vector>

#include "cpu/kernel_set.h"

namespace fd::cpu {

// Keys are summed in segments that start at multiples of this, and the segments merged in order.
// That bounds rounding drift, and gives deterministic calls fixed places to split at.
constexpr int64_t kSegmentKeys = 1024;
static_assert(kSegmentKeys % kStepKeys == 0);

// A tile's keys, or one of several pieces of them.
struct Task {
  int64_t tile;
  Range keys;
  int32_t piece, num_pieces;
  int64_t states;  // of a split tile: where its pieces' states start, in floats
  double work;
};

struct Schedule {
  std::vector<Tile> tiles;
  std::vector<Task> tasks;  // longest first, if there are several threads
  int64_t state_floats = 0;
  int threads = 1;
};

// The floats of a tile's softmax state.
inline int64_t state_size(const FdAttentionParams& p, const Tile& tile) {
  return int64_t{tile.num_rows} * state_stride(p.v_head_dim);
}

// Covers every row of the output, padding included. Refuses bad lengths, offsets and block ids.
Schedule make_schedule(const FdAttentionParams& p);

}  // namespace fd::cpu
