// What the Hopper kernel's producer and its consumers share.
#pragma once

#include "cuda/attention/common/gather.cuh"
#include "cuda/attention/sm90/scales.cuh"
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

  // Each warp calls it, for so many consumers.
  __device__ void release(uint32_t use, int consumers = 1) {
    if (lane_id() < consumers) empty[use % kCount].arrive();
  }
};

// Huge heads: a step's probabilities, from the consumer that computes them to the other one.
template <int kStep>
class Handover {
 public:
  // The sums are needed only after the last step.
  __device__ void put(const uint4 (&probabilities)[kStep / 16], const Softmax& softmax,
                      bool with_sums) {
    top_[thread() / 4] = {softmax.top[0], softmax.top[1]};
    if (with_sums) sum_[thread() / 4] = {quad_sum(softmax.sum[0]), quad_sum(softmax.sum[1])};
#pragma unroll
    for (int k = 0; k < kStep / 16; ++k) probabilities_[k][thread()] = probabilities[k];
  }

  __device__ Softmax get(uint4 (&probabilities)[kStep / 16], bool with_sums) const {
    const float2 top = top_[thread() / 4], sum = with_sums ? sum_[thread() / 4] : float2{};
#pragma unroll
    for (int k = 0; k < kStep / 16; ++k) probabilities[k] = probabilities_[k][thread()];
    return {{top.x, top.y}, {sum.x, sum.y}};
  }

 private:
  __device__ static int thread() { return threadIdx.x % kWarpgroup; }

  uint4 probabilities_[kStep / 16][kWarpgroup];
  float2 top_[kWarpgroup / 4], sum_[kWarpgroup / 4];  // of each quad's two rows
};

// No other tile reads the keys of a sequence whose rows fit in one.
__device__ inline uint64_t policy_for(const AttentionArgs& a, const Piece& piece) {
  return piece.q_len * a.group == piece.num_rows ? evict_first() : evict_normally();
}

__device__ inline WidenedKeys widened_keys(const AttentionArgs& a, const Piece& piece) {
  if (a.schedule.widened_blocks == 0) return {0, -1};
  return Coming(a.view.widened, piece.seq).get();
}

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
  // Widening spills with fewer than 88, but consumers with 256 columns cannot spare so many. They
  // get the rest of what the block starts with.
  static constexpr int kProducerRegisters = !kQuantized        ? (kConsumers == 3 ? 32 : 40)
                                            : kStaged || kHuge ? 88
                                                               : 72;
  static constexpr int kConsumerRegisters =
      (65536 / kThreads / 8 * 8 * (1 + kConsumers) - kProducerRegisters) / kConsumers / 8 * 8;
  using QLayout = Swizzled<kRows, 128 * kPanels>;
  using KLayout = Swizzled<kStep, 128 * kPanels>;
  using VLayout = Swizzled<kStep, 128 * (kMla ? kPanels : kValuePanels)>;
  static constexpr int kPanelBytes = KLayout::kPanelBytes;  // V's too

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
  std::conditional_t<kHuge, Handover<kStep>, Nothing> handover;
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

  // Whether rows of 16 bits come by cp.async, so that their readers need a fence. TMA cannot gather
  // listed rows, and is slow to align and fill padded ones, which only the smallest heads can hide.
  __device__ static bool copied_by_lanes(const AttentionArgs& a) {
    return !kQuantized && (Format::kGathered || (kHeadDim > 64 && !kHuge && a.padded));
  }

  // Whether the second consumer, which has no rows of this piece, widens its odd steps.
  __device__ static bool is_helped(const AttentionArgs& a, const Piece& piece) {
    return kQuantized && !kHuge && uniform(piece.num_rows) <= kWarpgroupRows &&
           widened_keys(a, piece).end < 0;
  }

  __device__ auto& scales(uint32_t use) { return tables[use % kTables]; }
  __device__ Piece& piece(uint32_t use) { return pieces[use % 4]; }

  __device__ char* tile(bool of_v, uint32_t use) {
    const uint32_t slot = use % kSlots;
    return panels[of_v && !kMla ? kSlots * kPanels + slot * kValuePanels : slot * kPanels];
  }
};

}  // namespace fd::cuda
