// Where the bytes of a strided block are, for the copy kernels.
#pragma once

#include <climits>
#include <cstdint>

#include "common/copy_shape.h"
#include "common/error.h"
#include "cuda/portable.cuh"

namespace fd::cuda {

// Divides numbers below 2^31 with a multiplication and a shift.
struct CopyDivisor {
  uint32_t factor;
  uint32_t shift;

  static CopyDivisor of(uint64_t divisor) {
    uint32_t shift = 0;
    while (uint64_t(1) << shift < divisor) ++shift;
    return {uint32_t((((uint64_t(1) << shift) - divisor) << 32) / divisor + 1), shift};
  }

  __device__ uint32_t divide(uint32_t n) const {
    return (uint32_t(uint64_t(n) * factor >> 32) + n) >> shift;
  }
};

enum class Access : int64_t {
  kWide,    // 16 bytes on both sides: rows
  kNarrow,  // 2 bytes on the device and 16 on the host: scales
  kBytes,
};

// An FdCopyShape. It has no padding, so that equal ones have equal bytes.
struct CopyStrides {
  // What one side adds to a place in the contiguous form, for each whole run and line before it.
  // A line is the runs along the inner axis.
  struct Gaps {
    int64_t run, line;
  };

  Gaps src, dst;
  CopyDivisor run_bytes, line_bytes;
  Access access;

  __device__ int64_t place(const Gaps& gaps, uint32_t at) const {
    return at + run_bytes.divide(at) * gaps.run + line_bytes.divide(at) * gaps.line;
  }
};
static_assert(sizeof(CopyStrides) == 56);

inline CopyStrides strides_of(const FdCopyTensor& tensor, FdRoute route) {
  const FdCopyShape& shape = tensor.shape;
  require(bytes_of(shape) <= INT_MAX, "a strided block must be smaller than 2 GiB");
  const auto gaps = [&](const int64_t* strides) {
    return CopyStrides::Gaps{shape.sizes[1] > 1 ? strides[1] - shape.run_bytes : 0,
                             shape.sizes[0] > 1 ? strides[0] - shape.sizes[1] * strides[1] : 0};
  };
  const CopyStrides::Gaps src = gaps(shape.src_strides), dst = gaps(shape.dst_strides);
  // The widest access that one side allows is the lowest set bit of these.
  const auto bits = [&](const void* base, int64_t stride, CopyStrides::Gaps side, bool on_host) {
    require(!on_host || (side.run | side.line) == 0, "blocks on the host must be contiguous");
    const int64_t runs = on_host ? 0 : shape.run_bytes | side.run | side.line;
    return intptr_t(base) | stride | runs | bytes_of(shape);
  };
  const int64_t from = bits(tensor.src, tensor.src_stride, src, route == FD_HOST_TO_DEVICE);
  const int64_t to = bits(tensor.dst, tensor.dst_stride, dst, route == FD_DEVICE_TO_HOST);
  const int64_t host = route == FD_HOST_TO_DEVICE   ? from
                       : route == FD_DEVICE_TO_HOST ? to
                                                    : bytes_of(shape);
  const Access access = (from | to) % 16 == 0                    ? Access::kWide
                        : (from | to) % 2 == 0 && host % 16 == 0 ? Access::kNarrow
                                                                 : Access::kBytes;
  return {src, dst, CopyDivisor::of(shape.run_bytes),
          CopyDivisor::of(shape.sizes[1] * shape.run_bytes), access};
}

// Piece `at` of a block, 2 bytes at a time. from(i) and to(i) are the addresses of its byte i.
template <typename From>
__device__ uint4 gather(From&& from, int at) {
  const auto word = [&](int i) {
    const uint32_t first = at * sizeof(uint4) + 4 * i;
    return *reinterpret_cast<const uint16_t*>(from(first)) |
           uint32_t(*reinterpret_cast<const uint16_t*>(from(first + 2))) << 16;
  };
  return {word(0), word(1), word(2), word(3)};
}

template <typename To>
__device__ void scatter(To&& to, int at, uint4 piece) {
  const uint32_t words[] = {piece.x, piece.y, piece.z, piece.w};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    *reinterpret_cast<uint16_t*>(to(at * sizeof(uint4) + 2 * i)) = words[i / 2] >> 16 * (i % 2);
  }
}

}  // namespace fd::cuda
