// From the caller's parameters to the kernel instances that serve them.
#include <utility>

#include "cuda/attention/common/heads.h"
#include "cuda/attention/common/kernels.h"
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
void run_if_chosen(const AttentionArgs& a) {
  if constexpr (has_kernel(kHeadDim, Format::kRotated, Format::Value::kBits)) {
    if (a.kernel_dim == kHeadDim) launch_attention<T, kHeadDim, Format>(a);
  }
}

template <typename T, typename Format, size_t... kSize>
void run(const AttentionArgs& a, std::index_sequence<kSize...>) {
  (run_if_chosen<T, kHeadDims[kSize], Format>(a), ...);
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
  with_format(params.dtype, params.cache.format, [&](auto type, auto format) {
    run<decltype(type), decltype(format)>(args, std::make_index_sequence<std::size(kHeadDims)>{});
  });
}

}  // namespace fd::cuda
