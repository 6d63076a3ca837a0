// A step's first product: queries by keys.
#pragma once

#include "cpu/kernels/products.h"
#include "cpu/kernels/step.h"

namespace fd::cpu::FD_ISA {

// Lane-wise partial dot products of kRows queries with kDotKeys successive keys.
template <typename Operands, typename Format, int kRows>
FD_INLINE void dot_block(const Matrix& q, const char* keys, int64_t key_stride,
                         Floats (&partial)[kRows][kRunKeys], int first_key) {
  Floats sums[kRows][kDotKeys] = {};
  const auto add_strip = [&](int64_t column, int64_t stored) __attribute__((always_inline)) {
    const char* strip = keys + stored * Format::kBytes;
    FD_UNROLL
    for (int i = 0; i < kStrip; i += kLanes * Operands::kPerLane) {
      Floats key[kDotKeys];
      FD_UNROLL
      for (int k = 0; k < kDotKeys; ++k) {
        key[k] = Operands::template read<Format>(strip + k * key_stride, i);
      }
      FD_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Floats query = load_once(q.row(r) + column / Operands::kPerLane + i);
        FD_UNROLL
        for (int k = 0; k < kDotKeys; ++k) {
          sums[r][k] = Operands::multiply_add(query, key[k], sums[r][k]);
        }
      }
    }
  };
  // Calling q.stored() for each strip would add a sixth to the loop's instructions.
  for (int64_t column = 0; column < q.last_strip; column += kStrip) add_strip(column, column);
  add_strip(q.columns - kStrip, q.last_strip);
  FD_UNROLL
  for (int r = 0; r < kRows; ++r) {
    FD_UNROLL
    for (int k = 0; k < kDotKeys; ++k) partial[r][first_key + k] = Operands::total(sums[r][k]);
  }
}

template <typename Operands, typename Format, int kRows>
void dot_run(const Matrix q, const char* keys, int64_t key_stride, float* logits,
             Prefetcher& next) {
  Floats partial[kRows][kRunKeys];
  for (int key = 0; key < kRunKeys; key += kDotKeys) {
    next.fetch_slice();
    dot_block<Operands, Format>(q, keys + key * key_stride, key_stride, partial, key);
  }
  for (int r = 0; r < kRows; ++r) {
    for (int key = 0; key < kRunKeys; key += kLanes) {
      store(logits + r * kStepKeys + key, sum_each(partial[r] + key) * q.factor(r));
    }
  }
}

// logits[row][key] for few rows, with lanes along the head: keys are read where they lie.
template <typename Operands, typename Format>
void logits_by_dots(const Matrix& q, const Runs& keys, const Step& step, float* logits,
                    Prefetcher next) {
  const int first_run = step.begin / kRunKeys, end_run = ceil_div(step.end, kRunKeys);
  next.spread_over((end_run - first_run) * ceil_div(q.rows, kDotRows) * (kRunKeys / kDotKeys));
  for (int run = first_run; run < end_run; ++run) {
    for_row_blocks<kDotRows>(q.rows, [&](int first, auto rows) {
      if (step.end_for(first + rows.value) <= run * kRunKeys) return;
      dot_run<Operands, Format, rows.value>(q.part(first, rows.value), keys.run[run], keys.stride,
                                            logits + first * kStepKeys + run * kRunKeys, next);
    });
  }
}

// Puts vector(key), for kLanes successive keys, into the first kLanes columns of `panel`, which has
// a strip for each lane.
template <typename Vector>
FD_INLINE void store_transposed(float* panel, Vector vector) {
  Floats square[kLanes];
  FD_UNROLL
  for (int k = 0; k < kLanes; ++k) square[k] = vector(k);
  transpose(square);
  FD_UNROLL
  for (int i = 0; i < kLanes; ++i) store(panel + i * kStrip, square[i]);
}

// Does so with the vector that starts at this column.
template <typename Operands, typename Format>
FD_INLINE void transpose_square(const char* keys, int64_t key_stride, const Matrix& q, int column,
                                float* panel) {
  const char* from = keys + q.stored(column & -kStrip) * Format::kBytes;
  store_transposed(panel, [=](int k) {
    return Operands::template read<Format>(from + k * key_stride, column & kLanes);
  });
}

// Likewise for their whole rows.
template <typename Operands, typename Format>
void transpose_keys(const char* keys, int64_t key_stride, const Matrix q, float* panel) {
  for (int column = 0; column < q.columns; column += kLanes * Operands::kPerLane) {
    transpose_square<Operands, Format>(keys, key_stride, q, column, panel);
    panel += kLanes * kStrip;
  }
}

// The logits of the kStrip keys from `key`.
template <typename Operands>
void multiply_panel(const Matrix q, const float* panel, const Step& step, int key, float* logits,
                    Prefetcher& next) {
  for_row_blocks<kProductRows>(q.rows, [&](int first, auto rows) {
    next.fetch_slice();
    if (step.end_for(first + rows.value) <= key) return;
    Pair sums[rows.value] = {};
    accumulate<Operands>(sums, q.row(first), q.stride, reinterpret_cast<const char*>(panel),
                         sizeof(Pair), q.columns / Operands::kPerLane);
    FD_UNROLL
    for (int r = 0; r < rows.value; ++r) {
      const float factor = q.factor(first + r);
      float* to = logits + (first + r) * kStepKeys + key;
      store(to, Operands::total(sums[r].first) * factor);
      store(to + kLanes, Operands::total(sums[r].second) * factor);
    }
  });
}

// logits[row][key] for many rows, with lanes along the keys: one transposition serves all rows.
template <typename Operands, typename Format>
void logits_by_panels(const Matrix& q, const Runs& keys, const Step& step, float* panel,
                      float* logits, Prefetcher next) {
  const int first_key = step.begin & -kStrip;
  next.spread_over(ceil_div(step.end - first_key, kStrip) * ceil_div(q.rows, kProductRows));
  for (int key = first_key; key < step.end; key += kStrip) {
    transpose_keys<Operands, Format>(keys.row(key), keys.stride, q, panel);
    transpose_keys<Operands, Format>(keys.row(key + kLanes), keys.stride, q, panel + kLanes);
    multiply_panel<Operands>(q, panel, step, key, logits, next);
  }
}

}  // namespace fd::cpu::FD_ISA
