// One struct for each way of storing a row:
//
//   kBits         of one stored value
//   kRotated      whether it has rotate_query(), restore_output() and as_integers()
//   kAllowsTwins  whether bfloat16 holds its elements exactly
//   Element       what attention's products read
//   kScaleFactor  what a stored scale is multiplied by, for those elements; 0 without scales
//   readable()    a step's stored rows as rows of Element
//   copies()      whether a row of this model dtype is stored as it is
//   write_row()   stores a row, which it may change, and its scale
#pragma once

#include "cpu/kernels/integer_rows.h"

namespace fd::cpu::FD_ISA {

template <typename Stored, FdDtype kDtype>
struct FloatCache {
  static constexpr int kBits = 8 * Stored::kBytes;
  static constexpr bool kRotated = false;
  static constexpr bool kAllowsTwins = kDtype == FD_BFLOAT16;
  using Element = Stored;
  static constexpr float kScaleFactor = 0;

  static Runs readable(const Runs& stored, int, Workspace&) { return stored; }
  static bool copies(FdDtype dtype) { return dtype == kDtype; }
  static void write_row(const FdWriteCacheParams&, float* row, int count, char* to, char*) {
    write_floats<Stored>(row, count, to);
  }
};

struct Fp8Cache {
  static constexpr int kBits = 8;
  static constexpr bool kRotated = false;
  static constexpr bool kAllowsTwins = true;
  using Element = Float16;
  static constexpr float kScaleFactor = E4M3::kHalfFactor;

  static Runs readable(const Runs& stored, int head_dim, Workspace& workspace) {
    return widen_runs<kStrip>(stored, head_dim, workspace,
                              [](const char* from, char* to) { E4M3::widen_strip(from, to); });
  }

  static bool copies(FdDtype) { return false; }

  static void write_row(const FdWriteCacheParams& p, float* row, int count, char* to,
                        char* scale_to) {
    const float scale = scale_for(p, absmax(row, count));
    write_scale(p.cache.scale_dtype, scale, scale_to);
    update_vectors(row, count,
                   [=](Floats x, int) { return scale == 0 ? Floats{} : x * (1 / scale); });
    write_floats<E4M3>(row, count, to);
  }

 private:
  static float scale_for(const FdWriteCacheParams& p, float absmax) {
    if (absmax == 0) return 0;
    const float largest = largest_of(p.dtype);
    const float scale =
        round_up(p.cache.scale_dtype, greater(absmax / E4M3::kLargest, __FLT_MIN__));
    return E4M3::kLargest * scale > largest ? greater(scale, largest / 256) : scale;
  }
};

// For the formats that store K and V alike, and unrotated.
template <typename Body>
FD_INLINE void with_cache_format(const FdCache& cache, Body body) {
  switch (cache.format) {
    case FD_FORMAT_FP32:
      return body(FloatCache<Float32, FD_FLOAT32>{});
    case FD_FORMAT_FP16:
      return body(FloatCache<Float16, FD_FLOAT16>{});
    case FD_FORMAT_BF16:
      return body(FloatCache<BFloat16, FD_BFLOAT16>{});
    case FD_FORMAT_FP8:
      return body(Fp8Cache{});
    default:
      return;
  }
}

// Calls body(the struct of K's rows, that of V's).
template <typename Body>
FD_INLINE void with_row_formats(const FdCache& cache, Body body) {
  switch (cache.format) {
    case FD_FORMAT_INT8:
      return body(IntegerCache<Int8Row>{}, IntegerCache<Int8Row>{});
    case FD_FORMAT_K8V4:
      return body(IntegerCache<Int8Row>{}, IntegerCache<Int4Row>{});
    case FD_FORMAT_INT4:
      return body(IntegerCache<Int4Row, /*kTurns=*/true>{}, IntegerCache<Int4Row>{});
    default:
      return with_cache_format(cache, [&](auto format) { body(format, format); });
  }
}

}  // namespace fd::cpu::FD_ISA
