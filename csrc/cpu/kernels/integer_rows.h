// The rows of int8, k8v4 and int4, as common/integer_rows.h defines them.
#pragma once

#include "common/integer_rows.h"
#include "cpu/kernels/scaled_rows.h"

namespace fd::cpu::FD_ISA {

// Multiplies a row by `factor` and by the signs of its channels.
inline void apply_signs(float* row, int count, float factor) {
  const Ints lane_bits = (Ints{} + 1) << lane_numbers();
  for (int i = 0; i < count; i += kLanes) {
    const Ints negated = lane_bits & static_cast<int32_t>(kNegatedChannels >> i % kLongestRun);
    store(row + i, load(row + i) * (negated != 0 ? splat(-factor) : splat(factor)));
  }
}

// The butterflies whose two ends are in one vector.
template <int kStride = 1>
FD_INLINE Floats transform_lanes(Floats x) {
  Floats other;
  FD_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) other[lane] = x[lane ^ kStride];
  x = other + ((lane_numbers() & kStride) != 0 ? -x : x);
  if constexpr (2 * kStride < kLanes) return transform_lanes<2 * kStride>(x);
  return x;
}

// The Walsh-Hadamard transform of each run, not normalised.
inline void transform_runs(float* row, int count, int run) {
  for (int i = 0; i < count; i += kLanes) store(row + i, transform_lanes(load(row + i)));
  for (int stride = kLanes; stride < run; stride *= 2) {
    for (int i = 0; i < count; i += kLanes) {
      if (i & stride) continue;
      const Floats a = load(row + i), b = load(row + i + stride);
      store(row + i, a + b);
      store(row + i + stride, a - b);
    }
  }
}

inline void spread(float* row, int count) {
  const int run = run_length(count);
  apply_signs(row, count, 1.f / run);
  transform_runs(row, count, run);
}

inline void spread_tangent(const float* key, int count, float* tangent) {
  for (int i = 0, half = count / 2; i < half; i += kLanes) {
    store(tangent + i, -load(key + half + i));
    store(tangent + half + i, load(key + i));
  }
  spread(tangent, count);
}

FD_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

FD_INLINE int32_t dot(const Ints* a, const Ints* b, int vectors) {
  Ints sums{};
  for (int i = 0; i < vectors; ++i) sums += a[i] * b[i];
  int32_t sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += sums[lane];
  return sum;
}

FD_INLINE Ints floor_of(Floats x) {
  const Ints truncated = __builtin_convertvector(x, Ints);
  return to_floats(truncated) > x ? truncated - 1 : truncated;
}

// A struct as cache_formats.h describes them. `Rule` is Int8Row or Int4Row. kTurns: whether a row
// is turned before it is rounded, as a 4-bit key is.
template <typename Rule, bool kTurns = false>
struct IntegerCache {
  static constexpr int kBits = Rule::kBits;
  static constexpr bool kRotated = true;
  static constexpr bool kAllowsTwins = false;  // a rotated query needs float32
  using Element = BFloat16;                    // holds every code exactly
  // A rotated value can be 8 times the model's largest, so attention sees rows 16 times smaller.
  static constexpr float kScaleFactor = 1.f / 16;

  static Runs readable(const Runs& stored, int head_dim, Workspace& workspace) {
    constexpr int kStripBytes = kStrip * kBits / 8;
    return widen_runs<kStripBytes>(stored, head_dim, workspace, [](const char* from, char* to) {
      Words even, odd;
      if constexpr (kBits == 8) {
        const Words both = widen(load<Shorts>(from));
        even = both & 0xff, odd = both >> 8;
      } else {
        const Words both = widen(load<Bytes>(from));
        even = both & 0xf, odd = both >> 4;
      }
      const auto centred = [](Words code) {
        return bits_of(to_floats(Ints(code)) - Rule::kMiddle);
      };
      store(to, centred(even) >> 16 | centred(odd));
    });
  }

