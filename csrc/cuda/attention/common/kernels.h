// Entry points of the attention kernels. Each instance is compiled in a unit of its own.
#pragma once

#include "cuda/attention/common/plan.h"
#include "cuda/launch.h"

namespace fd::cuda {

// Fills in what AttentionArgs adds to the caller's parameters. Returns the plan's size in bytes.
int64_t make_schedule(AttentionArgs& args);

void launch_planner(const AttentionArgs& args);

template <typename T, int kHeadDim, typename Format>
void launch_mma(const AttentionArgs& args);

// Must directly follow launch_mma, unless Schedule::only_hopper.
template <typename T, int kHeadDim, typename Format>
void launch_hopper(const AttentionArgs& args);

template <typename T, int kHeadDim, typename Format>
void launch_attention(const AttentionArgs& args) {
  const Schedule& s = args.schedule;
  if (!s.only_hopper) launch_mma<T, kHeadDim, Format>(args);
  if constexpr (FD_OPS_HOPPER) {
    if (s.only_hopper || (s.hopper && s.any_wide)) launch_hopper<T, kHeadDim, Format>(args);
  }
}

}  // namespace fd::cuda
