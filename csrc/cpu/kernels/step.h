// Where the keys and values of one softmax step lie in the paged cache.
#pragma once

#include "cpu/kernels/formats.h"

namespace fd::cpu::FD_ISA {

constexpr int kStepRuns = kStepKeys / kRunKeys;
constexpr int kLineBytes = 64;
constexpr int kPageBytes = 4096;

// kStepKeys rows of a matrix, as runs of kRunKeys rows.
struct Runs {
  const char* run[kStepRuns];
  int64_t stride;  // bytes from row to row

  const char* row(unsigned key) const { return run[key / kRunKeys] + key % kRunKeys * stride; }
};

// A step's scales, each times `factor`.
FD_INLINE void read_scales(const Runs& runs, FdDtype dtype, float factor, float* scales) {
  with_float_format(dtype, [&](auto format) {
    char gathered[kStepKeys * format.kBytes];
    const bool adjacent = runs.stride == format.kBytes;
    for (int key = 0; key < kStepKeys && !adjacent; ++key) {
      __builtin_memcpy(gathered + key * format.kBytes, runs.row(key), format.kBytes);
    }
    for (int key = 0; key < kStepKeys; key += kLanes) {
      const char* from = adjacent ? runs.row(key) : gathered + key * format.kBytes;
      store(scales + key, format.read(from) * factor);
    }
  });
}

// The contiguous parts of each run, `stride` apart: its rows, or the whole of it.
struct Spans {
  int count;
  int64_t bytes;

  Spans(const Runs& runs, int64_t row_bytes)
      : count(runs.stride == row_bytes ? 1 : kRunKeys), bytes(kRunKeys / count * row_bytes) {}
};

// The kStepKeys positions from `origin`, of which those from origin + begin to origin + end are
// live. The others may hold anything: their logits are masked and their values never multiplied.
struct Step {
  int64_t origin;
  int begin, end;
  const Range* row_keys;  // what each row of a KV head sees; later rows end no earlier
  int32_t blocks[kStepRuns], offsets[kStepRuns];  // a run without live keys borrows a live one's

  Step(const FdAttentionParams& p, const Tile& tile, const Range* row_keys, int64_t origin)
      : origin(origin),
        begin(greater<int64_t>(tile.keys.begin - origin, 0)),
        end(lesser<int64_t>(tile.keys.end - origin, kStepKeys)),
        row_keys(row_keys) {
    const int32_t* table = p.sequences.block_table + tile.queries.seq * p.sequences.table_stride;
    const uint32_t block_size = p.cache.block_size;
    for (int i = 0; i < kStepRuns; ++i) {
      const uint32_t key = origin + (lesser(greater(i * kRunKeys, begin), end - 1) & -kRunKeys);
      blocks[i] = table[key / block_size];
      offsets[i] = key % block_size;
    }
  }

  // Where the keys of the rows before `row_end` end. Products skip what lies beyond.
  int end_for(int row_end) const {
    return greater<int64_t>(lesser<int64_t>(row_keys[row_end - 1].end - origin, end), 0);
  }

  Runs in(const FdPaged& tensor, int kv_head) const {
    Runs runs{{}, tensor.token_stride};
    for (int i = 0; i < kStepRuns; ++i) {
      runs.run[i] = row_address(tensor, blocks[i], kv_head, offsets[i]);
    }
    return runs;
  }
};

// Prefetches two lines for each page of the runs. The second starts a Xeon's own prefetcher there.
FD_INLINE void touch_pages(const Runs& runs) {
  const int64_t apart = greater<int64_t>(runs.stride, kPageBytes);
  for (int64_t at = 0; at < kRunKeys * runs.stride; at += apart) {
    for (const char* run : runs.run) __builtin_prefetch(run + at, 0, 2);
    for (const char* run : runs.run) __builtin_prefetch(run + at + kLineBytes, 0, 2);
  }
}

// Fetches what the next phase will read, in equal slices during this one. The hardware cannot
// guess the next block, and one burst would stall the arithmetic.
class Prefetcher {
 public:
  // Fetches one of `parts` equal stretches of each run.
  Prefetcher(const Runs& runs, int64_t row_bytes, int part = 0, int parts = 1)
      : runs_(runs), spans_(runs, row_bytes) {
    const int span_lines = ceil_div(spans_.bytes, kLineBytes);
    lines_ = ceil_div(spans_.count * span_lines, parts);
    span_ = part * lines_ / span_lines * runs.stride;
    at_ = span_ + part * lines_ % span_lines * kLineBytes;
  }

  void spread_over(int slices) { slice_lines_ = ceil_div(lines_ * kUnit, slices); }

  FD_INLINE void fetch_slice() {
    for (due_ += slice_lines_; due_ > 0; due_ -= kUnit) {
      FD_UNROLL
      for (const char* run : runs_.run) __builtin_prefetch(run + at_);
      at_ += kLineBytes;
      if (at_ >= span_ + spans_.bytes) at_ = span_ += greater(runs_.stride, spans_.bytes);
    }
  }

 private:
  static constexpr int64_t kUnit = 64;  // lines are counted in these parts

  Runs runs_;
  Spans spans_;
  int64_t lines_;  // of each run
  int64_t slice_lines_ = 0, due_ = 0;
  int64_t span_, at_;  // bytes into each run
};

// What a tile fetches while it multiplies a KV head's keys, and while it adds that head's values.
// Memory gives adjoining rows faster in the order of their addresses than in that of their use.
class FetchOrder {
 public:
  FetchOrder(const FdCache& cache, const Tile& tile, int64_t k_bytes, int64_t v_bytes)
      : cache_(cache), tile_(tile), k_bytes_(k_bytes), v_bytes_(v_bytes) {
    const FdPaged &k = cache.k, &v = cache.v;
    one_row_ = v.data == static_cast<char*>(k.data) + k_bytes && v.block_stride == k.block_stride &&
               v.head_stride == k.head_stride && v.token_stride == k.token_stride;
  }

  FD_INLINE Prefetcher during_keys(int kv_head, const Step& step, const Step& next) const {
    if (one_row_) return share(kv_head, next, cache_.k, k_bytes_ + v_bytes_, 0, 2);
    if (cache_.v.data) return share(kv_head, step, cache_.v, v_bytes_);
    return share(kv_head, next, cache_.k, k_bytes_);
  }

  FD_INLINE Prefetcher during_values(int kv_head, const Step& next) const {
    if (one_row_) return share(kv_head, next, cache_.k, k_bytes_ + v_bytes_, 1, 2);
    return share(kv_head, next, cache_.k, k_bytes_);
  }

 private:
  // A head's share of one of `parts`. If the heads' rows adjoin, it is a stretch of all of them.
  FD_INLINE Prefetcher share(int kv_head, const Step& step, const FdPaged& tensor,
                             int64_t row_bytes, int part = 0, int parts = 1) const {
    if (tensor.head_stride >= row_bytes + kLineBytes)
      return {step.in(tensor, kv_head), row_bytes, part, parts};
    const int heads = tile_.num_rows / tile_.head_rows;
    return {step.in(tensor, tile_.kv_head), (heads - 1) * tensor.head_stride + row_bytes,
            part * heads + kv_head - tile_.kv_head, parts * heads};
  }

  const FdCache& cache_;
  const Tile& tile_;
  int64_t k_bytes_, v_bytes_;
  bool one_row_;  // a token's K is followed by its V
};

}  // namespace fd::cpu::FD_ISA
