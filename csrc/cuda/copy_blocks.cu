// Copies scattered blocks of many tensors in one launch.
#include <cstring>

#include "cuda/copy_staging.h"
#include "cuda/copy_table.cuh"
#include "cuda/memory.h"
#include "cuda/runtime.h"

namespace fd::cuda {
namespace {

struct Parameters {
  CopyJob job;  // its table is null if it is small enough to travel here
  alignas(CopySpan) char inline_table[4064];
};
static_assert(sizeof(Parameters) <= 4096, "the limit on a kernel's parameters");

template <FdRoute Route, bool kStrided>
__global__ void __launch_bounds__(CopyGrid<Route>::kThreads, CopyGrid<Route>::kBlocksPerSm)
    copy_kernel(const FD_GRID_CONSTANT Parameters parameters) {
  CopyJob job = parameters.job;
  if (!job.table) job.table = parameters.inline_table;
  copy_chunks<Route, kStrided>(job, [](uint32_t) {});
}

template <FdRoute Route>
void launch_copy(Parameters& parameters, cudaStream_t stream) {
  using Grid = CopyGrid<Route>;
  void* arguments[] = {&parameters};
  const auto kernel =
      parameters.job.num_strides ? copy_kernel<Route, true> : copy_kernel<Route, false>;
  check(cudaLaunchKernel(kernel, Grid::grid(parameters.job.num_chunks), Grid::kThreads, arguments,
                         0, stream),
        "launch the block copy");
}

}  // namespace

void copy_blocks(const FdCopyParams& params) {
  const CopyTable table(params);
  if (table.num_chunks() == 0) return;

  const auto launch_on_route = params.route == FD_DEVICE_TO_HOST ? launch_copy<FD_DEVICE_TO_HOST>
                               : params.route == FD_HOST_TO_DEVICE
                                   ? launch_copy<FD_HOST_TO_DEVICE>
                                   : launch_copy<FD_DEVICE_TO_DEVICE>;
  Parameters parameters{};
  const auto launch = [&](const char* staged_table) {
    parameters.job = table.job(staged_table);
    launch_on_route(parameters, stream_of(params.queue));
  };
  if (table.bytes.size() <= sizeof(parameters.inline_table)) {
    std::memcpy(parameters.inline_table, table.bytes.data(), table.bytes.size());
    launch(nullptr);
  } else {
    TableStaging::shared().with_table(params.queue, table.bytes, launch);
  }
}

}  // namespace fd::cuda
