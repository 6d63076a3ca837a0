// What the drivers hand to the kernels, and the kernels of one instruction set.
//
// This header is compiled under every instruction set. It holds plain data and static functions
// only: the linker keeps one copy of an ordinary inline function, which might be the AVX-512 one.
#pragma once

#include <stdint.h>

#include "fd_ops/attention.h"
#include "fd_ops/merge_attention.h"
#include "fd_ops/select_tokens.h"
#include "fd_ops/write_cache.h"

namespace fd::cpu {

constexpr int kWidestStrip = 32;  // two vectors of the widest instruction set
constexpr int kMaxHeadDim = 576;
constexpr int kMaxTileRows = 192;
constexpr int kMaxIndexHeads = 128;
constexpr int kStepKeys = 64;  // keys per softmax step; steps start at multiples of it
constexpr int kRunKeys = 16;   // keys that lie in one block at any block size
constexpr int kLineFloats = 16;

struct Range {
  int64_t begin, end;
};

// The queries of one sequence.
struct Queries {
  int32_t seq;
  int32_t first_token;  // in q and out
  int32_t count;
  int32_t seq_len;
};

// Rows that attend together. With G query heads per KV head, row r of a sequence and KV head is
// query r / G and head r % G of the group. A tile holds the same rows of each of its KV heads.
struct Tile {
  Queries queries;
  int32_t kv_head;    // the first
  int32_t num_rows;   // of all its KV heads
  int32_t head_rows;  // of each
  int64_t first_row;
  Range keys;  // those that any row sees
};

// One query of select_tokens.
struct IndexQuery {
  int32_t token;
  int32_t num_keys;       // its own and the earlier ones
  const int32_t* blocks;  // its sequence's row of the block table
};

// A softmax state is `num_rows` rows of state_stride() floats: the weighted sum of values in
// whole strips, then the largest base-2 logit and the sum of weights.
static constexpr int state_stride(int v_head_dim) {
  return ((v_head_dim + kWidestStrip - 1) & -kWidestStrip) + kLineFloats;
}

// One thread's scratch. Only the part that a shape needs is ever touched.
struct alignas(64) Workspace {
  float queries[kMaxTileRows * (kMaxHeadDim + kLineFloats)];
  float unpacked[kStepKeys * (kMaxHeadDim + kLineFloats)];  // a step's keys, then its values
  uint16_t halves[kStepKeys * kMaxHeadDim];                 // likewise, from a quantised cache
  float weights[kMaxTileRows * kStepKeys];
  float lane_sums[kMaxTileRows * kLineFloats];
  float total[kMaxTileRows * state_stride(kMaxHeadDim)];
  float part[kMaxTileRows * state_stride(kMaxHeadDim)];
  Range row_keys[kMaxTileRows];
};

// The positions inside the window and the chunk of a query at `position`. They may begin before 0
// and end after the sequence.
static inline Range reach(const FdAttentionParams& p, int64_t position) {
  const int64_t right = p.causal ? 0 : p.window_right;
  Range range{p.window_left < 0 ? INT32_MIN : position - p.window_left,
              right < 0 ? INT32_MAX : position + right + 1};
  if (p.chunk_size == 0) return range;
  if (position < 0) return {0, 0};
  const int64_t chunk = position - position % p.chunk_size;
  if (range.begin < chunk) range.begin = chunk;
  if (range.end > chunk + p.chunk_size) range.end = chunk + p.chunk_size;
  return range;
}

// The keys that queries `first` to `last`, both included, may see. In a tree any query may be a
// root, and may be shown any new token.
static inline Range visible_keys(const FdAttentionParams& p, const Queries& queries, int64_t first,
                                 int64_t last) {
  const int64_t older = int64_t{queries.seq_len} - queries.count;
  int64_t begin = reach(p, p.tree_mask ? older : older + first).begin;
  int64_t end = p.tree_mask ? queries.seq_len : reach(p, older + last).end;
  if (begin < 0) begin = 0;
  if (end > queries.seq_len) end = queries.seq_len;
  return {begin, end < begin ? begin : end};
}

static constexpr int element_bytes(FdDtype dtype) { return dtype == FD_FLOAT32 ? 4 : 2; }

static inline char* head_address(const FdHeads& heads, FdDtype dtype, int64_t token, int64_t head) {
  return static_cast<char*>(heads.data) +
         (token * heads.token_stride + head * heads.head_stride) * element_bytes(dtype);
}

// Null for a tensor that is absent, whose strides are 0.
static inline char* row_address(const FdPaged& tensor, int64_t block, int head, int64_t offset) {
  return static_cast<char*>(tensor.data) +
         (block * tensor.block_stride + head * tensor.head_stride + offset * tensor.token_stride);
}

// Kernels trust their arguments: the drivers have checked every index.
struct KernelSet {
  const char* name;
  // Overwrites `state` with the attention of a tile over `keys`: tile.keys, or a piece of them
  // cut at multiples of kStepKeys.
  void (*attend)(const FdAttentionParams& p, const Tile& tile, Range keys, Workspace& workspace,
                 float* state);
  // Adds the state of later keys to `total`.
  void (*merge)(const FdAttentionParams& p, const Tile& tile, const float* part, float* total);
  // Writes the tile's output and LSE.
  void (*finish)(const FdAttentionParams& p, const Tile& tile, const float* state);
  // Rotates and stores one token. `position` is unused without RoPE.
  void (*write_token)(const FdWriteCacheParams& p, int64_t token, int64_t slot, int64_t position);
  // Writes one row of a merge: the sum of its parts, each times its weight, unless that is 0.
  void (*add_parts)(const FdMergeAttentionParams& p, int64_t token, int64_t head,
                    const float* weights);
  // Fills scores[key] for `keys`, which are whole steps. NaN becomes -inf.
  void (*score)(const FdSelectTokensParams& p, const IndexQuery& query, Range keys,
                Workspace& workspace, float* scores);
};

namespace portable {
extern const KernelSet kKernels;
}
namespace avx2 {
extern const KernelSet kKernels;
}
namespace avx512 {
extern const KernelSet kKernels, kBf16Kernels, kAmxKernels;
}

}  // namespace fd::cpu
