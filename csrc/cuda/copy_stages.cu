// A copy to or from the host whose stages can be waited for while it runs. Each warp counts itself
// out of a stage, and a second stream waits for the full count and records an event. A launch for
// each stage would drain the host link every time, and on a busy card wait for an SM again.
#include <cuda.h>

#include <vector>

#include "cuda/copy_staging.h"
#include "cuda/copy_table.cuh"
#include "cuda/memory.h"
#include "cuda/runtime.h"

namespace fd::cuda {
namespace {

struct Stage {
  uint32_t end_chunk;
  uint32_t warps_done;
};

template <FdRoute Route, bool kStrided>
__global__ void __launch_bounds__(CopyGrid<Route>::kThreads, CopyGrid<Route>::kBlocksPerSm)
    copy_in_stages_kernel(const CopyJob job, Stage* stage, const Stage* end) {
  uint32_t end_chunk = stage->end_chunk;
  const auto leave_stages_before = [&](uint32_t chunk) {
    if (chunk < end_chunk) return;
    __syncwarp();
    const bool leader = threadIdx.x % kWarpLanes == 0;
    if (leader) __threadfence_system();
    while (chunk >= end_chunk) {
      if (leader) atomicAdd(&stage->warps_done, 1);
      end_chunk = ++stage < end ? stage->end_chunk : UINT_MAX;
    }
  };
  copy_chunks<Route, kStrided>(job, leave_stages_before);
  leave_stages_before(job.num_chunks);
}

// New events, which are destroyed unless they are handed over.
class Events {
 public:
  Events() = default;
  Events(const Events&) = delete;
  ~Events() {
    for (cudaEvent_t event : events_) cudaEventDestroy(event);
  }

  cudaEvent_t add() {
    cudaEvent_t event;
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
    return events_.emplace_back(event);
  }

  void hand_over(void** to) {
    std::copy(events_.begin(), events_.end(), to);
    events_.clear();
  }

 private:
  std::vector<cudaEvent_t> events_;
};

bool driver_has_launch_events() {
  static const bool has = [] {
    int version = 0;
    check(cudaDriverGetVersion(&version), "read the driver's version");
    return version >= 12030;
  }();
  return has;
}

// Returns the number of warps. CUDA does not see that a wait for a counter depends on the kernel,
// and could deadlock by putting the wait first. So the watcher is held until the kernel has begun.
template <FdRoute Route>
uint32_t launch(const CopyJob& job, Stage* counters, const FdCopyStages& stages,
                cudaStream_t stream) {
  using Grid = CopyGrid<Route>;
  const unsigned grid = Grid::grid(job.num_chunks);
  Events begun;
  cudaLaunchAttribute attribute{cudaLaunchAttributeLaunchCompletionEvent};
  const cudaEvent_t event = attribute.val.launchCompletionEvent.event = begun.add();
  const cudaLaunchConfig_t config{grid, Grid::kThreads, 0, stream, &attribute, 1};
  const auto kernel =
      job.num_strides ? copy_in_stages_kernel<Route, true> : copy_in_stages_kernel<Route, false>;
  check(cudaLaunchKernelEx(&config, kernel, job, counters, counters + stages.count),
        "launch the block copy");
  check(cudaStreamWaitEvent(cudaStream_t(stages.watcher), event), "make a stream wait");
  return grid * Grid::kWarps;
}

// `stream` then waits for the watcher, so that the counters are not reused under it.
void watch(uint32_t warps, Stage* counters, const FdCopyStages& stages, cudaStream_t stream,
           Events& events) {
  using WaitValue = CUresult (*)(CUstream, CUdeviceptr, cuuint32_t, unsigned);
  static const auto wait_value = driver_function<WaitValue>("cuStreamWaitValue32");
  const auto watcher = cudaStream_t(stages.watcher);
  cudaEvent_t event = nullptr;
  for (int i = 0; i < stages.count; ++i) {
    const CUresult status =
        wait_value(watcher, CUdeviceptr(&counters[i].warps_done), warps, CU_STREAM_WAIT_VALUE_GEQ);
    if (status != CUDA_SUCCESS) {
      fail(FD_DEVICE_ERROR, "CUDA could not wait for a layer: driver error ", int{status});
    }
    check(cudaEventRecord(event = events.add(), watcher), "record an event");
  }
  check(cudaStreamWaitEvent(stream, event), "make a stream wait");
}

}  // namespace

bool copy_in_stages(const FdCopyParams& params, const FdCopyStages& stages) {
  const cudaStream_t stream = stream_of(params.queue);
  CopyTable table(params);
  if (table.num_chunks() == 0 || !driver_has_launch_events() || is_capturing(stream)) return false;

  std::vector<Stage> zeroed;
  for (int i = 0; i < stages.count; ++i) {
    zeroed.push_back({table.chunks_before.at(stages.ends[i]), 0});
  }
  require(!zeroed.empty(), "a copy must have a stage");
  const size_t offset = table.append(zeroed);

  Events events;
  TableStaging::shared().with_table(params.queue, table.bytes, [&](char* staged) {
    const CopyJob job = table.job(staged);
    Stage* counters = reinterpret_cast<Stage*>(staged + offset);
    try {
      const auto start =
          params.route == FD_DEVICE_TO_HOST ? launch<FD_DEVICE_TO_HOST> : launch<FD_HOST_TO_DEVICE>;
      watch(start(job, counters, stages, stream), counters, stages, stream, events);
    } catch (...) {
      // The caller gets no event, and will take the table and the blocks to be idle.
      cudaStreamSynchronize(stream);
      cudaStreamSynchronize(cudaStream_t(stages.watcher));
      throw;
    }
  });
  events.hand_over(stages.events);
  return true;
}

}  // namespace fd::cuda