  static void rotate_query(float* row, int count) {
    const int run = run_length(count);
    apply_signs(row, count, 1 / (root_of_run(run) * kScaleFactor));
    transform_runs(row, count, run);
  }

  // MLA's 512 values are whole runs of its 576.
  static void restore_output(float* row, int count, FdDtype dtype) {
    const int run = run_length(count);
    update_vectors(row, count, [=](Floats x, int) { return x * (1 / root_of_run(run)); });
    transform_runs(row, count, run);
    apply_signs(row, count, 1 / kScaleFactor);
    const Floats largest = splat(largest_of(dtype));
    update_vectors(row, count, [=](Floats x, int) {
      return (x > largest ? largest : x < -largest ? -largest : x) + 0.0f;
    });
  }

  static bool copies(FdDtype) { return false; }

  static void write_row(const FdWriteCacheParams& p, float* row, int count, char* to,
                        char* scale_to) {
    alignas(64) float tangent[kMaxHeadDim];
    if (kTurns) spread_tangent(row, count, tangent);
    spread(row, count);
    const float largest = absmax(row, count);
    if (largest >= kSmallestAbsmax && largest < kInfinity) {
      return encode(Rule{}, row, tangent, count, largest, p.cache.scale_dtype, to, scale_to);
    }
    write_scale(p.cache.scale_dtype, largest < kSmallestAbsmax ? 0 : __builtin_nanf(""), scale_to);
    __builtin_memset(to, kBits == 8 ? 0x80 : 0x88, count * kBits / 8);
  }

 private:
  static void encode(Int8Row rule, const float* z, const float*, int count, float absmax,
                     FdDtype scale_dtype, char* to, char* scale_to) {
    constexpr float kRounder = 0x1.8p23f + Int8Row::kMiddle;  // leaves the code in the low bits
    const int run = run_length(count);
    const float scale = round_up(scale_dtype, rule.scale(absmax, run));
    write_scale(scale_dtype, scale, scale_to);
    const float factor = rule.code_factor(scale, run);
    for (int i = 0; i < count; i += kLanes) {
      store(to + i, narrow(narrow(bits_of(load(z + i) * factor + kRounder) & 0xff)));
    }
  }

  static void encode(Int4Row rule, const float* z, const float* tangent, int count, float absmax,
                     FdDtype scale_dtype, char* to, char* scale_to) {
    Ints u[kMaxHeadDim / kLanes], along[kMaxHeadDim / kLanes], levels[kMaxHeadDim / kLanes];
    const int vectors = count / kLanes;
    const float factor = rule.fixed_point_factor(absmax);
    for (int i = 0; i < vectors; ++i) {
      u[i] = 2 * floor_of(load(z + i * kLanes) * factor) + 1;
      along[i] = kTurns ? 2 * floor_of(load(tangent + i * kLanes) * factor) + 1 : Ints{};
    }
    const auto round = [&](int reach, int turn) {
      for (int i = 0; i < vectors; ++i) {
        levels[i] = rule.level(rule.turned(u[i], along[i], turn), reach);
      }
    };
    const int reach = rule.best_reach([&](int tried) {
      round(tried, 0);
      return rule.fit(dot(u, levels, vectors), dot(levels, levels, vectors));
    });
    const auto twist = [&](int turn) {
      round(reach, turn);
      return dot(along, levels, vectors);
    };
    round(reach, kTurns ? rule.best_turn(twist) : 0);
    const float scale =
        rule.scale(absmax, run_length(count), dot(u, u, vectors), dot(u, levels, vectors));
    write_scale(scale_dtype, lesser(scale, largest_of(scale_dtype)), scale_to);
    for (int i = 0; i < vectors; i += 2, to += kLanes) {
      const Shorts strip[] = {narrow(Words(rule.code(levels[i]))),
                              narrow(Words(rule.code(levels[i + 1])))};
      const Words pairs = load<Words>(strip);
      store(to, narrow(narrow((pairs | pairs >> 12) & 0xff)));
    }
  }
};

}  // namespace fd::cpu::FD_ISA
