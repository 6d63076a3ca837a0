// The cache formats of the CUDA kernels: one struct each, and a line in with_format.
#pragma once

#include "common/error.h"
#include "cuda/codes.cuh"

namespace fd::cuda {

// A quantised format stores a code for each value and a scale for each row. A rotated one does that
// to rows that have been through hadamard.cuh.
template <typename KeyCodes, typename ValueCodes, bool kRotates = false>
struct FormatOf {
  using Key = KeyCodes;
  using Value = ValueCodes;
  static constexpr bool kQuantized = Key::kBits < 16, kRotated = kRotates;
  static constexpr bool kGathered = false, kWidened = false;
  static constexpr int kStoredKeyBits = Key::kBits, kStoredValueBits = Value::kBits;

  __host__ __device__ static constexpr int bits(bool of_v) {
    return of_v ? Value::kBits : Key::kBits;
  }
  __host__ __device__ static constexpr int bytes_of(bool of_v, int columns) {
    return kQuantized ? columns >> (bits(of_v) == 4) : 2 * columns;
  }
};

struct Plain : FormatOf<Floats, Floats> {};
struct Fp8 : FormatOf<E4m3Codes, E4m3Codes> {};
struct Int8 : FormatOf<Int8Codes, Int8Codes, /*kRotates=*/true> {};
struct K8v4 : FormatOf<Int8Codes, Int4Codes, /*kRotates=*/true> {};
struct Int4 : FormatOf<Int4Codes, Int4Codes, /*kRotates=*/true> {};

// The same rows, read from a list of slots instead of a block table (attention/common/gather.cuh).
template <typename Format>
struct Gathered : Format {
  static constexpr bool kGathered = true;
};
using GatheredPlain = Gathered<Plain>;
using GatheredFp8 = Gathered<Fp8>;

// Quantised rows that have been copied to scratch in 16 bits (attention/sm90/grid_widener.cuh).
template <typename Format>
struct Widened : FormatOf<Floats, Floats, Format::kRotated> {
  static constexpr bool kQuantized = true, kWidened = true;
  static constexpr int kStoredKeyBits = Format::Key::kBits, kStoredValueBits = Format::Value::kBits;
};

// Calls visit(T{}, Format{}) with the model's type and the cache's format.
template <typename Visit>
void with_format(FdDtype dtype, FdCacheFormat format, Visit visit) {
  const auto with_type = [&](auto tag) {
    dtype == FD_FLOAT16 ? visit(fp16{}, tag) : visit(bf16{}, tag);
  };
  switch (format) {
    case FD_FORMAT_FP16:
    case FD_FORMAT_BF16:
      return with_type(Plain{});
    case FD_FORMAT_FP8:
      return with_type(Fp8{});
    case FD_FORMAT_INT8:
      return with_type(Int8{});
    case FD_FORMAT_K8V4:
      return with_type(K8v4{});
    case FD_FORMAT_INT4:
      return with_type(Int4{});
    default:
      fail(FD_INVALID_ARGUMENT, "the CUDA kernels lack this cache format");
  }
}

}  // namespace fd::cuda
