// From a row's values to its scale and its codes. A group of lanes holds the row, in chunks.
#pragma once

#include <cfloat>

#include "cuda/formats.cuh"
#include "cuda/hadamard.cuh"

namespace fd::cuda {

constexpr int kChunk = 8;  // values in a lane's 16 bytes

struct Chunk {
  float x[kChunk];
};

// A scale is float32 or of the model's type T. This is the least that is not below `scale`, or
// else the largest.
template <typename T>
__device__ inline float round_up(float scale, FdDtype scale_dtype) {
  if (scale_dtype == FD_FLOAT32) return scale;
  scale = fminf(scale, kLargestOf<T>);
  return std::is_same_v<T, fp16> ? __half2float(__float2half_ru(scale))
                                 : __bfloat162float(__float2bfloat16_ru(scale));
}

// write_cache.h gives the rule.
template <typename T>
__device__ inline float fp8_scale(float absmax, FdDtype scale_dtype) {
  if (absmax == 0.f || isnan(absmax)) return absmax;
  const float scale =
      round_up<T>(fmaxf(__fdiv_rn(absmax, E4m3Codes::kLargest), FLT_MIN), scale_dtype);
  return E4m3Codes::kLargest * scale > kLargestOf<T> ? fmaxf(scale, kLargestOf<T> / 256) : scale;
}

// `inverse` is 1 / scale, or 0 for a scale of 0.
__device__ inline uint2 fp8_codes(const Chunk& c, float inverse) {
  const uint32_t kept = inverse == 0.f ? 0 : ~0u;  // faster than a branch
  const auto pair = [&](int i) {
    return E4m3Codes::encode(c.x[i] * inverse, c.x[i + 1] * inverse);
  };
  return {(pair(0) | pair(2) << 16) & kept, (pair(4) | pair(6) << 16) & kept};
}

// A row of an integer format, by the rules of common/integer_rows.h. Its kLanes lanes have kPasses
// chunks each, which are zero past its end. The whole warp takes part, whatever each group holds.
template <typename T, typename Format, int kLanes, int kPasses>
class IntegerRow {
 public:
  float scale;
  uint2 codes[kPasses];  // as `load_eight` gives them

  __device__ IntegerRow(const Chunk (&row)[kPasses], int columns, bool of_v, FdDtype scale_dtype)
      : columns_(columns) {
#pragma unroll
    for (int p = 0; p < kPasses; ++p) {
      z_[p] = row[p];
      Hadamard<kLongestRun / kChunk, kChunk>(columns).spread(z_[p].x);
    }
    for_each_value([&](int p, int i) { absmax_ = max_or_nan(absmax_, fabsf(z_[p].x[i])); });
    absmax_ = over_row(absmax_, [](float a, float b) { return max_or_nan(a, b); });
    const bool narrow = Format::bits(of_v) == 4;
    if (Format::Value::kBits == 4) encode(Int4Row{}, row, of_v);
    if (!narrow) encode(Int8Row{}, scale_dtype);
    if (absmax_ >= kSmallestAbsmax && absmax_ < INFINITY) return;
    scale = absmax_ < kSmallestAbsmax ? 0.f : NAN;
#pragma unroll
    for (uint2& eight : codes)
      eight = narrow ? uint2{0x88888888, 0} : uint2{0x80808080, 0x80808080};
  }

 private:
  template <typename Visit>
  __device__ void for_each_value(Visit visit) const {
#pragma unroll
    for (int p = 0; p < kPasses; ++p) {
      if ((p * kLanes + threadIdx.x % kLanes) * kChunk >= columns_) break;
#pragma unroll
      for (int i = 0; i < kChunk; ++i) visit(p, i);
    }
  }

  template <typename Value, typename Join>
  __device__ static Value over_row(Value own, Join join) {
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2)
      own = join(own, __shfl_xor_sync(kAllLanes, own, distance));
    return own;
  }

