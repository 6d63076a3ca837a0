// What the matrix products of a step have in common.
#pragma once

#include "cpu/kernels/operands.h"

namespace fd::cpu::FD_ISA {

// Rows of float32, or of operands, in strip order.
struct Matrix {
  float* data;
  int rows, columns;  // whole strips of columns
  int64_t stride;
  int last_strip;  // the column of a stored row at which its last strip starts

  static Matrix of_heads(float* data, int rows, int head_dim, int64_t stride) {
    return {data, rows, in_whole_strips(head_dim), stride, head_dim - kStrip};
  }

  float* row(int i) const { return data + i * stride; }
  Matrix part(int first, int count) const {
    return {row(first), count, columns, stride, last_strip};
  }
  // What the products with a row of queries are yet to be multiplied by. It lies in the padding.
  float& factor(int i) const { return row(i)[stride - 1]; }
  // Where the strip that goes with this column starts in a stored row.
  int stored(int column) const { return lesser(column, last_strip); }
};

template <int kValue>
struct Constant {
  static constexpr int value = kValue;
};

// Calls body(first row, Constant<rows>) on blocks of at most kMost rows. The last two blocks share
// their rows evenly, since a thin block leaves the multipliers waiting on one another.
template <int kMost, int kRows = kMost, typename Body>
FD_INLINE void for_row_blocks(int rows, Body body, int first = 0) {
  for (; rows - first > (kRows - 1) * lesser(ceil_div(rows - first, kMost), 2); first += kRows) {
    body(first, Constant<kRows>{});
  }
  if constexpr (kRows > 1) {
    if (first < rows) for_row_blocks<kMost, kRows - 1>(rows, body, first);
  }
}

// sums[r] += a[r][i] * (the strip at b + i * b_stride), for i from 0 to depth in order.
template <typename Operands, typename Format = Float32, int kRows>
FD_INLINE void accumulate(Pair (&sums)[kRows], const float* a, int64_t a_stride, const char* b,
                          int64_t b_stride, int depth) {
  const auto add_term = [&](int i) __attribute__((always_inline)) {
    const Pair strip = Format::read_strip(b + i * b_stride);
    FD_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Floats factor = splat(a[r * a_stride + i]);
      sums[r].first = Operands::multiply_add(factor, strip.first, sums[r].first);
      sums[r].second = Operands::multiply_add(factor, strip.second, sums[r].second);
    }
  };
  // Unrolled by hand, or GCC copies the sums from register to register.
  for (; depth >= 2; depth -= 2, a += 2, b += 2 * b_stride) add_term(0), add_term(1);
  if (depth == 1) add_term(0);
}

}  // namespace fd::cpu::FD_ISA
