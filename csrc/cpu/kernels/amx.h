// Both products of a step on AMX, from the panels that twins use. They take their types as
// arguments, so that attend.h can name them in the sets that lack this file.
#pragma once

#include "cpu/kernels/amx_block.h"
#include "cpu/kernels/logits.h"
#include "cpu/kernels/values.h"

namespace fd::cpu::FD_ISA {

// On AMX, the operands of queries and keys have two more functions:
//
//   transpose()  as transpose_square
//   multiply()   calls use(row of the block, its products with a panel of keys)
struct AmxTwins : Twins {
  static constexpr bool kOnAmx = true;
  using Registers = AmxBlock;

  template <typename Format>
  static FD_INLINE void transpose(const char* keys, int64_t key_stride, const Matrix& q, int column,
                                  float* panel) {
    transpose_square<Twins, Format>(keys, key_stride, q, column, panel);
  }

  template <typename Use>
  static FD_INLINE void multiply(AmxBlock& block, const Matrix& q, const float* panel, int depth,
                                 Use use) {
    Pair sums[AmxBlock::kRows];
    block.multiply<kIntegers>(q.data, q.stride, panel, depth, sums);
    for (int r = 0; r < q.rows; ++r) use(r, sums[r]);
  }
};

// IntegerTwins' products from four int8 in a lane, which AMX multiplies at twice the rate of
// bfloat16. A vector holds one strip in its even bytes, and the next in its odd ones. A key's
// levels fit in one vector. A query takes two: its high bytes, then its low ones.
struct ByteQuads : private IntegerTwins {
  static constexpr bool kIntegers = true;
  static constexpr int kPerLane = 4, kColumns = kPerLane * kLanes;

  static constexpr int query_floats(int columns) {
    return 2 * ceil_div(columns, kColumns) * kLanes;
  }

  static float to_query(float* row, int columns, float factor) {
    const float unit = unit_of(row, columns);
    for (int column = 0; column < columns; column += kColumns) {
      const ManyShorts a = in_units(row + column, unit);
      const ManyShorts b =
          column + kStrip < columns ? in_units(row + column + kStrip, unit) : ManyShorts{};
      store(row + column / 2, low_bytes((a + 128) >> 8, (b + 128) >> 8));
      store(row + column / 2 + kLanes, low_bytes(a, b));  // they count from -128 to 127
    }
    return factor * unit;
  }

  // A strip beyond the row repeats the last one, and meets the query's zeros.
  template <typename Format>
  static FD_INLINE void transpose(const char* keys, int64_t key_stride, const Matrix& q, int column,
                                  float* panel) {
    const char* a = keys + q.stored(column) * Format::kBytes;
    const char* b = keys + q.stored(column + kStrip) * Format::kBytes;
    store_transposed(panel, [=](int k) {
      return low_bytes(load<ManyShorts>(a + k * key_stride), load<ManyShorts>(b + k * key_stride));
    });
  }

  template <typename Use>
  static FD_INLINE void multiply(AmxBlock& block, const Matrix& q, const float* panel, int depth,
                                 Use use) {
    Pair high[AmxBlock::kRows], low[AmxBlock::kRows];
    block.multiply<kIntegers, 2>(q.data, q.stride, panel, depth, high);
    block.multiply<kIntegers, 2>(q.data + kLanes, q.stride, panel, depth, low);
    const auto sum = [](Floats a, Floats b) {
      return total(from_bits((bits_of(a) << 8) + bits_of(b)));
    };
    for (int r = 0; r < q.rows; ++r) {
      use(r, Pair{sum(high[r].first, low[r].first), sum(high[r].second, low[r].second)});
    }
  }

 private:
  static FD_INLINE Floats low_bytes(ManyShorts a, ManyShorts b) {
    return Floats((a & 0xff) | b << 8);
  }
};

template <>
struct ForKeys<AmxTwins, true> {
  using Type = ByteQuads;
};

// As logits_by_panels.
template <typename Operands, typename Format>
void logits_on_amx(Operands, Format, AmxBlock& block, const Matrix q, const Runs& keys,
                   const Step& step, float* panels, float* logits, Prefetcher next) {
  constexpr int kColumns = Operands::kPerLane * kLanes;
  const int begin = step.begin & -kStrip, strips = ceil_div(step.end - begin, kStrip);
  const int depth = ceil_div(q.columns, kColumns);
  const auto panel = [=](int key, int i) {
    return panels + (key / kStrip * depth + i) * kLanes * kStrip + key % kStrip;
  };
  next.spread_over(strips * (2 * depth + ceil_div(q.rows, block.kRows)));
  for (int key = begin; key < begin + strips * kStrip; key += kLanes) {
    for (int i = 0; i < depth; ++i) {
      next.fetch_slice();
      Operands::template transpose<Format>(keys.row(key), keys.stride, q, i * kColumns,
                                           panel(key, i));
    }
  }
  block.for_blocks(q.rows, [&](int first, int rows) {
    for (int key = begin; key < step.end_for(first + rows); key += kStrip) {
      next.fetch_slice();
      Operands::multiply(block, q.part(first, rows), panel(key, 0), depth, [=](int r, Pair sums) {
        float* to = logits + (first + r) * kStepKeys + key;
        const float factor = q.factor(first + r);
        store(to, sums.first * factor), store(to + kLanes, sums.second * factor);
      });
    }
  });
}

// As add_joined_values.
template <typename Format>
void add_values_on_amx(Format, AmxBlock& block, const Matrix out, const float* decay,
                       float* weights, const Runs& values, const Step& step, float* panels,
                       Prefetcher next) {
  const int begin = step.begin & -kStrip, end = in_whole_strips(step.end);
  const auto panel = [=](int key, int column) {
    return panels + column * (kStepKeys / 2) + key / 2 * kStrip;
  };
  next.spread_over((end - begin) / 2 + out.columns / kStrip * ceil_div(out.rows, block.kRows));
  for (int key = begin; key < end; key += 2) {
    next.fetch_slice();
    for (int column = 0; column < out.columns; column += kStrip) {
      join_values<Twins, Format>(values, out.stored(column) * Format::kBytes, step, key,
                                 panel(key, column));
    }
  }
  block.for_blocks(out.rows, [&](int first, int rows) {
    float* joined = weights + first * kStepKeys;
    join_weights<Twins, kStrip>(joined, rows, step);
    const int depth = ceil_div(step.end_for(first + rows), kStrip) - begin / kStrip;
    for (int column = 0; column < out.columns; column += kStrip) {
      next.fetch_slice();
      Pair sums[AmxBlock::kRows];
      block.multiply<Twins::kIntegers>(joined + begin / 2, kStepKeys, panel(begin, column), depth,
                                       sums);
      for (int r = 0; r < rows; ++r) {
        add_to_decayed({sums[r]}, decay + first + r, out.row(first + r) + column, 0);
      }
    }
  });
}

}  // namespace fd::cpu::FD_ISA