  template <typename Left, typename Right>
  __device__ int dot(Left left, Right right) const {
    int own = 0;
    for_each_value([&](int p, int i) { own += left(p, i) * right(p, i); });
    return over_row(own, [](int a, int b) { return a + b; });
  }

  template <int kBits, typename Code>
  __device__ void put_codes(Code code) {
#pragma unroll
    for (uint2& eight : codes) eight = {0, 0};
    for_each_value([&](int p, int i) {
      (i * kBits < 32 ? codes[p].x : codes[p].y) |= uint32_t(code(p, i)) << i * kBits % 32;
    });
  }

  __device__ void encode(Int8Row rule, FdDtype scale_dtype) {
    constexpr float kRounder = 0x1.8p23f + Int8Row::kMiddle;  // leaves the code in the low bits
    scale = round_up<T>(rule.scale(absmax_, run_length(columns_)), scale_dtype);
    const float factor = rule.code_factor(scale, run_length(columns_));
    put_codes<8>([&](int p, int i) {
      return __float_as_uint(__fadd_rn(__fmul_rn(z_[p].x[i], factor), kRounder)) & 0xff;
    });
  }

  // The key's tangent, spread. Each chunk comes from the other half of the row.
  __device__ Chunk tangent(const Chunk (&row)[kPasses], int pass) const {
    const int own = pass * kLanes + threadIdx.x % kLanes, half = columns_ / kChunk / 2;
    const unsigned other = own < half ? own + half : own - half;
    Chunk c = {};
#pragma unroll
    for (int p = 0; p < kPasses; ++p) {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        const float x = __shfl_sync(kAllLanes, row[p].x[i], other % kLanes, kLanes);
        if (other / kLanes == p) c.x[i] = own < half ? -x : x;
      }
    }
    Hadamard<kLongestRun / kChunk, kChunk>(columns_).spread(c.x);
    return c;
  }

  __device__ void encode(Int4Row rule, const Chunk (&row)[kPasses], bool of_v) {
    float highest = 0.f;
    for_each_value([&](int p, int i) { highest = fmaxf(highest, z_[p].x[i]); });
    highest = over_row(highest, [](float a, float b) { return fmaxf(a, b); });
    const float peak = highest == absmax_ ? absmax_ : -absmax_;
    const float factor = rule.fixed_point_factor(peak);
    const auto fixed = [&](float z) { return 2 * __float2int_rd(z * factor) + 1; };
    int u[kPasses][kChunk] = {}, along[kPasses][kChunk] = {};
    for_each_value([&](int p, int i) { u[p][i] = fixed(z_[p].x[i]); });
    const auto step = [&](int p, int i, int reach, int turn) {
      return rule.nearest_step(rule.turned(u[p][i], along[p][i], turn), reach);
    };
    const auto levels = [&](int reach, int turn) {
      return [&, reach, turn](int p, int i) { return rule.level(step(p, i, reach, turn)); };
    };
    const auto u_at = [&](int p, int i) { return u[p][i]; };
    const int reach = rule.best_reach([&](int tried) {
      const auto level = levels(tried, 0);
      return rule.fit(dot(u_at, level), dot(level, level));
    });
    int turn = 0;
    if (Format::Key::kBits == 4 && __any_sync(kAllLanes, !of_v)) {
#pragma unroll
      for (int p = 0; p < kPasses; ++p) {
        const Chunk c = tangent(row, p);
#pragma unroll
        for (int i = 0; i < kChunk; ++i) along[p][i] = of_v ? 0 : fixed(c.x[i]);
      }
      const auto along_at = [&](int p, int i) { return along[p][i]; };
      turn = rule.best_turn([&](int tried) { return dot(along_at, levels(reach, tried)); });
    }
    scale = rule.scale(peak, run_length(columns_), dot(u_at, u_at), dot(u_at, levels(reach, turn)));
    put_codes<4>([&](int p, int i) { return step(p, i, reach, turn) + rule.kMiddle; });
  }

  int columns_;
  Chunk z_[kPasses];
  float absmax_ = 0.f;
};

}  // namespace fd::cuda
