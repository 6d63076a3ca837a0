// The attention kernel for sm_90a: one producer warpgroup, and two or three consumers.
#pragma once

#include "cuda/attention/common/kernels.h"
#include "cuda/attention/common/prefetch.cuh"
#include "cuda/attention/sm90/consumer.cuh"
#include "cuda/attention/sm90/producer.cuh"
#include "cuda/attention/sm90/tensor_map.h"

namespace fd::cuda {

// The end of a block. A short call would feel the jumps to one common exit, whose code has to be
// fetched.
__device__ __forceinline__ void leave() {
  if (blockIdx.x == 0) wait_for_predecessor();
  end_thread();
}

// Gives each warpgroup its role and the registers for it, and runs a phase's pieces. It returns
// only if more() then holds, with the registers as they were.
template <typename Shared, typename More>
__device__ __forceinline__ void run_pieces(const AttentionArgs& a, const CacheMaps& maps,
                                           Shared& shared, More more) {
  const auto meet = [] {
    fence_async_proxy();
    sync_at<Shared::kThreads>(kPhaseBarrier);
  };
  const int warpgroup = warp_id() / 4;
  if (warpgroup == 0) {
    shrink_registers<Shared::kProducerRegisters>();
    Producer<Shared>(a, maps, shared).run();
    if (!more()) leave();
    meet(), grow_registers<Shared::kLaunchRegisters>();
  } else if (Shared::kWarpgroups == 1 + Shared::kConsumers || warpgroup <= Shared::kConsumers) {
    grow_registers<Shared::kConsumerRegisters>();
    Consumer<Shared>(a, shared).run();
    if (!more()) end_thread();
    meet(), shrink_registers<Shared::kLaunchRegisters>();
  } else {
    shrink_registers<Shared::kIdleRegisters>();
    if (!more()) end_thread();
    meet(), grow_registers<Shared::kLaunchRegisters>();
  }
}

// With a quantised cache a block has up to three phases. It widens keys for later, runs the pieces
// that read the cache, and then rebuilds itself for those that read the widened keys.
template <typename Shared>
__device__ __forceinline__ void run_phases(const AttentionArgs& a, const CacheMaps& maps,
                                           Shared& shared, const PlanHeader& header) {
  constexpr bool kMayWiden = Shared::kWidensInTile && !Shared::Format::kGathered;
  int unreported = 0;
  if constexpr (kMayWiden) {
    if (__builtin_expect(header.num_widened > 0, false)) {
      if (threadIdx.x == 0) shared.any_widened = true;
      unreported = GridWidener<Shared>(a).run(header.widened_runs, shared.widening_share);
    }
  }
  const auto any_later = [&] { return kMayWiden && shared.any_widened; };
  if (header.num_wide > 0 || header.hopper_shares > 0) {
    GridWidener<Shared>::report(a, unreported), unreported = 0;
    run_pieces(a, maps, shared, any_later);
  } else if (!any_later()) {
    leave();
  }
  if constexpr (kMayWiden) {
    auto& rebuilt = reinterpret_cast<typename Shared::ForWidened&>(shared);
    __syncthreads();
    if (threadIdx.x == 0) {
      const Tickets tickets = shared.tickets;
      shared.close(), rebuilt.open();
      rebuilt.tickets = tickets;
    }
    __syncthreads();
    GridWidener<Shared>::report(a, unreported);
    run_pieces(a, maps, rebuilt, [] { return false; });
  }
}

// Behind the mma kernel this one starts at once: the two write different rows, and that kernel has
// waited for the inputs. One block waits as it leaves, so that both are done when this one is.
template <typename Shared>
__global__ void __launch_bounds__(Shared::kThreads, 1)
    hopper_kernel(const __grid_constant__ AttentionArgs a, const __grid_constant__ CacheMaps maps) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) shared.open();
  if (threadIdx.x == 32 && Shared::uses_maps(a)) {
    prefetch_map(maps.cache[0]);
    if (!Shared::kMla) prefetch_map(maps.cache[1]);
  }
  __syncthreads();
  const bool alone = a.schedule.only_hopper;
  if (alone && warp_id() == kLoadingWarps) {
    prefetch_share<typename Shared::Format, 2 * Shared::kStep, 32>(a);
  }
  if (alone) wait_for_predecessor();
  let_successor_start();

  // Drawn before the header is read, so that the two answers come together.
  const uint32_t ticket = threadIdx.x == 0 ? Tickets::draw(a) : 0;
  const PlanHeader header = Coming(a.view.header, 0).get();
  if (threadIdx.x == 0) shared.tickets = Tickets(a, header, ticket);
  accept_plan(a, header) ? run_phases(a, maps, shared, header) : leave();
}

template <typename T, int kHeadDim, typename Format>
void launch_hopper(const AttentionArgs& a) {
  using Shared = HopperShared<T, kHeadDim, Format>;
  static_assert(PageWalk<Shared::kStep>::kRunKeys == kRunTokens);
  CacheMaps maps{};
  for (bool of_v : {false, true}) {
    if (!Shared::uses_maps(a)) break;
    const int columns = !a.quantized ? kPanelColumns : of_v ? Shared::kValueDim : kHeadDim;
    maps.cache[of_v] = map_cache(a.cache, of_v, Format::bytes_of(of_v, columns));
  }
  constexpr int kBytes = std::max(sizeof(Shared), sizeof(typename Shared::ForWidened));
  static_assert(kBytes <= 227 << 10);
  launch<hopper_kernel<Shared>, kBytes>(a.queue, a.schedule.wide_blocks, Shared::kThreads, a, maps);
}

}  // namespace fd::cuda
