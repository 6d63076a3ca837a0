#include <algorithm>
#include <cstring>
#include <vector>

#include "common/moved_tensors.h"
#include "cpu/checks.h"
#include "cpu/ops.h"
#include "cpu/thread_pool.h"

namespace fd::cpu {
namespace {

constexpr double kWorkPerByte = 4;  // in attention's multiply-adds

struct Slot {
  int64_t block, offset;
};

struct Move {
  Slot source, target;
};

std::vector<Move> checked_moves(const FdMoveTokensParams& p) {
  const FdCache& cache = p.layers[0];
  const auto row = [&](int64_t slot) {
    return Slot{slot / cache.block_size, slot % cache.block_size};
  };
  std::vector<Move> moves;
  std::vector<int64_t> targets;
  for (int i = 0; i < p.num_moves; ++i) {
    const int64_t source = checked_slot(cache, "source_slots", p.source_slots, p.slots_dtype, i);
    const int64_t target = checked_slot(cache, "target_slots", p.target_slots, p.slots_dtype, i);
    if (source < 0 || target < 0) continue;
    targets.push_back(target);
    if (source != target) moves.push_back({row(source), row(target)});
  }
  std::sort(targets.begin(), targets.end());
  const auto twice = std::adjacent_find(targets.begin(), targets.end());
  if (twice != targets.end()) {
    fail(FD_INVALID_ARGUMENT, "target_slots: expected each slot at most once, got ", *twice,
         " twice");
  }
  return moves;
}

void move_head(const FdPaged& tensor, int head, int64_t row_bytes, const std::vector<Move>& moves,
               char* staged) {
  const auto row = [&](Slot slot) { return row_address(tensor, slot.block, head, slot.offset); };
  for (size_t i = 0; i < moves.size(); ++i) {
    std::memcpy(staged + i * row_bytes, row(moves[i].source), row_bytes);
  }
  for (size_t i = 0; i < moves.size(); ++i) {
    std::memcpy(row(moves[i].target), staged + i * row_bytes, row_bytes);
  }
}

}  // namespace

void move_tokens(const FdMoveTokensParams& p) {
  const std::vector<Move> moves = checked_moves(p);
  const FdCache& cache = p.layers[0];
  const auto groups = moved_tensors(p);
  const int64_t head_bytes = moves.size() * groups[0].row_bytes;
  const int threads =
      threads_for(kWorkPerByte * head_bytes * cache.num_kv_heads * groups[0].tensors.size());
  // Allocated first, so that running out of memory cannot leave some layers moved.
  std::vector<char> staged(threads * head_bytes);
  parallel_for(threads, threads, [&](int64_t thread) {
    for (const MovedTensors& group : groups) {
      for (size_t i = thread; i < group.tensors.size() * cache.num_kv_heads; i += threads) {
        move_head(group.tensors[i / cache.num_kv_heads], i % cache.num_kv_heads, group.row_bytes,
                  moves, staged.data() + thread * head_bytes);
      }
    }
  });
}

}  // namespace fd::cpu
