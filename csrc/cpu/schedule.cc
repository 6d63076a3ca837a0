#include "cpu/schedule.h"

#include <algorithm>
#include <cmath>

#include "cpu/checks.h"
#include "cpu/thread_pool.h"

namespace fd::cpu {
namespace {

constexpr int kMaxTreeTokens = 64;
constexpr int kTasksPerThread = 4;  // so that threads of unequal speed finish together
constexpr int64_t kMinPieceKeys = 256;
constexpr int kFewRows = 16;       // their states are small enough to keep one for each segment
constexpr int kRowsToReadKey = 3;  // reading a key takes as long as this many rows use it

int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

void check_tree_size(const FdAttentionParams& p, const Queries& queries) {
  require(!p.tree_mask || queries.count <= kMaxTreeTokens, "tree_mask: expected at most ",
          kMaxTreeTokens, " new tokens per sequence, got ", queries.count, " in sequence ",
          queries.seq);
}

void check_live_blocks(const FdAttentionParams& p, const Queries& queries) {
  if (queries.count == 0) return;
  check_blocks(p.cache, p.sequences, queries.seq, visible_keys(p, queries, 0, queries.count - 1));
}

// A tile's queries and sums stay in a 512 KiB L2 cache.
int64_t tile_rows(const FdCache& cache) {
  return cache.head_dim <= 128 ? kMaxTileRows : kMaxTileRows / 2;
}

void add_tiles(const FdAttentionParams& p, const Queries& queries, std::vector<Tile>& tiles) {
  const int64_t group = p.num_heads / p.cache.num_kv_heads;
  const int64_t rows = queries.count * group, most = tile_rows(p.cache);
  for (int kv_head = 0; kv_head < p.cache.num_kv_heads; ++kv_head) {
    for (int64_t first = 0; first < rows; first += most) {
      const auto count = static_cast<int32_t>(std::min(most, rows - first));
      const Range keys = visible_keys(p, queries, first / group, (first + count - 1) / group);
      tiles.push_back({queries, kv_head, count, count, first, keys});
    }
  }
}

std::vector<Tile> make_tiles(const FdAttentionParams& p) {
  std::vector<Tile> tiles;
  tiles.reserve(int64_t{p.sequences.num_seqs} * p.cache.num_kv_heads);
  int32_t used = 0;
  for (int seq = 0; seq < p.sequences.num_seqs; ++seq) {
    const Queries queries = checked_queries(p, seq);
    check_tree_size(p, queries);
    check_live_blocks(p, queries);
    add_tiles(p, queries, tiles);
    used += queries.count;
  }
  add_tiles(p, {0, used, p.num_tokens - used, 0}, tiles);  // padding: a sequence without keys
  return tiles;
}

// In multiply-adds. Starting and finishing a task costs about as much as one step.
double work_of(const FdAttentionParams& p, const Tile& tile, Range keys) {
  const int rows = tile.num_rows + tile.num_rows / tile.head_rows * kRowsToReadKey;
  return static_cast<double>(keys.end - keys.begin + kStepKeys) * rows *
         (p.cache.head_dim + p.v_head_dim);
}

// The length of a tile's pieces, should it be cut. It depends on one head's work alone, and whole
// segments give the bits of an uncut tile, so `join_heads` changes no bit.
int64_t piece_keys(const FdAttentionParams& p, const Tile& tile, double share) {
  const double work = work_of(p, tile, tile.keys) * tile.head_rows / tile.num_rows;
  if (p.deterministic || work <= share) return kSegmentKeys;
  const auto pieces = static_cast<int64_t>(std::ceil(work / share));
  const int64_t steps = ceil_div(tile.keys.end - tile.keys.begin, pieces * kStepKeys);
  const int64_t length = std::max(kMinPieceKeys, steps * kStepKeys);
  return tile.head_rows <= kFewRows ? std::min(length, kSegmentKeys) : length;
}

// In a token-major cache a head's rows lie far apart, and memory is slow to give them alone. So
// small tiles of neighbouring heads become one, as long as no task then exceeds `share`.
void join_heads(const FdAttentionParams& p, double share, std::vector<Tile>& tiles) {
  if (!p.cache.v.data || p.cache.k.token_stride <= p.cache.k.head_stride) return;
  std::vector<Tile> joined;
  for (const Tile& tile : tiles) {
    if (tile.kv_head > 0 && tile.first_row == 0 && joined.back().first_row == 0) {
      Tile& last = joined.back();
      const int rows = last.num_rows + tile.num_rows, heads = rows / tile.num_rows;
      int64_t keys = tile.keys.end - tile.keys.begin;
      if (tile.head_rows <= kFewRows) keys = std::min(keys, piece_keys(p, tile, share));
      if (rows <= tile_rows(p.cache) && heads * work_of(p, tile, {0, keys}) <= share) {
        last.num_rows = rows;
        continue;
      }
    }
    joined.push_back(tile);
  }
  tiles = std::move(joined);
}

void add_tasks(const FdAttentionParams& p, int64_t index, double share, Schedule& schedule) {
  const Tile& tile = schedule.tiles[index];
  const double work = work_of(p, tile, tile.keys);
  if (work <= share || tile.keys.end - tile.keys.begin <= kMinPieceKeys) {
    schedule.tasks.push_back({index, tile.keys, 0, 1, 0, work});
    return;
  }
  const int64_t length = piece_keys(p, tile, share);
  const int64_t first = tile.keys.begin / length;
  const auto pieces = static_cast<int32_t>(ceil_div(tile.keys.end, length) - first);
  for (int32_t piece = 0; piece < pieces; ++piece) {
    const int64_t start = (first + piece) * length;
    const Range keys{std::max(start, tile.keys.begin), std::min(start + length, tile.keys.end)};
    schedule.tasks.push_back(
        {index, keys, piece, pieces, schedule.state_floats, work_of(p, tile, keys)});
  }
  if (pieces > 1) schedule.state_floats += pieces * state_size(p, tile);
}

}  // namespace

Schedule make_schedule(const FdAttentionParams& p) {
  Schedule schedule;
  schedule.tiles = make_tiles(p);
  double work = 0;
  for (const Tile& tile : schedule.tiles) work += work_of(p, tile, tile.keys);
  schedule.threads = threads_for(work);

  const double share = schedule.threads == 1 ? work : work / (schedule.threads * kTasksPerThread);
  join_heads(p, share, schedule.tiles);
  schedule.tasks.reserve(schedule.tiles.size());
  for (size_t index = 0; index < schedule.tiles.size(); ++index) {
    add_tasks(p, index, share, schedule);
  }
  if (schedule.threads > 1) {
    std::stable_sort(schedule.tasks.begin(), schedule.tasks.end(),
                     [](const Task& a, const Task& b) { return a.work > b.work; });
  }
  return schedule;
}

}  // namespace fd::cpu
