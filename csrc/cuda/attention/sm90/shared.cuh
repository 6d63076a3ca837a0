// What the Hopper kernel's producer and its consumers share.
#pragma once

#include "cuda/attention/common/gather.cuh"
#include "cuda/attention/sm90/cuts.cuh"
#include "cuda/attention/sm90/scales.cuh"
#include "cuda/attention/sm90/tickets.cuh"
#include "cuda/ptx/barrier.cuh"

namespace fd::cuda {

constexpr int kWarpgroup = 128;

// Named barriers. Those marked take the consumer's index on top.
constexpr int kProducerBarrier = 1;
constexpr int kOwnBarrier = 2;   // + consumer
constexpr int kTurnBarrier = 5;  // + consumer
constexpr int kPhaseBarrier = 8;

// K and V in boxes of one run (tensor_map.h), if the kernel reads them so.
struct CacheMaps {
  CUtensorMap cache[2];
};

// Hand-over of kCount buffers from the producer to the consumers. Uses count from 0.
template <int kCount>
struct Pipe {
  Barrier full[kCount], empty[kCount];

  __device__ void init(int producer_arrivals, int consumers) {
    for (Barrier& barrier : full) barrier.init(producer_arrivals);
    for (Barrier& barrier : empty) barrier.init(4 * consumers);
  }

  __device__ void retire() {
    for (int i = 0; i < kCount; ++i) full[i].retire(), empty[i].retire();
  }

  __device__ Barrier& acquire(uint32_t use) {
    empty[use % kCount].wait(use / kCount - 1);
    return full[use % kCount];
  }

  __device__ void wait(uint32_t use) { full[use % kCount].wait(use / kCount); }

  // Each warp calls it.
  __device__ void release(uint32_t use) {
    if (elect()) empty[use % kCount].arrive();
  }
};

// Huge heads: a step's probabilities, from the consumer that computes them to the other one.
template <int kStep>
class Handover {
 public:
  // The sums are needed only after the last step.
  __device__ void put(const uint4 (&probabilities)[kStep / 16], const Softmax& softmax,
                      bool with_sums) {
    const int own = thread();
    top_[own / 4] = {softmax.top[0], softmax.top[1]};
    if (with_sums) sum_[own / 4] = {quad_sum(softmax.sum[0]), quad_sum(softmax.sum[1])};
#pragma unroll
    for (int k = 0; k < kStep / 16; ++k) probabilities_[k][own] = probabilities[k];
  }

  __device__ Softmax get(uint4 (&probabilities)[kStep / 16], bool with_sums) const {
    const int own = thread();
    const float2 top = top_[own / 4], sum = with_sums ? sum_[own / 4] : float2{};
#pragma unroll
    for (int k = 0; k < kStep / 16; ++k) probabilities[k] = probabilities_[k][own];
    return {{top.x, top.y}, {sum.x, sum.y}};
  }

 private:
  // Read anew in each step, or the addresses would be kept, and spilled.
  __device__ static int thread() { return fresh_thread_id() % kWarpgroup; }

  uint4 probabilities_[kStep / 16][kWarpgroup];
  float2 top_[kWarpgroup / 4], sum_[kWarpgroup / 4];  // of each quad's two rows
};

template <typename T_, int kHeadDim_, typename Format_>
struct HopperShared {
  using T = T_;
  using Format = Format_;
  using Operand = std::conditional_t<Format::kQuantized, fp16, T>;
  static constexpr int kHeadDim = kHeadDim_, kValueDim = value_dim(kHeadDim);
  static constexpr bool kQuantized = Format::kQuantized;
  static constexpr bool kWidensInTile = kQuantized && !Format::kWidened;  // in each tile
  using ForWidened =
      HopperShared<T, kHeadDim, std::conditional_t<kWidensInTile, Widened<Format>, Format>>;
  static constexpr bool kMla = kHeadDim == kMlaHeadDim, kHuge = is_huge(kHeadDim);
  static constexpr int kRows = hopper_rows(kHeadDim, kQuantized, kWidensInTile),
                       kStep = hopper_step_keys(kHeadDim, kQuantized);
  static constexpr int kPanels = key_panels(kHeadDim), kValuePanels = value_panels(kHeadDim);
  // Tiles of K, and of V: as many as there is room for.
  static constexpr int kSlots = has_half_steps(kHeadDim, kQuantized)     ? 5
                                : kHeadDim <= (kWidensInTile ? 64 : 128) ? 3
                                : kHuge && !kMla                         ? 1
                                                                         : 2;
  // Whether there is room for a step's codes too. If not, they come straight from L2.
  static constexpr bool kStaged = kWidensInTile && (kHeadDim <= 128 || kHeadDim == 256);
  static constexpr int kConsumers = hopper_consumers(kHeadDim, kQuantized, kWidensInTile);
  static constexpr int kWarpgroups = 1 + hopper_consumers(kHeadDim, kQuantized, false);
  static constexpr int kThreads = kWarpgroups * kWarpgroup;
  // Of each thread. Widening spills with fewer than 88, but consumers with 256 columns cannot spare
  // so many. They get the rest of what the block starts with.
  static constexpr int kLaunchRegisters = 65536 / kThreads / 8 * 8, kIdleRegisters = 24;
  static constexpr int kProducerRegisters = !kWidensInTile             ? (kConsumers == 3 ? 32 : 40)
                                            : kHeadDim <= 128 || kHuge ? 88
                                                                       : 72;
  static constexpr int kConsumerRegisters = (kWarpgroups * kLaunchRegisters - kProducerRegisters -
                                             (kWarpgroups - 1 - kConsumers) * kIdleRegisters) /
                                            kConsumers / 8 * 8;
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
  using Scales = RunScales<kMla>;
  // They outlive K's tile by a softmax, unless that is V's too.
  static constexpr int kTables = kHuge ? 2 : 4;
  static_assert(!kQuantized || kTables >= kSlots + !kMla);

