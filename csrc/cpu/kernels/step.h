// Where the keys and values of one softmax step lie in the paged cache.
#pragma once

#include "cpu/kernels/formats.h"

namespace fd::cpu::FD_ISA {

constexpr int kStepRuns = kStepKeys / kRunKeys;
constexpr int kLineBytes = 64;

// kStepKeys rows of a matrix, as runs of kRunKeys rows.
struct Runs {
  const char* run[kStepRuns];
  int64_t row_bytes;

  const char* row(unsigned key) const { return run[key / kRunKeys] + key % kRunKeys * row_bytes; }
};

// The kStepKeys positions from `origin`, of which those from origin + begin to origin + end are
// live. The others may hold anything: their logits are masked and their values never multiplied.
struct Step {
  int64_t origin;
  int begin, end;
  const Range* row_keys;          // what each row of the tile sees; later rows end no earlier
  int64_t cache_rows[kStepRuns];  // a run without live keys borrows a live one's row

  Step(const FdAttentionParams& p, const Tile& tile, const Range* row_keys, int64_t origin)
      : origin(origin),
        begin(greater<int64_t>(tile.keys.begin - origin, 0)),
        end(lesser<int64_t>(tile.keys.end - origin, kStepKeys)),
        row_keys(row_keys) {
    const int32_t* blocks = p.sequences.block_table + tile.queries.seq * p.sequences.table_stride;
    const int block_shift = __builtin_ctz(p.cache.block_size);
    for (int i = 0; i < kStepRuns; ++i) {
      const int64_t key = origin + (lesser(greater(i * kRunKeys, begin), end - 1) & -kRunKeys);
      cache_rows[i] = cache_row(p.cache, blocks[key >> block_shift], tile.kv_head,
                                key & (p.cache.block_size - 1));
    }
  }

  // Where the keys of the rows before `row_end` end. Products skip what lies beyond.
  int end_for(int row_end) const {
    return greater<int64_t>(lesser<int64_t>(row_keys[row_end - 1].end - origin, end), 0);
  }

  Runs in(const void* tensor, int64_t row_bytes) const {
    Runs runs{{}, row_bytes};
    for (int i = 0; i < kStepRuns; ++i) {
      runs.run[i] = static_cast<const char*>(tensor) + cache_rows[i] * row_bytes;
    }
    return runs;
  }
};

// Fetches what the next phase will read, in equal slices during this one. The hardware cannot
// guess the next block, and one burst would stall the arithmetic.
class Prefetcher {
 public:
  explicit Prefetcher(const Runs& runs) : runs_(runs) {}

  void spread_over(int slices) { slice_bytes_ = ceil_div(kRunKeys * runs_.row_bytes, slices); }

  FD_INLINE void fetch_slice() {
    for (due_ += slice_bytes_; done_ < due_; done_ += kLineBytes) {
      FD_UNROLL
      for (const char* run : runs_.run) __builtin_prefetch(run + done_, 0, 2);
    }
  }

 private:
  Runs runs_;
  int64_t slice_bytes_ = 0, due_ = 0, done_ = 0;
};

}  // namespace fd::cpu::FD_ISA
