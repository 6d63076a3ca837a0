// The attention kernel for wide tiles on sm_90a: one producer warpgroup and two consumers.
#pragma once

#include "cuda/attention/common/kernels.h"
#include "cuda/attention/sm90/consumer.cuh"
#include "cuda/attention/sm90/producer.cuh"
#include "cuda/attention/sm90/tensor_map.h"

namespace fd::cuda {

constexpr int kHopperThreads = 3 * kWarpgroup;
// A third of the registers each at the start; FP8's producer holds a key's codes.
template <bool kQuantized>
constexpr int kProducerRegisters = kQuantized ? 88 : 40;
template <bool kQuantized>
constexpr int kConsumerRegisters = (3 * 168 - kProducerRegisters<kQuantized>) / 2;

// Behind the mma kernel this one starts at once: the two write different rows, and that kernel has
// waited for the inputs. One block waits at the end, so that both are done when this one is.
template <typename Shared>
__global__ void __launch_bounds__(kHopperThreads, 1)
    hopper_kernel(const __grid_constant__ AttentionArgs a, const __grid_constant__ CacheMaps maps,
                  bool alone) {
  static_assert(sizeof(Shared) <= 227 << 10);
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) {
    shared.q_pipe.init(kWarpgroup + 1);
    for (auto& pipe : shared.kv_pipes) pipe.init(kLoadingWarps);
    if constexpr (Shared::kQuantized) {
      for (auto& of_warps : shared.extra.landed) {
        for (Barrier& barrier : of_warps) barrier.init(1);
      }
    }
    fence_async_proxy();
  }
  __syncthreads();
  if (alone) wait_for_predecessor();
  let_successor_start();

  const PlanHeader header = Coming(a.view.header, 0).get();
  if (accept_plan(a, header) && header.num_wide > 0) {
    if (warp_id() < kLoadingWarps) {
      shrink_registers<kProducerRegisters<Shared::kQuantized>>();
      Producer<Shared>(a, maps, shared).run(header.num_shared, header.num_wide);
    } else {
      grow_registers<kConsumerRegisters<Shared::kQuantized>>();
      Consumer<Shared>(a, shared).run();
    }
  }
  if (blockIdx.x == 0) wait_for_predecessor();
}

template <typename T, int kHeadDim, typename Format>
void launch_hopper(const AttentionArgs& a, bool alone) {
  using Shared = HopperShared<T, kHeadDim, Format>;
  const auto map = [&](const FdPaged& rows) {
    return map_cache(a.cache, rows, Format::kQuantized, PageWalk<Shared::kStep>::kRunKeys,
                     Format::kQuantized ? kHeadDim : kPanelColumns);
  };
  const CacheMaps maps{map(a.cache.k), Shared::kMla ? CUtensorMap{} : map(a.cache.v)};
  launch<hopper_kernel<Shared>, sizeof(Shared)>(a.queue, a.schedule.wide_blocks, kHopperThreads, a,
                                                maps, alone);
}

}  // namespace fd::cuda
