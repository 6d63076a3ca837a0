// From the caller's parameters to the kernel instances that serve them.
#include "cuda/attention/common/kernels.h"
#include "cuda/attention/common/tuning.h"
#include "cuda/numeric.cuh"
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

template <typename T, int kHeadDim, bool kFp8>
void run(const AttentionArgs& a) {
  const bool hopper = a.schedule.hopper && a.schedule.any_wide;
  const bool all_wide = a.group > a.schedule.narrow_limit;
  if (!hopper || !all_wide) launch_mma<T, kHeadDim, kFp8>(a);
  if constexpr (FD_OPS_HOPPER && has_hopper_kernel(kHeadDim, kFp8)) {
    if (hopper) launch_hopper<T, kHeadDim, kFp8>(a, all_wide);
  }
}

template <typename T, bool kFp8>
void run(const AttentionArgs& a) {
  switch (a.cache.head_dim) {
    case 64:
      return run<T, 64, kFp8>(a);
    case 96:
      return run<T, 96, kFp8>(a);
    case 128:
      return run<T, 128, kFp8>(a);
    case 256:
      return run<T, 256, kFp8>(a);
    case kMlaHeadDim:
      return run<T, kMlaHeadDim, kFp8>(a);
  }
  fail(FD_INVALID_ARGUMENT, "head_dim must be 64, 96, 128, 256 or 576, got ", a.cache.head_dim);
}

template <typename T>
void run(const AttentionArgs& a) {
  a.cache.dtype == FD_UINT8 ? run<T, true>(a) : run<T, false>(a);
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
  params.dtype == FD_FLOAT16 ? run<fp16>(args) : run<bf16>(args);
}

}  // namespace fd::cuda
