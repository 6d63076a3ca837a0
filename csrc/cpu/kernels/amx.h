// Both products of a step on AMX, from the panels that twins use. They take their types as
// arguments, so that attend.h can name them in the sets that lack this file.
#pragma once

#include "cpu/kernels/amx_block.h"
#include "cpu/kernels/logits.h"
#include "cpu/kernels/values.h"

namespace fd::cpu::FD_ISA {

struct AmxTwins : Twins {
  static constexpr bool kOnAmx = true;
  using Registers = AmxBlock;
};

// A rotated query would lose too much in one bfloat16, so it is the sum of two.
struct SplitTwins : AmxTwins {
  static constexpr int kQueryVectors = 2;

  // Turns a strip of float32 into its rounded values, and what that leaves of them.
  static FD_INLINE void split(float* strip) {
    const auto rounded = [](Floats x) { return from_bits((bits_of(x) + 0x8000) & 0xffff0000); };
    const Floats first = load(strip), second = load(strip + kLanes);
    store(strip, join(rounded(first), rounded(second)));
    store(strip + kLanes, join(rounded(first - rounded(first)), rounded(second - rounded(second))));
  }
};

template <>
struct ForKeys<AmxTwins, true> {
  using Type = SplitTwins;
};

// As logits_by_panels.
template <typename Operands, typename Format>
void logits_on_amx(Operands, Format, AmxBlock& block, const Matrix q, const Runs& keys,
                   const Step& step, float* panels, float* logits, Prefetcher next) {
  const int begin = step.begin & -kStrip, strips = ceil_div(step.end - begin, kStrip);
  const auto panel = [=](int key, int column) {
    return panels + (key / kStrip * q.columns + column) * kLanes + key % kStrip;
  };
  next.spread_over(strips * (2 * q.columns / kStrip + ceil_div(q.rows, block.kRows)));
  for (int key = begin; key < begin + strips * kStrip; key += kLanes) {
    for (int column = 0; column < q.columns; column += kStrip) {
      next.fetch_slice();
      transpose_square<Operands, Format>(keys.row(key), keys.stride, q, column, panel(key, column));
    }
  }
  block.for_blocks(q.rows, [&](int first, int rows) {
    for (int key = begin; key < step.end_for(first + rows); key += kStrip) {
      next.fetch_slice();
      block.multiply<Operands::kQueryVectors>(
          q.row(first), q.stride, panel(key, 0), q.columns / kStrip, [=](int r, Pair sums) {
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
      block.multiply<1>(joined + begin / 2, kStepKeys, panel(begin, column), depth,
                        [=](int r, Pair sums) {
                          add_to_decayed({sums}, decay + first + r, out.row(first + r) + column, 0);
                        });
    }
  });
}

}  // namespace fd::cpu::FD_ISA
