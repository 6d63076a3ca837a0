// The Iluvatar library's function table. Memory, streams and swaps are those of csrc/cuda.
#include <algorithm>
#include <atomic>
#include <string_view>

#include "cuda/memory.h"
#include "fd_ops/device_api.h"
#include "iluvatar/launch.h"
#include "iluvatar/ops.h"

namespace fd::iluvatar {
namespace {

constexpr bool kHasVendorKernel = FD_OPS_IXINFER;
std::atomic<bool> vendor_selected{false};

const char* kernel_sets() { return kHasVendorKernel ? "portable,ixinfer" : "portable"; }

void select_kernels(std::string_view name) {
  require(name == "portable" || (kHasVendorKernel && name == "ixinfer"),
          "the Iluvatar kernel set must be one of ", kernel_sets(), ", got ", name,
          name == "ixinfer" ? ": ixinfer.h was not found when the library was built" : "");
  vendor_selected = name == "ixinfer";
}

// Enough for either kernel: which one runs also depends on the outputs, which a plan does not know.
int64_t plan_bytes(const FdAttentionParams& params) {
  int64_t bytes = scratch_bytes(params);
#if FD_OPS_IXINFER
  if (vendor_selected) bytes = std::max(bytes, ixinfer::scratch_bytes(params));
#endif
  return bytes;
}

void attend(const FdAttentionParams& params) {
  if (params.num_tokens == 0) return;
  const int64_t bytes = plan_bytes(params);
  require(params.plan_size >= bytes, "plan must hold ", bytes, " bytes for this batch, got ",
          params.plan_size);
  require_aligned("q", params.q);
  const DeviceGuard guard(params.queue.device_id);
#if FD_OPS_IXINFER
  if (vendor_selected && ixinfer::serves(params)) return ixinfer::attention(params);
#endif
  attention(params);
}

FdDeviceApi make_table() {
  FdDeviceApi api{};
  api.abi_version = FD_ABI_VERSION;
  api.last_error = last_error;
  api.device_count = [](int32_t* n) { return guarded([&] { *n = cuda::device_count(); }); };
  api.kernel_sets = kernel_sets;
  api.select_kernels = [](const char* name) { return guarded([&] { select_kernels(name); }); };
  api.write_cache = [](const FdWriteCacheParams* p) { return guarded([&] { write_cache(*p); }); };
  api.plan_bytes = [](const FdAttentionParams* p, int64_t* bytes) {
    return guarded([&] { *bytes = plan_bytes(*p); });
  };
  api.plan_attention = [](const FdAttentionParams*) { return FD_OK; };
  api.attention = [](const FdAttentionParams* p) { return guarded([&] { attend(*p); }); };
  api.check_errors = [](FdQueue queue) { return guarded([&] { cuda::check_errors(queue); }); };
  api.memory = cuda::memory_api();
  return api;
}

}  // namespace
}  // namespace fd::iluvatar

const FdDeviceApi* fd_device_api() {
  static const FdDeviceApi api = fd::iluvatar::make_table();
  return &api;
}
