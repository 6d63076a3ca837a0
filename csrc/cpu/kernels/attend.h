// Attention of one tile: KernelSet's attend, merge and finish.
#pragma once

#include "cpu/kernels/cache_formats.h"
#include "cpu/kernels/logits.h"
#include "cpu/kernels/softmax.h"
#include "cpu/kernels/values.h"

namespace fd::cpu::FD_ISA {

// Rows from which it pays to transpose a step's keys or to use twins, and to convert its values
// once and not per row block. Measured on Zen 3 and Zen 5.
constexpr int kPanelRows = 16;
constexpr int kUnpackRows = 48;

constexpr int kTouchedSteps = 4;  // more gain nothing on Zen 5
constexpr int kRowsAhead = 12;    // measured on Zen 5 and Sapphire Rapids

// Calls body(row of the tile, its index, its address in `heads`). Rows of q or out lie a token
// apart, too far for the hardware to follow, so later ones are fetched while the body works.
template <typename Body>
FD_INLINE void for_rows(const FdAttentionParams& p, const Tile& tile, const FdHeads& heads,
                        int head_dim, Body body) {
  for (int r = 0, fetched = 0; r < tile.num_rows; ++r) {
    for (; fetched < lesser(r + kRowsAhead, tile.num_rows); ++fetched) {
      const RowIndex later(p, tile, fetched);
      const char* row = head_address(heads, p.dtype, later.token, later.head);
      for (int at = 0; at < head_dim * element_bytes(p.dtype); at += kLineBytes) {
        __builtin_prefetch(row + at);
      }
    }
    const RowIndex index(p, tile, r);
    body(r, index, head_address(heads, p.dtype, index.token, index.head));
  }
}

template <typename Operands, typename Keys>
Matrix read_queries(const FdAttentionParams& p, const Tile& tile, float* buffer) {
  const int head_dim = p.cache.head_dim;
  const int stride = Operands::query_floats(in_whole_strips(head_dim)) + kLineFloats;
  const Matrix q = Matrix::of_heads(buffer, tile.num_rows, head_dim, stride);
  const float factor = query_factor(p);
  for_rows(p, tile, p.q, head_dim, [&](int r, RowIndex, const char* from) {
    read_floats(p.dtype, from, head_dim, 1, q.row(r));
    if constexpr (Keys::kRotated) Keys::rotate_query(q.row(r), head_dim);
    to_strip_order<typename Keys::Element>(q.row(r), head_dim);
    q.factor(r) = Operands::to_query(q.row(r), q.columns, factor);
  });
  return q;
}

// GCC drops a call that only prefetches, unless it is inlined.
FD_INLINE void prefetch_scales(const FdCache& cache, const Step& step, int kv_head) {
  const FdPaged* const tensors[] = {&cache.k_scale, &cache.v_scale};
  for (const FdPaged* tensor : tensors) {
    if (!tensor->data) continue;
    const Runs scales = step.in(*tensor, kv_head);
    const int keys_per_line = scales.stride <= kLineBytes / kRunKeys ? kRunKeys : 1;
    for (int key = 0; key < kStepKeys; key += keys_per_line) __builtin_prefetch(scales.row(key));
  }
}

// A prefetch from a page that the TLB lacks holds up the instructions behind it. Touching the pages
// of several steps together makes those waits overlap.
FD_INLINE void touch_later_steps(const FdAttentionParams& p, const Tile& tile, const Step& step) {
  const int64_t end = lesser(step.origin + (kTouchedSteps + 1) * kStepKeys, tile.keys.end);
  for (int64_t origin = step.origin + kStepKeys; origin < end; origin += kStepKeys) {
    const Step later(p, tile, step.row_keys, origin);
    touch_pages(later.in(p.cache.k, tile.kv_head));
    if (p.cache.v.data) touch_pages(later.in(p.cache.v, tile.kv_head));
  }
}

// Keys and Values have one Element and one kScaleFactor.
template <typename Operands, typename Keys, typename Values>
void attend_as(const FdAttentionParams& p, const Tile& tile, Range keys, Workspace& workspace,
               const Matrix& out, Softmax& softmax) {
  using Format = typename Keys::Element;
  using KeyOperands = typename ForKeys<Operands, Keys::kRotated>::Type;
  const FdCache& cache = p.cache;
  const Matrix q = read_queries<KeyOperands, Keys>(p, tile, workspace.queries);
  const FdPaged& stored_v = cache.v.data ? cache.v : cache.k;
  const FetchOrder fetches(cache, tile, cache.head_dim * Keys::kBits / 8,
                           cache.v_head_dim * Values::kBits / 8);
  // Panels add a logit's terms in another order than dots do. Nothing else depends on the tile.
  // AMX always takes panels.
  const int rows = tile.head_rows;
  const bool panels = rows >= kPanelRows && !p.deterministic;
  [[maybe_unused]] typename Operands::Registers registers;

  Step step(p, tile, workspace.row_keys, keys.begin & -kStepKeys);
  for (int64_t origin = step.origin; origin < keys.end; origin += kStepKeys) {
    const bool last = origin + kStepKeys >= tile.keys.end;
    const Step next = last ? step : Step(p, tile, step.row_keys, origin + kStepKeys);
    if (origin / kStepKeys % kTouchedSteps == 0) touch_later_steps(p, tile, step);
    Runs k{};
    for_heads(tile, [&](int head, int row) {
      const auto ahead = fetches.during_keys(head, step, next);
      prefetch_scales(cache, next, head);
      if constexpr (KeyOperands::kIntegers) {
        k = Keys::as_integers(step.in(cache.k, head), cache.head_dim, workspace);
      } else {
        k = Keys::readable(step.in(cache.k, head), cache.head_dim, workspace);
      }
      float* logits = workspace.weights + row * kStepKeys;
      if constexpr (Operands::kOnAmx) {
        logits_on_amx(KeyOperands{}, Format{}, registers, q.part(row, rows), k, step,
                      workspace.unpacked, logits, ahead);
      } else if (panels) {
        logits_by_panels<KeyOperands, Format>(q.part(row, rows), k, step, workspace.unpacked,
                                              logits, ahead);
      } else {
        logits_by_dots<KeyOperands, Format>(q.part(row, rows), k, step, logits, ahead);
      }
    });
    const float* decay = softmax.advance(step, Keys::kScaleFactor);
    for_heads(tile, [&](int head, int row) {
      const auto ahead = fetches.during_values(head, next);
      // MLA's tiles have one KV head, and its values are its keys, unless those became integers.
      const Runs v = cache.v.data || KeyOperands::kIntegers
                         ? Values::readable(step.in(stored_v, head), p.v_head_dim, workspace)
                         : k;
      float* weights = workspace.weights + row * kStepKeys;
      if constexpr (Operands::kOnAmx) {
        add_values_on_amx(Format{}, registers, out.part(row, rows), decay + row, weights, v, step,
                          workspace.unpacked, ahead);
      } else if constexpr (Operands::kPerLane > 1) {
        add_joined_values<Operands, Format>(out.part(row, rows), decay + row, weights, v, step,
                                            workspace.unpacked, ahead);
      } else if (rows >= kUnpackRows) {
        const Runs floats = unpack<Format>(v, step, out, workspace.unpacked);
        const auto sums = Matrix::of_heads(out.row(row), rows, out.columns, out.stride);
        add_values<Float32>(sums, decay + row, weights, floats, step, ahead);
      } else {
        add_values<Format>(out.part(row, rows), decay + row, weights, v, step, ahead);
      }
    });
    step = next;
  }
}

template <typename Operands>
void attend(const FdAttentionParams& p, const Tile& tile, Range keys, Workspace& workspace,
            float* state) {
  const auto out = Matrix::of_heads(state, tile.num_rows, p.v_head_dim, state_stride(p.v_head_dim));
  __builtin_memset(state, 0, out.rows * out.stride * sizeof(float));
  Softmax softmax(p, tile, workspace);
  // Twins round the weights, so a deterministic call uses them for every tile.
  const bool twins = p.dtype == FD_BFLOAT16 && (tile.head_rows >= kPanelRows || p.deterministic);
  if (keys.begin < keys.end) {
    with_row_formats(p.cache, [&](auto k, auto v) {
      using Keys = decltype(k);
      with_operands<Operands, Keys>(twins, [&](auto operands) {
        attend_as<decltype(operands), Keys, decltype(v)>(p, tile, keys, workspace, out, softmax);
      });
    });
  }
  for (int r = 0; r < out.rows; ++r) {
    out.row(r)[out.columns] = softmax.max_logit(r);
    out.row(r)[out.columns + 1] = softmax.sum(r);
  }
}

// Merging with a state that has seen no key changes no bit of the other.
inline void merge(const FdAttentionParams& p, const Tile& tile, const float* part, float* total) {
  const int columns = in_whole_strips(p.v_head_dim), stride = state_stride(p.v_head_dim);
  for (int r = 0; r < tile.num_rows; ++r, part += stride, total += stride) {
    const float largest = greater(total[columns], part[columns]);
    const Floats kept = exp2(splat(total[columns] - largest));
    const Floats added = exp2(splat(part[columns] - largest));
    for (int i = 0; i < columns; i += kLanes) {
      store(total + i, fma(load(part + i), added, load(total + i) * kept));
    }
    total[columns] = largest;
    total[columns + 1] = total[columns + 1] * kept[0] + part[columns + 1] * added[0];
  }
}

// log(e^a + e^b), which is exactly `a` if `b` is -inf.
inline float log_add(float a, float b) {
  if (b == -kInfinity) return a;
  return greater(a, b) + __builtin_log1pf(__builtin_expf(-__builtin_fabsf(a - b)));
}

// The sink joins last, so it does not matter how the keys were cut into pieces.
inline void finish(const FdAttentionParams& p, const Tile& tile, const float* states) {
  const int columns = in_whole_strips(p.v_head_dim);
  for_rows(p, tile, p.out, p.v_head_dim, [&](int r, RowIndex index, char* to) {
    const float* state = states + r * state_stride(p.v_head_dim);
    const float largest = state[columns], sum = state[columns + 1];
    const float sink = p.sinks ? p.sinks[index.head] : -kInfinity;
    const float total = p.sinks ? sum + __builtin_exp2f(sink * kLog2E - largest) : sum;
    float row[kMaxHeadDim];
    for (int i = 0; i < columns; i += kLanes) {
      // Adding zero clears the sign of a zero, which masked keys can flip.
      store(row + i, sum == 0 ? Floats{} : load(state + i) / total + 0.0f);
    }
    with_row_formats(p.cache, [&](auto, auto v) {
      using Values = decltype(v);
      from_strip_order<typename Values::Element>(row, p.v_head_dim);
      if constexpr (Values::kRotated) Values::restore_output(row, p.v_head_dim, p.dtype);
    });
    write_floats(p.dtype, row, p.v_head_dim, to);
    if (p.lse) {
      p.lse[index.token * p.num_heads + index.head] =
          sum == 0 ? sink : log_add(largest * kLn2 + __builtin_logf(sum), sink);
    }
  });
}

}  // namespace fd::cpu::FD_ISA
