// Finds narrow sequences whose rows of the block table start alike. Such a group attends to its
// prefix once, as wide tiles. A thread speaks for one sequence, so the first 1,024 take part.
#pragma once

#include "cuda/attention/planner/queue.cuh"

namespace fd::cuda {

// Lives in shared memory.
class SharedPrefixes {
 public:
  struct Summary {
    int num_pieces = 0;
    int rows = 0;  // of one KV head, over every group
  };

  // Queues the prefixes' pieces, if the batch then reads `least_saving` bytes less.
  __device__ Summary plan(const AttentionArgs& a, const Batch& batch, float least_saving) {
    const int seq = threadIdx.x;
    leader_[seq] = -1;
    if (!a.schedule.find_shared) return {};
    const Batch::Sequence s = seq < batch.size() ? batch[seq] : Batch::Sequence{};
    const bool narrow = s.q_len > 0 && s.rows <= kNarrowRows;
    const int old_blocks = narrow ? max(s.seq_len - s.q_len, 0) / a.by_block : 0;

    const int depth = best_depth(a, old_blocks);
    if (!__syncthreads_or(depth > 0)) return {};
    elect_leaders(a, depth, old_blocks);
    const int num_seqs = min(batch.size(), kPlannerThreads);
    compare_with_leaders(a, num_seqs);
    return queue_groups(a, num_seqs, s, depth, least_saving);
  }

  // Leaves the keys of a shared prefix out of a narrow tile.
  __device__ void shorten(Tile& tile) const {
    if (tile.seq >= kPlannerThreads || leader_[tile.seq] < 0) return;
    const Group& group = groups_[leader_[tile.seq]];
    tile.kv_begin = group.keys;
    tile.prefix_token = group.first_token + place_[tile.seq];
    tile.prefix_count = group.count;
  }

 private:
  // Indexed by its leader.
  struct Group {
    int keys, tokens, first_token;
    int count;  // of its members, and later of its pieces
  };

  // Sequences with the same `block` meet in one slot of a hash table, which starts at `initial`.
  // Returns null for a negative block.
  __device__ static int* meet(int block, int initial) {
    constexpr int kSlots = PairTable::kSize;
    PairTable& table = PairTable::of_block();
    __syncthreads();
    for (int i = threadIdx.x; i < kSlots; i += kPlannerThreads) {
      table.keys[i] = -1;
      table.values[i] = initial;
    }
    __syncthreads();
    if (block < 0) return nullptr;
    for (uint32_t i = block * 0x9e3779b1u >> 16;; ++i) {
      const int found = atomicCAS(table.keys + i % kSlots, -1, block);
      if (found == -1 || found == block) return table.values + i % kSlots;
    }
  }

  // A short system prompt may be common to all and a long document to some. Tries depths that
  // double, and returns the one, in blocks, at which this sequence saves most; 0 if none.
  __device__ int best_depth(const AttentionArgs& a, int old_blocks) {
    int best = 0;
    int64_t best_saving = 0;
    const auto last_block = [&](int depth) {
      return depth <= old_blocks ? table_row(a, threadIdx.x)[depth - 1] : -1;
    };
    int depth = (kMinSharedTokens + a.cache.block_size - 1) / a.by_block;
    for (int deeper = last_block(depth);; depth *= 2) {
      const int block = deeper;
      deeper = last_block(2 * depth);
      int* count = meet(block, 0);
      const bool met = count && atomicAdd(count, 1) > 0;
      if (!__syncthreads_or(met)) return best;
      const int64_t saving = count ? int64_t{*count - 1} * depth : 0;
      if (saving > 0 && saving >= best_saving) {
        best = depth;
        best_saving = saving;
      }
    }
  }

  __device__ void elect_leaders(const AttentionArgs& a, int depth, int old_blocks) {
    const int seq = threadIdx.x;
    int* lowest = meet(depth > 0 ? table_row(a, seq)[depth - 1] : -1, kPlannerThreads);
    if (lowest) atomicMin(lowest, seq);
    __syncthreads();
    leader_[seq] = lowest ? *lowest : -1;
    common_[seq] = min(old_blocks, 2 * depth);
    groups_[seq] = {INT_MAX, 0, 0, 0};
    __syncthreads();
  }

