// From the caller's parameters to the kernel instances that serve them.
#include "cuda/attention/common/kernels.h"
#include "cuda/attention/common/tuning.h"
#include "cuda/formats.cuh"
#include "cuda/ops.h"

namespace fd::cuda {
namespace {

AttentionArgs planned(const FdAttentionParams& params) {
  AttentionArgs args{params};
  const int64_t bytes = make_schedule(args);
  require(params.plan_size >= bytes, "plan must hold ", bytes, " bytes for this batch, got ",
          params.plan_size);
  require_aligned("plan", params.plan);
  return args;
}

template <typename T, int kHeadDim, typename Format>
void run(const AttentionArgs& a) {
  const Schedule& s = a.schedule;
  if (!s.only_hopper) launch_mma<T, kHeadDim, Format>(a);
  if constexpr (FD_OPS_HOPPER) {
    if (s.only_hopper || (s.hopper && s.any_wide)) launch_hopper<T, kHeadDim, Format>(a);
  }
}

template <typename T, typename Format>
void run(const AttentionArgs& a) {
  switch (a.cache.head_dim) {
    case 64:
      return run<T, 64, Format>(a);
    case 96:
      return run<T, 96, Format>(a);
    case 128:
      return run<T, 128, Format>(a);
    case 256:
      return run<T, 256, Format>(a);
    case kMlaHeadDim:
      return run<T, kMlaHeadDim, Format>(a);
  }
  fail(FD_INVALID_ARGUMENT, "head_dim must be 64, 96, 128, 256 or 576, got ", a.cache.head_dim);
}

}  // namespace

int64_t plan_bytes(const FdAttentionParams& params) {
  require_supported(params.dtype, params.cache);
  const DeviceGuard guard(params.queue.device_id);
  AttentionArgs args{params};
  return make_schedule(args);
}

void plan_attention(const FdAttentionParams& params) {
  if (params.num_tokens == 0) return;
  const DeviceGuard guard(params.queue.device_id);
  launch_planner(planned(params));
}

void attention(const FdAttentionParams& params) {
  require_supported(params.dtype, params.cache);
  if (params.num_tokens == 0) return;
  require_aligned("q", params.q);
  require_aligned("out", params.out);
  const DeviceGuard guard(params.queue.device_id);
  const AttentionArgs args = planned(params);
  with_format(params.dtype, params.cache.format,
              [&](auto type, auto format) { run<decltype(type), decltype(format)>(args); });
}

}  // namespace fd::cuda
