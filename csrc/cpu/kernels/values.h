// A step's second product: weights by values.
#pragma once

#include "cpu/kernels/products.h"
#include "cpu/kernels/step.h"

namespace fd::cpu::FD_ISA {

// Converts the live rows of a step to whole strips of float32 once, for tiles that would do so many
// times.
template <typename Format>
Runs unpack(const Runs& packed, const Step& step, const Matrix out, float* buffer) {
  const int64_t stride = out.columns + kLineFloats;  // or a strip's rows would share few cache sets
  for (int key = step.begin; key < step.end; ++key) {
    const char* from = packed.row(key);
    for (int column = 0; column < out.columns; column += kStrip) {
      const Pair strip = Format::read_strip(from + out.stored(column) * Format::kBytes);
      store(buffer + key * stride + column, strip.first);
      store(buffer + key * stride + column + kLanes, strip.second);
    }
  }
  Runs runs{{}, stride * Float32::kBytes};
  for (int i = 0; i < kStepRuns; ++i) {
    runs.run[i] = reinterpret_cast<const char*>(buffer + i * kRunKeys * stride);
  }
  return runs;
}

template <int kRows>
FD_INLINE void add_to_decayed(const Pair (&sums)[kRows], const float* decay, float* to,
                              int64_t stride) {
  FD_UNROLL
  for (int r = 0; r < kRows; ++r, to += stride) {
    const Floats factor = splat(decay[r]);
    store(to, fma(load(to), factor, sums[r].first));
    store(to + kLanes, fma(load(to + kLanes), factor, sums[r].second));
  }
}

// out[row] = out[row] * decay[row] + weights[row] x values. The step is summed from zero, so that
// small terms meet each other before they meet a large total.
template <typename Format>
void add_values(const Matrix out, const float* decay, const float* weights, const Runs& values,
                const Step& step, Prefetcher next) {
  const int runs = ceil_div(step.end, kRunKeys) - step.begin / kRunKeys;
  next.spread_over(out.columns / kStrip * ceil_div(out.rows, kProductRows) * runs);
  for (int column = 0; column < out.columns; column += kStrip) {
    for_row_blocks<kProductRows>(out.rows, [&](int first, auto rows) {
      Pair sums[rows.value] = {};
      const int end = step.end_for(first + rows.value);
      for (int key = step.begin, stop; key < end; key = stop) {
        stop = lesser((key & -kRunKeys) + kRunKeys, end);
        next.fetch_slice();
        accumulate<Singles, Format>(sums, weights + first * kStepKeys + key, kStepKeys,
                                    values.row(key) + out.stored(column) * Format::kBytes,
                                    values.stride, stop - key);
      }
      add_to_decayed(sums, decay + first, out.row(first) + column, out.stride);
    });
  }
}

// Stores one strip, `offset` bytes into the rows, in which an even key's value is joined to the
// next key's. A value that is not live counts as zero.
template <typename Operands, typename Format>
FD_INLINE void join_values(const Runs& values, int64_t offset, const Step& step, int key,
                           float* to) {
  const auto read = [&](int at) {
    return at >= step.begin && at < step.end ? Format::read_strip(values.row(at) + offset) : Pair{};
  };
  const Pair low = read(key), high = read(key + 1);
  store(to, Operands::join(low.first, high.first));
  store(to + kLanes, Operands::join(low.second, high.second));
}

// Joins the weights likewise, in place, for a product that takes kKeys at once. One that is not
// live may be NaN, from a stale scale.
template <typename Operands, int kKeys>
void join_weights(float* weights, int rows, const Step& step) {
  for (float* row = weights; row < weights + rows * kStepKeys; row += kStepKeys) {
    for (int key = step.begin & -kKeys; key < step.begin; ++key) row[key] = 0;
    for (int key = step.end; key % kKeys; ++key) row[key] = 0;
    for (int key = 0; key < kStepKeys; key += kStrip) {
      store(row + key / 2, Operands::round_and_join(load(row + key), load(row + key + kLanes)));
    }
  }
}

// add_values for operands that hold two keys in a lane. It uses up `weights`.
template <typename Operands, typename Format>
void add_joined_values(const Matrix out, const float* decay, float* weights, const Runs values,
                       const Step step, float* panel, Prefetcher next) {
  join_weights<Operands, 2>(weights, out.rows, step);
  const int begin = step.begin / 2, pairs = ceil_div(step.end, 2) - begin;
  // With few rows, joining is most of the work.
  next.spread_over(out.columns / kStrip * (pairs + ceil_div(out.rows, kProductRows)));
  for (int column = 0; column < out.columns; column += kStrip) {
    for (int key = 2 * begin; key < step.end; key += 2) {
      next.fetch_slice();
      join_values<Operands, Format>(values, out.stored(column) * Format::kBytes, step, key,
                                    panel + key / 2 * kStrip);
    }
    for_row_blocks<kProductRows>(out.rows, [&](int first, auto rows) {
      next.fetch_slice();
      Pair sums[rows.value] = {};
      accumulate<Operands>(sums, weights + first * kStepKeys + begin, kStepKeys,
                           reinterpret_cast<const char*>(panel + begin * kStrip), sizeof(Pair),
                           ceil_div(step.end_for(first + rows.value), 2) - begin);
      add_to_decayed(sums, decay + first, out.row(first) + column, out.stride);
    });
  }
}

}  // namespace fd::cpu::FD_ISA
