// The device's side of a scattered copy. It reads and writes pinned host memory and other
// processes' memory directly, so small pieces move as fast as large ones.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cuda/portable.cuh"
#include "fd_ops/memory.h"

namespace fd::cuda {

constexpr int kLoadsInFlight = 8;
// A warp's unit of work: part of one block of one tensor.
constexpr int kChunkBytes = kWarpLanes * kLoadsInFlight * sizeof(uint4);

// Within a device the grid has a warp for each chunk. Over the host link a few warps take many
// each: just enough to fill an H100's link. More thread blocks displace attention's, and more
// stores queue up inside the GPU in front of its loads, which makes decode several times slower.
template <FdRoute Route>
struct CopyShape {
  static constexpr bool kOverHostLink = Route != FD_DEVICE_TO_DEVICE;
  static constexpr int kHostLinkGrid = Route == FD_HOST_TO_DEVICE ? 6 : 2;
  static constexpr int kThreads = Route == FD_HOST_TO_DEVICE ? 384 : kOverHostLink ? 320 : 256;
  static constexpr int kBlocksPerSm = kOverHostLink ? 2 : 4;
  static constexpr int kWarps = kThreads / kWarpLanes;

  static int grid(uint32_t num_chunks) {
    const int warp_each = (num_chunks + int64_t(kWarps) - 1) / kWarps;
    return kOverHostLink ? std::min(warp_each, int(kHostLinkGrid)) : warp_each;
  }
};

// One tensor's share of the launch's chunks, which are numbered by tensor, block and offset.
struct CopySpan {
  FdCopyTensor tensor;
  uint32_t first_chunk;
  uint32_t end_chunk;
  uint32_t first_pair;  // in the table's list of (source, destination) ids
};

// The table is CopySpan[num_spans], then int2[].
struct CopyJob {
  const char* table;  // in device memory or in the kernel's parameters
  uint32_t num_spans;
  uint32_t num_chunks;
};

__host__ __device__ inline uint32_t chunks_in(int64_t block_bytes) {
  return (block_bytes + kChunkBytes - 1) / kChunkBytes;
}

__device__ inline const CopySpan& span_of(const CopySpan* spans, uint32_t count, uint32_t chunk) {
  while (count > 1) {
    const uint32_t half = count / 2;
    if (spans[half].first_chunk <= chunk) spans += half;
    count -= half;
  }
  return *spans;
}

// Streaming loads and stores, which leave the L2 cache to the model.
__device__ inline void copy_chunk(const char* src, char* dst, int bytes, int lane) {
  if ((uintptr_t(src) | uintptr_t(dst) | bytes) % sizeof(uint4) != 0) {
    for (int i = lane; i < bytes; i += kWarpLanes) dst[i] = src[i];
    return;
  }
  const int count = bytes / sizeof(uint4);
  uint4 held[kLoadsInFlight];
#pragma unroll
  for (int i = 0; i < kLoadsInFlight; ++i) {
    const int at = i * kWarpLanes + lane;
    if (at < count) held[i] = load_streaming(reinterpret_cast<const uint4*>(src) + at);
  }
#pragma unroll
  for (int i = 0; i < kLoadsInFlight; ++i) {
    const int at = i * kWarpLanes + lane;
    if (at < count) store_streaming(reinterpret_cast<uint4*>(dst) + at, held[i]);
  }
}

// This warp's share of the job, in rising order. It calls before(chunk) ahead of each.
template <FdRoute Route, typename Before>
__device__ void copy_chunks(const CopyJob& job, Before&& before) {
  constexpr int kWarps = CopyShape<Route>::kWarps;
  const CopySpan* spans = reinterpret_cast<const CopySpan*>(job.table);
  const int2* pairs = reinterpret_cast<const int2*>(spans + job.num_spans);
  CopySpan span{};
  for (uint32_t chunk = blockIdx.x * kWarps + threadIdx.x / kWarpLanes; chunk < job.num_chunks;
       chunk += gridDim.x * kWarps) {
    before(chunk);
    if (chunk >= span.end_chunk) span = span_of(spans, job.num_spans, chunk);
    const FdCopyTensor& tensor = span.tensor;
    const uint32_t per_block = chunks_in(tensor.block_bytes);
    const uint32_t index = chunk - span.first_chunk;
    const int2 ids = pairs[span.first_pair + index / per_block];
    const int64_t offset = int64_t(index % per_block) * kChunkBytes;
    copy_chunk(static_cast<const char*>(tensor.src) + ids.x * tensor.src_stride + offset,
               static_cast<char*>(tensor.dst) + ids.y * tensor.dst_stride + offset,
               min(int64_t(kChunkBytes), tensor.block_bytes - offset), threadIdx.x % kWarpLanes);
    if (!CopyShape<Route>::kOverHostLink) return;
  }
}

}  // namespace fd::cuda
