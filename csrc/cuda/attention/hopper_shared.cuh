// What the Hopper kernel's producer and its two consumers share.
#pragma once

#include "cuda/attention/pages.cuh"
#include "cuda/attention/softmax.cuh"
#include "cuda/ptx/barrier.cuh"

namespace fd::cuda {

constexpr int kWarpgroup = 128;
constexpr int kConsumerWarps = 8;
constexpr int kSlots = 2;  // tiles of K, and of V, in shared memory
constexpr int kPanelColumns = 64;

// Named barriers. Those marked take the consumer's index on top.
constexpr int kProducerBarrier = 1;
constexpr int kOwnBarrier = 2;   // + consumer
constexpr int kTurnBarrier = 4;  // + consumer

// The caches as [rows, head_dim], in boxes of one run by one panel.
struct CacheMaps {
  CUtensorMap k, v;
};

// Hand-over of kCount buffers from the producer to the consumers. Uses count from 0.
template <int kCount>
struct Pipe {
  Barrier full[kCount], empty[kCount];

  __device__ void init(int producer_arrivals) {
    for (Barrier& barrier : full) barrier.init(producer_arrivals);
    for (Barrier& barrier : empty) barrier.init(kConsumerWarps);
  }

  __device__ Barrier& acquire(uint32_t use) {
    empty[use % kCount].wait(use / kCount - 1);
    return full[use % kCount];
  }

  __device__ void wait(uint32_t use) { full[use % kCount].wait(use / kCount); }

  __device__ void release(uint32_t use) {
    if (lane_id() == 0) empty[use % kCount].arrive();
  }
};

template <typename T_, int kHeadDim_, bool kFp8_>
struct HopperShared {
  using T = T_;
  using Key = std::conditional_t<kFp8_, fp16, T>;    // of Q and K in shared memory
  using Value = std::conditional_t<kFp8_, bf16, T>;  // of probabilities and V
  static constexpr int kHeadDim = kHeadDim_;
  static constexpr bool kFp8 = kFp8_, kMla = kHeadDim == kMlaHeadDim;
  static constexpr int kRows = hopper_rows(kHeadDim), kStep = hopper_step_keys(kHeadDim);
  static constexpr int kPanels = ceil_div(kHeadDim, kPanelColumns);
  using QLayout = Swizzled<kRows, 128 * kPanels>;
  using KvLayout = Swizzled<kStep, 128 * kPanels>;
  using Codes = Stage<T, kHeadDim, true, kStep>;

  // MLA: a step's probabilities, from the consumer that computes them to the other one.
  struct Handover {
    uint4 probabilities[kStep / 16][kWarpgroup];
    Softmax softmax[kWarpgroup];
  };

  char q[QLayout::kBytes];
  char kv[kMla ? 1 : 2][kSlots][KvLayout::kBytes];  // K, then V
  alignas(16) char extra[kFp8 ? 2 * Codes::kBytes : kMla ? sizeof(Handover) : 16];

  Piece pieces[2];          // the n-th use of q comes with pieces[n % 2]
  float key_units[kSlots];  // FP8: what K's tile is a multiple of
  uint32_t largest_scales[2][kLoadingWarps];
  int taken[2];
  Pipe<1> q_pipe;
  Pipe<kSlots> kv_pipes[2];

  __device__ uint32_t tile(int of_v, uint32_t use) const {
    return shared_address(kv[kMla ? 0 : of_v][use % kSlots]);
  }
};

}  // namespace fd::cuda
