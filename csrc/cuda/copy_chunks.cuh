// The device's side of a scattered copy. It reads and writes pinned host memory and other
// processes' memory directly, so small pieces move as fast as large ones.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cuda/copy_strides.cuh"
#include "cuda/portable.cuh"
#include "fd_ops/memory.h"

namespace fd::cuda {

constexpr int kLoadsInFlight = 8;
constexpr int kNarrowInFlight = 2;  // the 1 KiB of scales of 8 heads and 64 tokens
// A warp's unit of work: part of one block of one tensor.
constexpr int kChunkBytes = kWarpLanes * kLoadsInFlight * sizeof(uint4);

// Within a device the grid has a warp for each chunk. Over the host link a few warps take many
// each: just enough to fill an H100's link. More thread blocks displace attention's, and more
// stores queue up inside the GPU in front of its loads, which makes decode several times slower.
template <FdRoute Route>
struct CopyGrid {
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
  const char* src;
  char* dst;
  int64_t src_stride;
  int64_t dst_stride;
  int64_t block_bytes;
  uint32_t first_chunk;
  uint32_t end_chunk;
  uint32_t first_pair;  // in the table's list of (source, destination) ids
  uint32_t strides;     // in the table's list of them, which is empty if every block is one run
};

// The table is CopySpan[num_spans], then CopyStrides[num_strides], then int2[].
struct CopyJob {
  const char* table;  // in device memory or in the kernel's parameters
  uint32_t num_spans;
  uint32_t num_strides;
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

// A warp copies 16-byte pieces from `first` on: kInFlight for each lane, or those before `end`.
// All the loads are ahead of the stores.
template <int kInFlight, typename Load, typename Store>
__device__ void copy_pieces(int first, int end, int lane, Load&& load, Store&& store) {
  uint4 held[kInFlight] = {};  // or the compiler keeps them from one chunk to the next, and spills
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    const int at = first + i * kWarpLanes + lane;
    if (at < end) held[i] = load(at);
  }
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    const int at = first + i * kWarpLanes + lane;
    if (at < end) store(at, held[i]);
  }
}

// Streaming loads and stores, which leave the L2 cache to the model.
__device__ inline void copy_chunk(const char* src, char* dst, int bytes, int lane) {
  if ((uintptr_t(src) | uintptr_t(dst) | bytes) % sizeof(uint4) != 0) {
    for (int i = lane; i < bytes; i += kWarpLanes) dst[i] = src[i];
    return;
  }
  copy_pieces<kLoadsInFlight>(
      0, bytes / sizeof(uint4), lane,
      [&](int at) { return load_streaming(reinterpret_cast<const uint4*>(src) + at); },
      [&](int at, uint4 piece) { store_streaming(reinterpret_cast<uint4*>(dst) + at, piece); });
}

// The `bytes` from `offset` on, counted in the contiguous form, of the blocks at `src` and `dst`.
// The host's side is in that form, so a warp's access to it is one piece of memory, however short
// the runs are on the device.
template <FdRoute Route>
__device__ void copy_strided_chunk(const CopyStrides strides, const char* src, char* dst,
                                   uint32_t offset, int bytes, int lane) {
  const auto from = [&](uint32_t at) {
    return Route == FD_HOST_TO_DEVICE ? src + at : src + strides.place(strides.src, at);
  };
  const auto to = [&](uint32_t at) {
    return Route == FD_DEVICE_TO_HOST ? dst + at : dst + strides.place(strides.dst, at);
  };
  const auto load = [&](int at) {
    return load_streaming(reinterpret_cast<const uint4*>(from(at * sizeof(uint4))));
  };
  const auto store = [&](int at, uint4 piece) {
    store_streaming(reinterpret_cast<uint4*>(to(at * sizeof(uint4))), piece);
  };
  const int begin = offset / sizeof(uint4), end = (offset + bytes) / sizeof(uint4);
  if (strides.access == Access::kWide) {
    copy_pieces<kLoadsInFlight>(begin, end, lane, load, store);
  } else if (strides.access == Access::kNarrow) {
#pragma unroll 1
    for (int first = begin; first < end; first += kNarrowInFlight * kWarpLanes) {
      copy_pieces<kNarrowInFlight>(
          first, end, lane,
          [&](int at) { return Route == FD_HOST_TO_DEVICE ? load(at) : gather(from, at); },
          [&](int at, uint4 piece) {
            Route == FD_DEVICE_TO_HOST ? store(at, piece) : scatter(to, at, piece);
          });
    }
  } else {
#pragma unroll 1
    for (uint32_t i = offset + lane; i < offset + bytes; i += kWarpLanes) *to(i) = *from(i);
  }
}

// This warp's share of the job, in rising order. It calls before(chunk) ahead of each. A job
// without strides has a kernel of its own, which does not pay for them.
template <FdRoute Route, bool kStrided, typename Before>
__device__ void copy_chunks(const CopyJob& job, Before&& before) {
  constexpr int kWarps = CopyGrid<Route>::kWarps;
  const CopySpan* spans = reinterpret_cast<const CopySpan*>(job.table);
  const CopyStrides* strides = reinterpret_cast<const CopyStrides*>(spans + job.num_spans);
  const int2* pairs = reinterpret_cast<const int2*>(strides + (kStrided ? job.num_strides : 0));
  const CopySpan* found = spans;
  CopySpan span{};
  for (uint32_t chunk = blockIdx.x * kWarps + threadIdx.x / kWarpLanes; chunk < job.num_chunks;
       chunk += gridDim.x * kWarps) {
    before(chunk);
    if (chunk >= span.end_chunk) found = &span_of(spans, job.num_spans, chunk);
    // The strides need the registers that would hold the span from one chunk to the next.
    if (kStrided || chunk >= span.end_chunk) span = *found;
    const uint32_t per_block = chunks_in(span.block_bytes);
    const uint32_t index = chunk - span.first_chunk;
    const int2 ids = pairs[span.first_pair + index / per_block];
    const int64_t offset = int64_t(index % per_block) * kChunkBytes;
    const char* src = span.src + ids.x * span.src_stride;
    char* dst = span.dst + ids.y * span.dst_stride;
    const int bytes = min(int64_t(kChunkBytes), span.block_bytes - offset);
    const int lane = threadIdx.x % kWarpLanes;
    if (kStrided) {
      copy_strided_chunk<Route>(strides[span.strides], src, dst, offset, bytes, lane);
    } else {
      copy_chunk(src + offset, dst + offset, bytes, lane);
    }
    if (!CopyGrid<Route>::kOverHostLink) return;
  }
}

}  // namespace fd::cuda
