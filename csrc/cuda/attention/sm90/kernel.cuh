// The attention kernel for sm_90a: one producer warpgroup, and two or three consumers.
#pragma once

#include "cuda/attention/common/kernels.h"
#include "cuda/attention/common/prefetch.cuh"
#include "cuda/attention/sm90/consumer.cuh"
#include "cuda/attention/sm90/producer.cuh"
#include "cuda/attention/sm90/tensor_map.h"

namespace fd::cuda {

// Behind the mma kernel this one starts at once: the two write different rows, and that kernel has
// waited for the inputs. One block waits at the end, so that both are done when this one is.
template <typename Shared>
__global__ void __launch_bounds__(Shared::kThreads, 1)
    hopper_kernel(const __grid_constant__ AttentionArgs a, const __grid_constant__ CacheMaps maps) {
  static_assert(sizeof(Shared) <= 227 << 10);
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) {
    shared.q_pipe.init(kWarpgroup + 1, Shared::kConsumers);
    // With huge heads only the first consumer reads K, unless it is V too.
    shared.kv_pipes[0].init(kLoadingWarps, Shared::kHuge && !Shared::kMla ? 1 : Shared::kConsumers);
    shared.kv_pipes[1].init(kLoadingWarps, Shared::kConsumers);
    if constexpr (Shared::kStaged) {
      for (auto& staging : shared.staging) staging.landed[0].init(1), staging.landed[1].init(1);
    }
    fence_async_proxy();
  }
  if (threadIdx.x == 32 && !Shared::Format::kGathered && !(Shared::kQuantized && a.padded)) {
    prefetch_map(maps.cache[0]);
    if (!Shared::kMla) prefetch_map(maps.cache[1]);
  }
  __syncthreads();
  if (a.schedule.only_hopper && warp_id() == kLoadingWarps) {
    prefetch_share<typename Shared::Format, 2 * Shared::kStep, 32>(a);
  }
  if (a.schedule.only_hopper) wait_for_predecessor();
  let_successor_start();

  // Asked for before the header, so that the two answers come together.
  int share = a.schedule.only_hopper && threadIdx.x == 0 ? take_share(a) : gridDim.x;
  const PlanHeader header = Coming(a.view.header, 0).get();
  if (threadIdx.x == 0) shared.share = share;
  if (!accept_plan(a, header)) {
    while (uint32_t(share) < gridDim.x) share = take_share(a);
  } else if (a.schedule.only_hopper || header.num_wide > 0) {
    if (warp_id() < kLoadingWarps) {
      shrink_registers<Shared::kProducerRegisters>();
      Producer<Shared>(a, maps, shared).run(header.num_shared, header.num_wide);
    } else {
      grow_registers<Shared::kConsumerRegisters>();
      Consumer<Shared>(a, maps, shared).run();
    }
  }
  if (blockIdx.x == 0) wait_for_predecessor();
}

template <typename T, int kHeadDim, typename Format>
void launch_hopper(const AttentionArgs& a) {
  using Shared = HopperShared<T, kHeadDim, Format>;
  static_assert(PageWalk<Shared::kStep>::kRunKeys == kRunTokens);
  CacheMaps maps{};
  for (bool of_v : {false, true}) {
    maps.widened[of_v] = map_cache(a.view.widened_cache, of_v, 2 * kPanelColumns);
    if (Format::kGathered || (a.quantized && a.padded)) continue;
    const int columns = !a.quantized ? kPanelColumns : of_v ? Shared::kValueDim : kHeadDim;
    maps.cache[of_v] = map_cache(a.cache, of_v, Format::bytes_of(of_v, columns));
  }
  launch<hopper_kernel<Shared>, sizeof(Shared)>(a.queue, a.schedule.wide_blocks, Shared::kThreads,
                                                a, maps);
}

}  // namespace fd::cuda
