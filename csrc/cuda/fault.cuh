// How a kernel reports a bad value in a tensor: it skips the access and records the first one.
#pragma once

#include <cstdint>

#include "cuda/runtime.h"

namespace fd::cuda {

enum class FaultKind : int {
  kNone,
  kSlot,
  kSourceSlot,
  kTargetSlot,
  kPosition,
  kSeqLen,
  kBlockId,
  kQueryOffsets,
  kTreeSize,
  kForeignPlan,
  kStalePlan,
};

struct Fault {
  FaultKind kind;
  int index;  // the token or sequence
  int64_t value;
  int64_t limit;

  __device__ void raise(FaultKind what, int where = 0, int64_t found = 0, int64_t bound = 0) {
    if (atomicCAS(reinterpret_cast<int*>(&kind), 0, static_cast<int>(what)) != 0) return;
    index = where;
    value = found;
    limit = bound;
  }
};

// The current device's flag, in its memory.
Fault* fault_flag();
// Waits for the queue, then throws what the flag holds and clears it.
void check_errors(const FdQueue& queue);

}  // namespace fd::cuda
