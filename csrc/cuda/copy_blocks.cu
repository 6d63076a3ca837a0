// Copies scattered blocks of many tensors in one launch. The kernel reads and writes pinned host
// memory and other processes' memory directly, so small pieces move as fast as large ones.
#include <algorithm>
#include <climits>
#include <cstring>
#include <vector>

#include "cuda/copy_staging.h"
#include "cuda/memory.h"
#include "cuda/portable.cuh"
#include "cuda/runtime.h"

namespace fd::cuda {
namespace {

constexpr int kLanes = kWarpLanes;
constexpr int kLoadsInFlight = 8;
// A warp's unit of work: part of one block of one tensor.
constexpr int kChunkBytes = kLanes * kLoadsInFlight * sizeof(uint4);

// Within a device the grid has a warp for each chunk. Over the host link a few warps take many
// each: just enough to fill an H100's link. More thread blocks displace attention's, and more
// stores queue up inside the GPU in front of its loads, which makes decode several times slower.
template <FdRoute Route>
struct Shape {
  static constexpr bool kOverHostLink = Route != FD_DEVICE_TO_DEVICE;
  static constexpr int kHostLinkGrid = Route == FD_HOST_TO_DEVICE ? 6 : 3;
  static constexpr int kThreads = Route == FD_HOST_TO_DEVICE ? 384 : 256;
  static constexpr int kBlocksPerSm = kOverHostLink ? 2 : 4;
  static constexpr int kWarps = kThreads / kLanes;
};

// One tensor's share of the launch's chunks, which are numbered by tensor, block and offset.
struct Span {
  FdCopyTensor tensor;
  uint32_t first_chunk;
  uint32_t end_chunk;
  uint32_t first_pair;  // in the table's list of (source, destination) ids
};

// The table is Span[num_spans], then int2[]. A small one travels in the kernel's parameters.
struct Job {
  const char* staged_table;  // null if the table is inline
  uint32_t num_spans;
  uint32_t num_chunks;
  alignas(Span) char inline_table[4064];
};
static_assert(sizeof(Job) <= 4096, "the limit on a kernel's parameters");

__host__ __device__ uint32_t chunks_in(int64_t block_bytes) {
  return (block_bytes + kChunkBytes - 1) / kChunkBytes;
}

__device__ const Span& span_of(const Span* spans, uint32_t count, uint32_t chunk) {
  while (count > 1) {
    const uint32_t half = count / 2;
    if (spans[half].first_chunk <= chunk) spans += half;
    count -= half;
  }
  return *spans;
}

// Streaming loads and stores, which leave the L2 cache to the model.
__device__ void copy_chunk(const char* src, char* dst, int bytes, int lane) {
  if ((uintptr_t(src) | uintptr_t(dst) | bytes) % sizeof(uint4) != 0) {
    for (int i = lane; i < bytes; i += kLanes) dst[i] = src[i];
    return;
  }
  const int count = bytes / sizeof(uint4);
  uint4 held[kLoadsInFlight];
#pragma unroll
  for (int i = 0; i < kLoadsInFlight; ++i) {
    const int at = i * kLanes + lane;
    if (at < count) held[i] = load_streaming(reinterpret_cast<const uint4*>(src) + at);
  }
#pragma unroll
  for (int i = 0; i < kLoadsInFlight; ++i) {
    const int at = i * kLanes + lane;
    if (at < count) store_streaming(reinterpret_cast<uint4*>(dst) + at, held[i]);
  }
}

template <FdRoute Route>
__global__ void __launch_bounds__(Shape<Route>::kThreads, Shape<Route>::kBlocksPerSm)
    copy_kernel(const FD_GRID_CONSTANT Job job) {
  constexpr int kWarps = Shape<Route>::kWarps;
  const char* table = job.staged_table ? job.staged_table : job.inline_table;
  const Span* spans = reinterpret_cast<const Span*>(table);
  const int2* pairs = reinterpret_cast<const int2*>(spans + job.num_spans);
  Span span{};
  for (uint32_t chunk = blockIdx.x * kWarps + threadIdx.x / kLanes; chunk < job.num_chunks;
       chunk += gridDim.x * kWarps) {
    if (chunk >= span.end_chunk) span = span_of(spans, job.num_spans, chunk);
    const FdCopyTensor& tensor = span.tensor;
    const uint32_t per_block = chunks_in(tensor.block_bytes);
    const uint32_t index = chunk - span.first_chunk;
    const int2 ids = pairs[span.first_pair + index / per_block];
    const int64_t offset = int64_t(index % per_block) * kChunkBytes;
    copy_chunk(static_cast<const char*>(tensor.src) + ids.x * tensor.src_stride + offset,
               static_cast<char*>(tensor.dst) + ids.y * tensor.dst_stride + offset,
               min(int64_t(kChunkBytes), tensor.block_bytes - offset), threadIdx.x % kLanes);
    if (!Shape<Route>::kOverHostLink) return;
  }
}

template <FdRoute Route>
void launch_copy(Job& job, cudaStream_t stream) {
  using S = Shape<Route>;
  int grid = (job.num_chunks + int64_t(S::kWarps) - 1) / S::kWarps;
  if (S::kOverHostLink) grid = std::min(grid, int(S::kHostLinkGrid));
  void* arguments[] = {&job};
  check(cudaLaunchKernel(copy_kernel<Route>, grid, S::kThreads, arguments, 0, stream),
        "launch the block copy");
}

// Returns the table, and puts its counts in `job`.
std::vector<char> build_table(const FdCopyParams& params, Job& job) {
  std::vector<Span> spans;
  size_t num_pairs = 0;
  int64_t num_chunks = 0;
  for (int g = 0; g < params.num_groups; ++g) {
    const FdCopyGroup& group = params.groups[g];
    for (int t = 0; t < group.num_tensors && group.num_ids > 0; ++t) {
      const FdCopyTensor& tensor = group.tensors[t];
      if (tensor.block_bytes == 0) continue;
      const uint32_t first_chunk = num_chunks;
      num_chunks += int64_t(group.num_ids) * chunks_in(tensor.block_bytes);
      require(num_chunks <= INT_MAX, "too many blocks for one copy");
      spans.push_back({tensor, first_chunk, uint32_t(num_chunks), uint32_t(num_pairs)});
    }
    num_pairs += group.num_ids;
  }
  job.num_spans = spans.size();
  job.num_chunks = num_chunks;

  std::vector<char> table(spans.size() * sizeof(Span) + num_pairs * sizeof(int2));
  Span* end = std::copy(spans.begin(), spans.end(), reinterpret_cast<Span*>(table.data()));
  int2* pair = reinterpret_cast<int2*>(end);
  for (int g = 0; g < params.num_groups; ++g) {
    const FdCopyGroup& group = params.groups[g];
    for (int i = 0; i < group.num_ids; ++i) *pair++ = {group.src_ids[i], group.dst_ids[i]};
  }
  return table;
}

}  // namespace

void copy_blocks(const FdCopyParams& params) {
  Job job{};
  const std::vector<char> table = build_table(params, job);
  if (job.num_chunks == 0) return;

  const auto launch_on_route = params.route == FD_DEVICE_TO_HOST ? launch_copy<FD_DEVICE_TO_HOST>
                               : params.route == FD_HOST_TO_DEVICE
                                   ? launch_copy<FD_HOST_TO_DEVICE>
                                   : launch_copy<FD_DEVICE_TO_DEVICE>;
  const auto launch = [&](const char* staged_table) {
    job.staged_table = staged_table;
    launch_on_route(job, stream_of(params.queue));
  };
  if (table.size() <= sizeof(job.inline_table)) {
    std::memcpy(job.inline_table, table.data(), table.size());
    launch(nullptr);
  } else {
    static TableStaging staging;
    staging.with_table(params.queue, table.data(), table.size(), launch);
  }
}

}  // namespace fd::cuda
