// What the Hopper kernel's producer and its consumers share.
#pragma once

#include "cuda/attention/common/gather.cuh"
#include "cuda/attention/common/softmax.cuh"
#include "cuda/attention/sm90/widened.cuh"
#include "cuda/ptx/barrier.cuh"

namespace fd::cuda {

constexpr int kWarpgroup = 128;
constexpr int kPanelColumns = 64;

// Named barriers. Those marked take the consumer's index on top.
constexpr int kProducerBarrier = 1;
constexpr int kOwnBarrier = 2;   // + consumer
constexpr int kTurnBarrier = 5;  // + consumer

// K and V in boxes of one run (tensor_map.h).
struct CacheMaps {
  CUtensorMap cache[2];    // unless it holds padded codes
  CUtensorMap widened[2];  // PlanView::widened_cache
};

// Hand-over of kCount buffers from the producer to the consumers. Uses count from 0.
template <int kCount>
struct Pipe {
  Barrier full[kCount], empty[kCount];

  __device__ void init(int producer_arrivals, int consumers) {
    for (Barrier& barrier : full) barrier.init(producer_arrivals);
    for (Barrier& barrier : empty) barrier.init(4 * consumers);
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

// A step's scales, placed so that a lane finds those of four of its columns in 16 bytes.
template <int kKeys>
struct alignas(16) ScaleTable {
  float keys[kKeys], logs[kKeys], inverses[kKeys];
  bool unscaled_values[kLoadingWarps];  // among each warp's keys

  __device__ void set(int key, float k_scale, ValueScale v_scale) {
    const int i = key / 16 * 16 + key % 8 / 2 * 4 + key / 8 % 2 * 2 + key % 2;
    keys[i] = k_scale, logs[i] = v_scale.log, inverses[i] = v_scale.inverse;
  }
};

// A lane's part of the table. Shared memory is slow to answer while wgmma reads it, so the scales
// that are needed first are fetched at once.
template <int kKeys>
class LaneScales {
 public:
  __device__ LaneScales(const ScaleTable<kKeys>& table, int quad_lane)
      : table_(table),
        quad_lane_(quad_lane),
        unscaled_(*reinterpret_cast<const uint32_t*>(table.unscaled_values)) {
#pragma unroll
    for (int i = 0; i < kEarly; ++i) early_[i] = four(table.keys, 16 * i);
  }

  __device__ bool values_are_scaled() const { return unscaled_ == 0; }
  __device__ float key(int column) const {
    return pick(column < 16 * kEarly ? early_[column / 16] : four(table_.keys, column), column);
  }
  __device__ float log_value(int column) const { return pick(four(table_.logs, column), column); }
  __device__ float inverse_value(int column) const {
    return pick(four(table_.inverses, column), column);
  }

 private:
  static constexpr int kEarly = 2;

  __device__ float4 four(const float* values, int column) const {
    return (reinterpret_cast<const float4*>(values) + quad_lane_)[column / 16 * 4];
  }

  __device__ static float pick(const float4& four, int column) {
    return column / 8 % 2 ? (column % 2 ? four.w : four.z) : (column % 2 ? four.y : four.x);
  }

  const ScaleTable<kKeys>& table_;
  int quad_lane_;
  uint32_t unscaled_;
  float4 early_[kEarly];
};

template <typename T_, int kHeadDim_, typename Format_>
struct HopperShared {
  using T = T_;
  using Format = Format_;
  using Operand = std::conditional_t<Format::kQuantized, fp16, T>;
  static constexpr int kHeadDim = kHeadDim_, kValueDim = value_dim(kHeadDim);
  static constexpr bool kQuantized = Format::kQuantized;
  static constexpr bool kMla = kHeadDim == kMlaHeadDim, kHuge = is_huge(kHeadDim);
  static constexpr int kRows = hopper_rows(kHeadDim, kQuantized),
                       kStep = hopper_step_keys(kHeadDim);
  static constexpr int kPanels = ceil_div(kHeadDim, kPanelColumns);
  static constexpr int kValuePanels = kMla ? 0 : ceil_div(kValueDim, kPanelColumns);
  // Tiles of K, and of V: as many as there is room for.
  static constexpr int kSlots = kHeadDim <= (kQuantized ? 64 : 128) ? 3 : kHuge && !kMla ? 1 : 2;
  // Whether there is room for a step's codes too. If not, they come straight from L2.
  static constexpr bool kStaged = kQuantized && kHeadDim <= 128;
  static constexpr int kConsumers = hopper_consumers(kHeadDim, kQuantized);
  static constexpr int kThreads = (1 + kConsumers) * kWarpgroup;
  // Whether the consumers issue in turn. Two fall into step anyway, and lose by waiting.
  static constexpr bool kTakesTurns = kConsumers == 3;
  // Widening spills with fewer than 88, but consumers with 256 columns cannot spare so many. They
  // get the rest of what the block starts with.
  static constexpr int kProducerRegisters = !kQuantized        ? (kConsumers == 3 ? 32 : 40)
                                            : kStaged || kHuge ? 88
                                                               : 72;
  static constexpr int kConsumerRegisters =
      (65536 / kThreads / 8 * 8 * (1 + kConsumers) - kProducerRegisters) / kConsumers / 8 * 8;
  // Listed rows of 16 bits come by cp.async, and each of the producer's threads arrives for its
  // own.
  static constexpr bool kCopiedByLanes = Format::kGathered && !kQuantized;
  using QLayout = Swizzled<kRows, 128 * kPanels>;
  using KLayout = Swizzled<kStep, 128 * kPanels>;
  using VLayout = Swizzled<kStep, 128 * (kMla ? kPanels : kValuePanels)>;
  static constexpr int kPanelBytes = KLayout::kPanelBytes;  // V's too

  // Huge heads: a step's probabilities, from the consumer that computes them to the other one.
  struct Handover {
    uint4 probabilities[kStep / 16][kWarpgroup];
    float2 top[kWarpgroup / 4], sum[kWarpgroup / 4];  // of each quad's two rows
  };

  // A loading warp's codes of K and of V.
  struct alignas(128) Staging {
    char codes[2][kStep / kLoadingWarps * kHeadDim];  // rows without gaps
    Barrier landed[2];
  };

  struct Nothing {};
  static constexpr int kTables = kMla ? kSlots : 2 * kSlots;  // they outlive K's tile by a softmax

  char q[QLayout::kBytes];
  char panels[kSlots * (kPanels + kValuePanels)][kPanelBytes];  // the tiles of K, then of V
  std::conditional_t<kStaged, Staging, Nothing> staging[kLoadingWarps];
  std::conditional_t<kHuge, Handover, Nothing> handover;
  std::conditional_t<kQuantized, ScaleTable<kStep>, Nothing> tables[kTables];

  Piece pieces[4];   // the producer is at most two pieces ahead
  int piece_ids[4];  // where they lie in the plan, in pieces from PlanView::narrow
  int share;         // the answer of take_share that the producer has yet to use, or -1
  Pipe<1> q_pipe;
  Pipe<kSlots> kv_pipes[2];

  // A window takes fewest steps if they start at its first run. Segments need them in fixed places.
  __device__ static Steps<kStep> steps_of(const AttentionArgs& a, const Piece& piece) {
    return Steps<kStep>(piece, a.deterministic ? kStep : PageWalk<kStep>::kRunKeys);
  }

  __device__ auto& scales(uint32_t use) { return tables[use % kTables]; }
  __device__ Piece& piece(uint32_t use) { return pieces[use % 4]; }

  __device__ char* tile(bool of_v, uint32_t use) {
    const uint32_t slot = use % kSlots;
    return panels[of_v && !kMla ? kSlots * kPanels + slot * kValuePanels : slot * kPanels];
  }
};

}  // namespace fd::cuda