  char q[QLayout::kBytes];
  char panels[kSlots * (kPanels + kValuePanels)][kPanelBytes];  // the tiles of K, then of V
  std::conditional_t<kStaged, Staging, Nothing> staging[kLoadingWarps];
  std::conditional_t<kHuge, Handover<kStep>, Nothing> handover;
  std::conditional_t<kQuantized, Scales[kStep / kRunTokens], Nothing> tables[kTables];

  Piece pieces[4];  // the producer is at most two pieces ahead
  CutList cuts;
  Tickets tickets;
  int widening_share;
  bool any_widened;  // a later phase has pieces
  Pipe<1> q_pipe;
  Pipe<kSlots> kv_pipes[2];

  // One thread calls these, before the block's first piece and after its last.
  __device__ void open() {
    any_widened = false;
    cuts.clear();
    q_pipe.init(kWarpgroup + 1, kConsumers);
    // With huge heads only the first consumer reads K, unless it is V too.
    kv_pipes[0].init(kLoadingWarps, kHuge && !kMla ? 1 : kConsumers);
    kv_pipes[1].init(kLoadingWarps, kConsumers);
    if constexpr (kStaged) {
      for (Staging& own : staging) own.landed[0].init(1), own.landed[1].init(1);
    }
    fence_async_proxy();
  }

  __device__ void close() {
    q_pipe.retire(), kv_pipes[0].retire(), kv_pipes[1].retire();
    if constexpr (kStaged) {
      for (Staging& own : staging) own.landed[0].retire(), own.landed[1].retire();
    }
  }

  // A window takes fewest steps if they start at its first run. Segments need them in fixed places.
  __device__ static Steps<kStep> steps_of(const AttentionArgs& a, const Piece& piece) {
    return Steps<kStep>(piece, a.deterministic ? kStep : PageWalk<kStep>::kRunKeys);
  }

  // Whether rows of 16 bits come by cp.async, so that their readers need a fence. TMA cannot gather
  // listed rows, and is slow to align and fill padded ones, which only the smallest heads can hide.
  __host__ __device__ static bool copied_by_lanes(const AttentionArgs& a) {
    return !kQuantized && (Format::kGathered || (kHeadDim > 64 && !kHuge && a.padded));
  }

  // Keys that are widened beforehand may as well be bfloat16, which spares every piece the
  // conversion of its queries. But MLA's are values too, which meet probabilities of float16. And
  // deterministic prefill must multiply with the same instruction as decode.
  __device__ static bool has_bfloat16_keys(const AttentionArgs& a) {
    return Format::kWidened && !Format::kRotated && !kMla && std::is_same_v<T, bf16> &&
           !a.deterministic;
  }

  // Whether the cache is read through CacheMaps.
  __host__ __device__ static bool uses_maps(const AttentionArgs& a) {
    return !Format::kGathered && !Format::kWidened &&
           !(kWidensInTile ? a.padded : copied_by_lanes(a));
  }

  __device__ auto& scales(uint32_t use) { return tables[use % kTables]; }
  __device__ Piece& piece(uint32_t use) { return pieces[use % 4]; }

  __device__ char* tile(bool of_v, uint32_t use) {
    const uint32_t slot = use % kSlots;
    return panels[of_v && !kMla ? kSlots * kPanels + slot * kValuePanels : slot * kPanels];
  }
};

}  // namespace fd::cuda
