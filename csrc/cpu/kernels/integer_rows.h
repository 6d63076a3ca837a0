// The rows of int8, k8v4 and int4, as common/integer_rows.h defines them.
#pragma once

#include "common/integer_rows.h"
#include "cpu/kernels/scaled_rows.h"

namespace fd::cpu::FD_ISA {

// `factor` with the signs of the channels from this one on.
FD_INLINE Floats with_signs(float factor, int channel) {
  const Ints lane_bits = (Ints{} + 1) << lane_numbers();
  const Ints negated = lane_bits & static_cast<int32_t>(kNegatedChannels >> channel % kLongestRun);
  return negated != 0 ? splat(-factor) : splat(factor);
}

// The butterflies whose two ends are in one vector.
template <int kStride = 1>
FD_INLINE Floats transform_lanes(Floats x) {
  Floats other;
  FD_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) other[lane] = x[lane ^ kStride];
  x = fma(x, (lane_numbers() & kStride) != 0 ? splat(-1) : splat(1), other);
  if constexpr (2 * kStride < kLanes) return transform_lanes<2 * kStride>(x);
  return x;
}

// The Walsh-Hadamard transform of each run, not normalised. Each vector goes through
// before(vector, its first channel) on the way in, and likewise `after` on the way out.
template <int kRun = kLongestRun, typename Before, typename After>
FD_INLINE void transform_runs(float* row, int count, Before before, After after) {
  if constexpr (kRun > 16) {
    if (run_length(count) < kRun) return transform_runs<kRun / 2>(row, count, before, after);
  }
  constexpr int kVectors = kRun / kLanes;
  for (int first = 0; first < count; first += kRun) {
    Floats x[kVectors];
    FD_UNROLL
    for (int i = 0, at = first; i < kVectors; ++i, at += kLanes) {
      x[i] = transform_lanes(before(load(row + at), at));
    }
    FD_UNROLL
    for (int stride = 1; stride < kVectors; stride *= 2) {
      FD_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        if (i & stride) continue;
        const Floats a = x[i], b = x[i + stride];
        x[i] = a + b, x[i + stride] = a - b;
      }
    }
    FD_UNROLL
    for (int i = 0, at = first; i < kVectors; ++i, at += kLanes) store(row + at, after(x[i], at));
  }
}

// H(sign * row * factor)
inline void rotate(float* row, int count, float factor) {
  transform_runs(
      row, count, [=](Floats x, int channel) { return x * with_signs(factor, channel); },
      [](Floats x, int) { return x; });
}

inline void spread(float* row, int count) { rotate(row, count, 1.f / run_length(count)); }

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

inline float max_of(const float* row, int count) {
  Floats largest = load(row);
  for (int i = kLanes; i < count; i += kLanes) largest = max(largest, load(row + i));
  return reduce(largest, [](Floats a, Floats b) { return max(a, b); });
}

FD_INLINE Ints floor_of(Floats x) {
  const Ints truncated = __builtin_convertvector(x, Ints);
  return to_floats(truncated) > x ? truncated - 1 : truncated;
}

struct Int4Levels {
  float of_code[16] = {};

  constexpr Int4Levels() {
    for (int code = 0; code < 16; ++code) of_code[code] = Int4Row::level(code - Int4Row::kMiddle);
  }
};

// A struct as cache_formats.h describes them. `Rule` is Int8Row or Int4Row. kTurns: whether a row
// is turned before it is rounded, as a 4-bit key is.
template <typename Rule, bool kTurns = false>
struct IntegerCache {
  static constexpr int kBits = Rule::kBits;
  static constexpr bool kRotated = true;
  static constexpr bool kAllowsTwins = true;
  using Element = BFloat16;  // holds every level exactly
  // A rotated value can be 8 times the model's largest, so attention sees rows 16 times smaller.
  static constexpr float kScaleFactor = 1.f / 16;

  static Runs readable(const Runs& stored, int head_dim, Workspace& workspace) {
    return widen_runs<kStripBytes>(stored, head_dim, workspace, [](const char* from, char* to) {
      const Pair levels = read_levels(Rule{}, from);
      store(to, bits_of(levels.first) >> 16 | bits_of(levels.second));
    });
  }

  // As readable(), but as rows of int16.
  static Runs as_integers(const Runs& stored, int head_dim, Workspace& workspace) {
    return widen_runs<kStripBytes>(stored, head_dim, workspace, [](const char* from, char* to) {
      if constexpr (kBits == 8) {
        store(to, sign_extend(load<ManyBytes>(from) ^ -Rule::kMiddle));
      } else {
        store(to, round_to_int16(read_levels(Rule{}, from), 1));
      }
    });
  }

  static void rotate_query(float* row, int count) {
    rotate(row, count, 1 / (root_of_run(run_length(count)) * kScaleFactor));
  }

  // MLA's 512 values are whole runs of its 576.
  static void restore_output(float* row, int count, FdDtype dtype) {
    const float factor = 1 / root_of_run(run_length(count));
    const Floats largest = splat(largest_of(dtype));
    const auto restore = [=](Floats x, int channel) {
      x = fma(x, with_signs(1 / kScaleFactor, channel), Floats{});  // clears the sign of a zero
      return min(largest, max(-largest, x));
    };
    transform_runs(row, count, [=](Floats x, int) { return x * factor; }, restore);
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
  static constexpr int kStripBytes = kStrip * kBits / 8;

  // Of a strip's even codes and of its odd ones.
  static FD_INLINE Pair read_levels(Int8Row rule, const char* strip) {
    const Ints both = Ints(widen(load<Shorts>(strip)));
    return {to_floats((both & 0xff) - rule.kMiddle), to_floats((both >> 8) - rule.kMiddle)};
  }

  static FD_INLINE Pair read_levels(Int4Row, const char* strip) {
    static constexpr Int4Levels kLevels;
    const Words both = widen(load<Bytes>(strip));
    return {look_up(kLevels.of_code, both), look_up(kLevels.of_code, both >> 4)};
  }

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
    constexpr int kMost = kMaxHeadDim / kLanes;
    Ints u[kMost], along[kMost], steps[kMost], levels[kMost];
    const int vectors = count / kLanes;
    const float peak = max_of(z, count) == absmax ? absmax : -absmax;
    const float factor = rule.fixed_point_factor(peak);
    for (int i = 0; i < vectors; ++i) {
      u[i] = 2 * floor_of(load(z + i * kLanes) * factor) + 1;
      along[i] = kTurns ? 2 * floor_of(load(tangent + i * kLanes) * factor) + 1 : Ints{};
    }
    const auto round = [&](int reach, int turn) {
      for (int i = 0; i < vectors; ++i) {
        steps[i] = rule.nearest_step(rule.turned(u[i], along[i], turn), reach);
        levels[i] = rule.level(steps[i]);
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
        rule.scale(peak, run_length(count), dot(u, u, vectors), dot(u, levels, vectors));
    write_scale(scale_dtype, scale, scale_to);
    for (int i = 0; i < vectors; i += 2, to += kLanes) {
      const Shorts strip[] = {narrow(Words(steps[i] + rule.kMiddle)),
                              narrow(Words(steps[i + 1] + rule.kMiddle))};
      const Words pairs = load<Words>(strip);
      store(to, narrow(narrow((pairs | pairs >> 12) & 0xff)));
    }
  }
};

}  // namespace fd::cpu::FD_ISA
