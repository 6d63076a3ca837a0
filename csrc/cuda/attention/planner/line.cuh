// Narrow tiles: one line of steps, cut into equal shares. Several blocks walk each share abreast,
// on neighbouring KV heads: in a token-major cache these have sectors in common.
#pragma once

#include "cuda/attention/planner/tools.cuh"

namespace fd::cuda {

class Line {
 public:
  __device__ Line(const AttentionArgs& a, const LineShape& shape)
      : a_(a),
        schedule_(a.schedule.lines[shape.on_hopper]),
        tiles_(a.view.narrow_tiles),
        heads_(schedule_.heads.value),
        shift_(log2_of(a.deterministic ? kSegmentTokens : schedule_.step)),
        shape_(shape) {}

  // The whole of the planner's block lays the line out, for at most `blocks` of the grid.
  __device__ Line(const AttentionArgs& a, bool on_hopper, int num_tiles, int prefix_rows,
                  int blocks)
      : Line(a, LineShape{on_hopper, num_tiles, prefix_rows}) {
    shape_.lead = schedule_.piece_cost;
    lay_out();
    const int shares = max(blocks / schedule_.abreast, 1);
    const int most = longest(tiles_, shape_.num_tiles, shift_), least = least_share(most, shares);
    shape_.share = max(ceil_div(shape_.length, shares), int64_t{max(least, shape_.lead + 1)});
    if (units() <= shares) try_one_piece_per_block(least, shares);
    if (!shape_.padded && shape_.length == int64_t{units()} * (most + shape_.lead))
      try_whole_tiles(most + shape_.lead);
  }

  __device__ const LineShape& shape() const { return shape_; }

  // Those with a share. The others' first pieces have no rows.
  __device__ int busy_blocks() const {
    return ceil_div(shape_.length, shape_.share) * schedule_.abreast.value;
  }

  // Takes a grid of any size.
  __device__ void write_pieces() const {
    const int threads = gridDim.x * blockDim.x;
    const Divisor &abreast = schedule_.abreast, &heads = schedule_.heads;
    const int count = (schedule_.shares + units()) * abreast.value;
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += threads) {
      const int place = i / abreast, unit = place - schedule_.shares;
      Piece piece = unit < 0 ? first_of_block(place) : cut(unit / heads, unit % heads, 0);
      move_aside(piece, i % abreast);
      a_.view.narrow[i] = piece;
      if (piece.num_rows > 0) clear_counters(a_, piece);
    }
  }

 private:
  // From the first of the heads that go abreast to another. Each has its own part of the scratch.
  __device__ void move_aside(Piece& piece, int heads) const {
    piece.kv_head += heads;
    piece.next += piece.next < 0 ? 0 : heads;
    piece.partial += heads * schedule_.head_rows;
    piece.prefix_partial += heads * shape_.prefix_rows;
  }

  // A unit is a tile of the KV heads that go abreast. On the line it takes a lead for its set-up,
  // then its steps.
  __device__ int units() const { return shape_.num_tiles * heads_; }

  __device__ int span(const Tile& tile) const {
    const int steps = steps_of(tile, shift_);
    return shape_.padded ? ceil_div(steps, int(shape_.share)) * int(shape_.share)
                         : shape_.lead + steps;
  }

  __device__ void lay_out() {
    shape_.length = scan(
        shape_.num_tiles, [&](int i) { return int64_t{span(tiles_[i])} * heads_; },
        [&](int i, int64_t start) { tiles_[i].start = start; });
  }

  // Shorter shares of a tile of `steps` would take longer to merge than they save.
  __device__ int least_share(int steps, int shares) const {
    if (a_.deterministic) return 1;
    const int shortest = min_share_steps(shape_.on_hopper, a_.kernel_dim);
    int least = max(shortest, int(sqrtf(steps * schedule_.merge_cost) + .5f));
    if (!shape_.on_hopper && !a_.quantized) {
      const int64_t spread = (shape_.length - units() * shape_.lead) * kGridPerSpread / shares;
      least = max(least, int(min(spread + 1, int64_t{kMostUnspreadSteps})));
    }
    return steps <= least + shortest ? steps : least;
  }

  // In a small batch a block's second piece costs more than a slightly longer share. Each warp
  // tries one length.
  __device__ void try_one_piece_per_block(int least, int shares) {
    const int shortest = max(least, int(ceil_div(shape_.length - units() * shape_.lead, shares)));
    const int share = shortest + threadIdx.x / 32 * (1 + shortest / 256);
    int pieces = 0;
    for (int i = lane_id(); i < shape_.num_tiles; i += 32) {
      pieces += ceil_div(steps_of(tiles_[i], shift_), share);
    }
    const bool fits = __reduce_add_sync(kAllLanes, pieces) * heads_ <= shares;
    const uint32_t best = block_min(fits ? share : UINT32_MAX);
    if (best > shape_.share + shape_.share / 16 + 2 * shape_.lead) return;
    shape_.share = best;
    shape_.lead = 0;
    shape_.padded = true;
    lay_out();
  }

  // With equal tiles, a slightly longer share may need no cuts at all.
  __device__ void try_whole_tiles(int span) {
    const int64_t whole = ceil_div(shape_.share, span) * span;
    if (whole <= shape_.share + shape_.share / 24) shape_.share = whole;
  }

  __device__ Piece first_of_block(int block) const {
    const int64_t position = block * shape_.share;
    if (position >= shape_.length) return {};
    const int i =
        last_starting_by(position, shape_.num_tiles, [&](int i) { return tiles_[i].start; });
    return cut(i, (position - tiles_[i].start) / span(tiles_[i]), block);
  }

  // The part of a unit that falls to `block`; its first part if `block` comes before it.
  __device__ Piece cut(int tile_index, int kv_head, int block) const {
    const Tile tile = tiles_[tile_index];
    const int steps = steps_of(tile, shift_);
    const int64_t begin = tile.start + int64_t{kv_head} * span(tile) + shape_.lead;
    const int first = begin / shape_.share, last = (begin + steps - 1) / shape_.share;
    block = max(block, first);
    const int from = max(block * shape_.share - begin, int64_t{0});
    const int to = min((block + 1) * shape_.share - begin, int64_t{steps});
    const int abreast = schedule_.abreast.value;
    Piece piece = piece_of(tile, kv_head * abreast, shift_, from, to);

    const int following = tile_index * heads_ + kv_head + 1;
    if (following < units() && begin + span(tile) < (block + 1) * shape_.share) {
      piece.next = (schedule_.shares + following) * abreast;
    }
    // At most one cut tile starts in a block, so that block names its scratch.
    piece.index = a_.deterministic ? from : block - first;
    const bool folded = shape_.on_hopper && first == last;
    piece.count = a_.deterministic && !folded ? steps : last - first + 1;
    const int run = schedule_.run_per_unit ? following - 1
                    : first < last         ? first
                                           : schedule_.shares + first;
    piece.partial = run * schedule_.run_rows;
    piece.partial_stride = tile.num_rows;
    piece.prefix_count = from == 0 ? tile.prefix_count : 0;
    piece.prefix_partial = a_.schedule.shared_partial + piece.kv_head * shape_.prefix_rows +
                           tile.prefix_token * a_.group;
    return piece;
  }

  const AttentionArgs& a_;
  const LineSchedule& schedule_;
  Tile* tiles_;
  int heads_, shift_;
  LineShape shape_;
};

}  // namespace fd::cuda