  // One equal block only suggests a common prefix: every entry is compared.
  __device__ void compare_with_leaders(const AttentionArgs& a, int num_seqs) {
    for (int seq = threadIdx.x / 32; seq < num_seqs; seq += kPlannerThreads / 32) {
      const int leader = leader_[seq];
      if (leader < 0 || leader == seq) continue;
      const int *own = table_row(a, seq), *other = table_row(a, leader);
      const int limit = min(common_[seq], common_[leader]);
      int common = limit;
#pragma unroll 8
      for (int i = lane_id(); i < limit; i += 32)
        common = own[i] != other[i] ? min(common, i) : common;
      common = __reduce_min_sync(kAllLanes, common);
      __syncwarp();
      if (lane_id() == 0) common_[seq] = common;
    }
    __syncthreads();
  }

  __device__ Summary queue_groups(const AttentionArgs& a, int num_seqs, const Batch::Sequence& s,
                                  int depth, float least_saving) {
    const int seq = threadIdx.x, leader = leader_[seq];
    const bool member = leader >= 0 && common_[seq] >= depth;
    if (member) {
      atomicMin(&groups_[leader].keys, common_[seq] * a.cache.block_size);
      atomicAdd(&groups_[leader].count, 1);
      place_[seq] = atomicAdd(&groups_[leader].tokens, s.q_len);
    }
    __syncthreads();
    Group& own = groups_[seq];
    const bool leads = own.count > 1;
    const int64_t saved_keys = scan(
        num_seqs, [&](int) { return leads ? int64_t{own.count - 1} * own.keys : 0; },
        [](int, int64_t) {});
    const bool worthwhile = saved_keys * a.schedule.key_bytes >= least_saving;
    const bool stays = worthwhile && member && groups_[leader].count > 1;
    if (!stays) leader_[seq] = -1;
    if (!worthwhile) return {};

    const int rows = leads ? own.tokens * a.group : 0;
    const Tile whole{seq, 0, 0, own.keys, 0, 0, 0, own.keys, {0, a.cache.num_kv_heads}};
    const auto write_tiles = [&](int, int64_t before) {
      own.first_token = int(before);
      Tile* tile = a.view.queue_tiles + (before >> 32);
      for (int row = 0; row < rows; row += kMmaWideRows, ++tile) {
        *tile = whole;
        tile->q_begin = own.first_token;
        tile->row_begin = row;
        tile->num_rows = min(kMmaWideRows, rows - row);
      }
    };
    const int64_t totals = scan(
        num_seqs, [&](int) { return int64_t{ceil_div(rows, kMmaWideRows)} << 32 | rows / a.group; },
        write_tiles);
    for (int i = 0; stays && i < s.q_len; ++i) {
      a.view.shared_tokens[groups_[leader].first_token + place_[seq] + i] = s.q_begin + i;
    }

    // Scratch is [piece][KV head][row of any group].
    const Schedule& schedule = a.schedule;
    const int all_rows = int(totals) * a.group, stride = all_rows * a.cache.num_kv_heads;
    const Queue queue(a, totals >> 32, schedule.mma_line().blocks, schedule.mma_line().step,
                      min(schedule.shared_rows / stride, kMaxMmaPieces),
                      kCutWaves * schedule.mma_line().blocks, WideCosts::of_mma());
    if (leads) own.count = queue.count_for(whole);
    const int num_pieces = queue.write_pieces(0, [&](Piece& piece, int) {
      piece.partial = schedule.shared_partial + piece.kv_head * all_rows + piece.q_begin * a.group +
                      piece.row_begin;
      piece.partial_stride = stride;
    });
    return {num_pieces, all_rows};
  }

  Group groups_[kPlannerThreads];
  int leader_[kPlannerThreads];  // the group's lowest sequence, or -1
  int common_[kPlannerThreads];  // blocks in common with the leader
  int place_[kPlannerThreads];   // of the sequence's first token among the group's
};

}  // namespace fd::cuda
