// The blocks that the sequences of a pace have in one group, by seat.
// fd_ops/cache/manager/leases/lanes.py takes them from their pool, and gives them back.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "common/error.h"
#include "python/seats.h"
#include "python/tail_moves.h"

namespace fd::python {

constexpr int32_t kNoBlock = -1;

template <typename Item>
Item& make_place(std::vector<Item>& items, uint32_t seat) {
  if (seat >= items.size()) items.resize(seat + size_t{1});
  return items[seat];
}

// The end of each sequence's block table.
class TableBlocks {
 public:
  explicit TableBlocks(const Seats& seats) : seats_(seats) {}

  // It needs no block before `start`, and `blocks` are its table from position `first` on.
  void join(uint32_t seat, int64_t start, int64_t first, Ids blocks) {
    make_place(tables_, seat) = {start, first, std::move(blocks)};
  }

  void leave(int32_t seat) { tables_.at(seat) = {}; }

  // Its start, and its blocks from this position on.
  std::pair<int64_t, Ids> since(int32_t seat, int64_t position) const {
    const Table& table = tables_.at(seat);
    Ids blocks;
    while (position < table.end()) blocks.push_back(table.at(position++));
    return {table.start, blocks};
  }

  // The blocks that their last tokens were written to.
  Ids written(const Ids& seats) const {
    return each(seats, [&](int32_t seat) {
      return tables_.at(seat).at((seats_.length_of(seat) - 1) / seats_.block_size());
    });
  }

  Numbers starts_of(const Ids& seats) const {
    return each(seats, [&](int32_t seat) { return tables_.at(seat).start; });
  }

  // Returns the blocks that they leave behind.
  Ids start_at(const Ids& seats, const Numbers& starts) {
    Ids behind;
    for (size_t n = 0; n < seats.size(); ++n) {
      for (Table& table = tables_.at(seats[n]); table.start < starts.at(n); ++table.start) {
        if (table.at(table.start) != kNoBlock) behind.push_back(table.at(table.start));
      }
    }
    return behind;
  }

  // Those that have no block for their next token.
  Ids lacking(const Ids& seats) const {
    Ids lacking;
    for (const int32_t seat : seats) {
      if (next_of(seat) >= tables_.at(seat).end()) lacking.push_back(seat);
    }
    return lacking;
  }

  void grow(const Ids& seats, const Ids& blocks) {
    for (size_t n = 0; n < seats.size(); ++n) tables_.at(seats[n]).blocks.push_back(blocks.at(n));
  }

  // Brings a batch's tables up to the next token of each row that has a seat. `marks` has three
  // numbers for each row: where its entries start, where they stop, and the last of them.
  void show(const Array<int64_t>& seats, Array<int32_t>& entries, Array<int64_t>& marks) const {
    const auto rows = seats.unchecked<1>();
    auto entry = entries.mutable_unchecked<2>();
    auto mark = marks.mutable_unchecked<2>();
    require(rows.size() <= entry.shape(0) && mark.shape(0) == 3 && rows.size() <= mark.shape(1),
            "the tables have too few rows");
    for (int64_t row = 0; row < rows.size(); ++row) {
      if (!rows(row)) continue;
      const Table& table = tables_.at(rows(row));
      const int64_t next = next_of(rows(row));
      int64_t &start = mark(0, row), &stop = mark(1, row), &last = mark(2, row);
      require(start >= 0 && stop >= 0 && std::max(next, table.start) < entry.shape(1),
              "the tables have too few columns");
      for (; stop <= next; ++stop) last = entry(row, stop) = table.at(stop);
      for (; start < table.start; ++start) entry(row, start) = kNoBlock;
    }
  }

 private:
  struct Table {
    int64_t start = 0, first = 0;
    Ids blocks;

    int64_t end() const { return first + blocks.size(); }
    int32_t at(int64_t position) const { return blocks.at(position - first); }
  };

  // The position of the block that its next token is written to.
  int64_t next_of(int64_t seat) const { return seats_.length_of(seat) / seats_.block_size(); }

  const Seats& seats_;
  std::vector<Table> tables_;
};

// Each sequence runs in a live block. Until the next commit that may have a source: the checkpoint
// that it is copied from.
class StateBlocks {
 public:
  void join(uint32_t seat, int32_t live, int32_t source) {
    make_place(states_, seat) = {live, source};
  }

  std::pair<int32_t, int32_t> live_and_source(int32_t seat) const {
    return {states_.at(seat).live, states_.at(seat).source};
  }

  Ids written(const Ids& seats) const {
    return each(seats, [&](int32_t seat) { return states_.at(seat).live; });
  }

  // Returns those that they had.
  Ids drop_sources(const Ids& seats) {
    Ids sources;
    for (const int32_t seat : seats) {
      int32_t& source = states_.at(seat).source;
      if (source != kNoBlock) sources.push_back(std::exchange(source, kNoBlock));
    }
    return sources;
  }

  // A live block that is its sequence's checkpoint becomes the source of the next.
  void keep(const Ids& seats, const std::vector<std::optional<int32_t>>& checkpoints) {
    for (size_t n = 0; n < seats.size(); ++n) {
      State& state = states_.at(seats[n]);
      if (checkpoints.at(n) == state.live) state = {kNoBlock, state.live};
    }
  }

  Ids lacking(const Ids& seats) const {
    Ids lacking;
    for (const int32_t seat : seats) {
      if (states_.at(seat).live == kNoBlock) lacking.push_back(seat);
    }
    return lacking;
  }

  void grow(const Ids& seats, const Ids& blocks) {
    for (size_t n = 0; n < seats.size(); ++n) states_.at(seats[n]).live = blocks.at(n);
  }

  // Enters the live block of each row that has a seat. Returns the copies, as source and target.
  std::vector<std::pair<int32_t, int32_t>> show(const Array<int64_t>& seats,
                                                Array<int32_t>& blocks) const {
    const auto rows = seats.unchecked<1>();
    auto live = blocks.mutable_unchecked<1>();
    require(live.size() == rows.size(), "each row needs one entry");
    std::vector<std::pair<int32_t, int32_t>> copies;
    for (int64_t row = 0; row < rows.size(); ++row) {
      if (!rows(row)) continue;
      const State& state = states_.at(rows(row));
      live(row) = state.live;
      if (state.source != kNoBlock) copies.emplace_back(state.source, state.live);
    }
    return copies;
  }

 private:
  struct State {
    int32_t live = kNoBlock, source = kNoBlock;
  };

  std::vector<State> states_;
};

// The first of each holding's latest tails.
class Tails {
 public:
  explicit Tails(Seats& seats) : seats_(seats) {}

  void join(uint32_t seat, Range tail) { make_place(tails_, seat) = tail; }
  Range of(int32_t seat) const { return tails_.at(seat); }

  // Each now reaches from its start to the last full block.
  TailMoves move(const Ids& seats, const Numbers& starts) {
    TailMoves moves;
    for (size_t n = 0; n < seats.size(); ++n) {
      const Range tail{starts.at(n), seats_.length_of(seats[n]) / seats_.block_size()};
      moves.add(seats_.hasher_of(seats[n]).known(), std::exchange(tails_.at(seats[n]), tail), tail);
    }
    return moves;
  }

 private:
  Seats& seats_;
  std::vector<Range> tails_;
};

}  // namespace fd::python
