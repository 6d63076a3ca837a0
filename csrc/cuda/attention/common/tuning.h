// Tile shapes and cost estimates. The figures were measured on an H100 80GB HBM3.
#pragma once

#include <cstdint>

#include "cuda/attention/common/heads.h"

namespace fd::cuda {

// The mma kernel's ring fits the 99 KiB that sm_86 gives a block, and twice into an sm_80 or sm_90.
constexpr int kMmaSharedBytes = 99 << 10;

// Keys per step of the mma kernel: 32 KiB of K and V at most, and 16 KiB of codes with small heads.
constexpr int mma_step_keys(int head_dim, int key_bits) {
  const int keys = is_huge(head_dim) ? 16 : head_dim > 128 ? 32 : 64;
  return head_dim == 64 || key_bits <= (head_dim > 128 ? 8 : 4) ? 2 * keys : keys;
}

// Narrow pieces of codes keep as many bytes under way as two steps of FP8 have. More only lengthen
// the queues in front of memory, and some SMs then get more than their part.
constexpr int quantized_narrow_stages(int key_bits, int value_bits) {
  return 1 + (2 * 16 + key_bits + value_bits - 1) / (key_bits + value_bits);
}

// The steps that a block asks L2 for while the previous kernel ends.
constexpr int prefetched_steps(bool quantized) { return quantized ? 4 : 1; }

// Small heads keep the tensor cores busy only with a third consumer. With heads of 96 its registers
// come from a shorter step, which would slow the widening of codes.
constexpr bool has_half_steps(int head_dim, bool quantized) { return head_dim == 96 && !quantized; }
constexpr int hopper_step_keys(int head_dim, bool quantized) {
  return value_dim(head_dim) > 128 || has_half_steps(head_dim, quantized) ? 64 : 128;
}
// `widens`: tiles widen their codes, for which the producer takes the registers of the third
// consumer. That warpgroup then idles.
constexpr int hopper_consumers(int head_dim, bool quantized, bool widens) {
  return (head_dim == 64 && !widens) || has_half_steps(head_dim, quantized) ? 3 : 2;
}
constexpr int hopper_rows(int head_dim, bool quantized, bool widens) {
  return is_huge(head_dim) ? 64 : 64 * hopper_consumers(head_dim, quantized, widens);
}

// Costs, in steps.
constexpr int kPieceCost = 1;           // to start and finish a piece
constexpr int kQuantizedPieceCost = 3;  // a narrow one, whose queries are converted too
constexpr int kHopperPieceCost = 3;     // a wide one, while the tensor cores idle
constexpr int kNarrowCutCost = 2;       // to store and count a narrow part, and begin to merge
constexpr int kWideCutCost = 2;         // to store a wide part in the mma kernel
constexpr int kHopperMergeCost = 1;     // to begin a merge
constexpr int kPlannerCost = 3;         // of its launch, beside MLA's steps
// To start and finish a narrow piece of the Hopper kernel, which one consumer does alone. A huge
// head's steps are longer, but so is storing its rows.
constexpr int hopper_narrow_piece_cost(int head_dim, bool quantized, int rows) {
  return is_huge(head_dim) ? 1 + rows / 32 : quantized ? 4 : 3;
}
// A merge takes in so many parts in the time of a step. One block of the mma kernel does it all,
// and can fetch only so many values in that time.
constexpr int merges_per_step(bool hopper) { return hopper ? 16 : 8; }
constexpr int kMergedValuesPerStep = 12 << 10;
// A shorter share of the line saves less than its merge costs.
constexpr int min_share_steps(bool hopper, int head_dim) {
  return hopper && !is_huge(head_dim) ? 1 : 2;
}
// With 16-bit rows, this part of the mma kernel's grid reads a short line as fast as more would. So
// shares grow to so many steps before more blocks are used.
constexpr int kGridPerSpread = 4;
constexpr int kMostUnspreadSteps = 4;

// What a cut piece of the Hopper kernel adds, to store its result and merge its share of the tile.
// Tiles with half steps have more rows, too.
constexpr float hopper_cut_cost(int head_dim, bool quantized) {
  return (.5f + 2.f * value_dim(head_dim) / 128) *
         (has_half_steps(head_dim, quantized) ? 2.5f : 1.f);
}

// In a batch with a line, each further wave of a queue with cuts costs so many cuts more.
constexpr float kCutWaveCost = 2.f;

// A step of the Hopper kernel's line takes this part of a wide one.
constexpr float narrow_step_cost(int head_dim, bool quantized) {
  return quantized ? 1.3f : is_huge(head_dim) ? 1.f : 0.8f;
}
// Memory gives so many bytes in the time of a wide step.
constexpr int kBytesPerWideStep = 15 << 18;
// What a line loses if the mma kernel runs it before the wide tiles. That kernel is the faster one
// over codes, which makes up for some of it.
constexpr int own_phase_cost(bool quantized) { return quantized ? 4 : 8; }

// Beyond this many, a second launch takes less time than one SM needs to write the pieces.
constexpr int kManyNarrowPieces = 1536;

// The pieces of cut wide tiles fill the grid at most this many times, which bounds their scratch.
constexpr int kCutWaves = 3;
// No tile is cut if each block has work for so many of the longest.
constexpr int kUncutWaves = 16;
// With work for fewer than so many of the longest, the queue is sorted. A longer one would lose by
// that, since tiles of one sequence no longer find each other's keys in L2.
constexpr int kSortedWaves = 3;
constexpr int kMostSortedTiles = 512;  // each is compared with all the others

// What a tile loses in each step by widening its own keys, and the steps that its start counts as.
constexpr float widening_tile_cost(int head_dim) {
  if (head_dim < 128) return head_dim == 64 ? 0.35f : 0.2f;
  return head_dim == 256 ? 0.5f : is_huge(head_dim) ? 0.4f : 0.3f;
}
constexpr float kWideningPieceCost = 2.f;
// Widening beforehand costs this for each step of keys, which memory sets.
constexpr float kWideningCost = 2.8f;
// And every block loses this. If it has a share of the line, it must first merge that too.
constexpr float widening_phase_cost(bool after_line) { return after_line ? 7.f : 1.25f; }
// That is a mean over the grid. Such a block itself starts on its widened pieces so much later.
constexpr float kLinePhaseCost = 12.f;
// What the grid loses, at least, if a few tiles that widen their own keys come before the others.
constexpr float kInTilePhaseCost = 1.f;
// A plan has scratch for one sequence of keys for every so many rows of the batch.
constexpr int kMinWidenedRows = 512;
// Batches with no more tokens a sequence than this verify drafts, and get no scratch for that.
constexpr int kMostDraftTokens = 8;
// Keys for which the scratch has no room are widened by each tile.
constexpr int64_t kMaxWidenedBytes = 256 << 20;

// A prefix is attended to once if it is this long, and if the batch then reads this much less.
constexpr int kMinSharedTokens = 256;
constexpr int kMinSharedSavingBytes = 8 << 20;
// Where the Hopper kernel would otherwise do better alone, the mma kernel can earn its launch only
// if the block table spans so many bytes.
constexpr int kSecondLaunchBytes = 64 << 20;
// Beside wide tiles the search costs a second launch, so there it is made only among this many.
constexpr int kMinSharingSeqs = 16;
// The Hopper kernel's blocks merge together. That wins with so many values in a part, if there
// are so few tiles that each has many parts.
constexpr int kLargePartValues = 1280;
constexpr int kMinPartsForHopper = 4;
// But it is slower over codes. So those must also be of so few tiles, or of so few keys in all.
constexpr int kMostLongCodeTiles = 2;
constexpr int kMostCodeKeys = 128 << 10;
// The mma kernel reads narrow tiles of codes a tenth faster, which beside wide ones is worth a
// launch only among this many sequences.
constexpr int kMinNarrowCodeSeqs = 8;
// A step that an engine has filled with prefill has at least so many tokens.
constexpr int kFewestBudgetTokens = 512;

}  // namespace fd::cuda
