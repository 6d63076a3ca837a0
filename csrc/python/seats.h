// The sequences of a pace, which fd_ops/cache/manager/leases/pace.py explains.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include "common/error.h"
#include "python/arrays.h"
#include "python/hasher.h"
#include "python/key_index.h"

namespace fd::python {

// Seat 0 stands for every sequence without one. It never moves, and never has room.
class Seats {
 public:
  explicit Seats(int64_t block_size) : block_size_(block_size), seats_(1) {
    require(block_size > 0, "block_size must be positive, got ", block_size);
  }

  int64_t block_size() const { return block_size_; }
  int64_t length_of(int64_t seat) const { return seats_.at(seat).length; }

  Numbers lengths_of(const Ids& seats) const {
    return each(seats, [&](int32_t seat) { return length_of(seat); });
  }

  Array<int64_t> tenants_of(const Ids& seats) const {
    Array<int64_t> tenants(seats.size());
    int64_t* tenant = tenants.mutable_data();
    for (const int32_t seat : seats) *tenant++ = seats_.at(seat).tenant;
    return tenants;
  }

  Hasher& hasher_of(int32_t seat) {
    require(seats_.at(seat).hasher.has_value(), "seat ", seat, " is vacant");
    return *seats_[seat].hasher;
  }

  // Returns its seat. Its tokens are handed over to `hasher`.
  int32_t join(const Hasher& hasher, int64_t length, int64_t keeps_until, int64_t room,
               int64_t tenant) {
    if (vacant_.empty()) {
      seats_.emplace_back();
      vacant_.push_back(seats_.size() - 1);
    }
    const int32_t seat = vacant_.back();
    vacant_.pop_back();
    seats_[seat] = {hasher, length, keeps_until, room, tenant};
    return seat;
  }

  void stop_publishing(int32_t seat) { seats_.at(seat).publishes = false; }

  // Hands over its tokens. Returns its length, that at which it last published, and its room.
  std::tuple<int64_t, int64_t, int64_t> write_back(int32_t number) {
    hand_over(number);
    const Seat& seat = seats_[number];
    return {seat.length, seat.published, seat.room};
  }

  void leave(int32_t seat) {
    hand_over(seat);
    seats_[seat] = {};
    vacant_.push_back(seat);
  }

  // Notes a token for each row. Returns the rows' lengths, the seats that have a block to publish,
  // and those that have one to give back. These keep all others until `keep_until` says otherwise.
  std::tuple<Array<int64_t>, Ids, Ids> step(const Array<int64_t>& seats,
                                            const Array<Hasher::Token>& tokens) {
    const auto rows = seats.unchecked<1>();
    const auto token = tokens.unchecked<1>();
    require(token.size() == rows.size(), "each row needs one token");
    Array<int64_t> lengths(rows.size());
    int64_t* length = lengths.mutable_data();
    Ids full, filled, passed;
    for (int64_t row = 0; row < rows.size(); ++row) {
      Seat& seat = seats_.at(rows(row));
      length[row] = rows(row) ? ++seat.length : 0;
      if (!rows(row)) continue;
      seat.tokens.push_back(token(row));
      if (seat.length % block_size_ == 0) full.push_back(rows(row));
      if (seat.length >= seat.keeps_until) {
        seat.keeps_until = INT64_MAX;
        passed.push_back(rows(row));
      }
    }
    for (const int32_t number : full) hasher_of(number).prefetch();
    for (const int32_t number : full) {
      hand_over(number);
      Seat& seat = seats_[number];
      if (!seat.publishes) continue;
      seat.published = seat.length;
      filled.push_back(number);
    }
    return {lengths, filled, passed};
  }

  // Those of their last full blocks.
  std::vector<pybind11::object> keys_of(const Ids& seats) {
    return each(seats, [&](int32_t seat) {
      return hasher_of(seat).key_of(length_of(seat) / block_size_ - 1);
    });
  }

  // Each has a block to give back at this length, if not before.
  void keep_until(const Ids& seats, const Numbers& lengths) {
    for (size_t n = 0; n < seats.size(); ++n) {
      int64_t& until = seats_.at(seats[n]).keeps_until;
      until = std::min(until, lengths.at(n));
    }
  }

  // Their states need new blocks, and the next step gives back the old ones.
  void go_on_in_copies(const Ids& seats) {
    for (const int32_t number : seats) {
      Seat& seat = seats_.at(number);
      seat.room = seat.length;
      seat.keeps_until = 0;
    }
  }

  // The rows that may have no room for their next token, and their seats. They come in stretches:
  // rows with a seat, and rows without one, in turns.
  std::vector<std::pair<Numbers, Ids>> lack_room(const Array<int64_t>& seats) const {
    const auto rows = seats.unchecked<1>();
    std::vector<std::pair<Numbers, Ids>> stretches;
    for (int64_t row = 0; row < rows.size(); ++row) {
      const Seat& seat = seats_.at(rows(row));
      if (seat.length < seat.room) continue;
      const bool goes_on =
          !stretches.empty() && (stretches.back().second[0] == 0) == (rows(row) == 0);
      if (!goes_on) stretches.emplace_back();
      stretches.back().first.push_back(row);
      stretches.back().second.push_back(rows(row));
    }
    return stretches;
  }

  // Each has got room for another block.
  void grow(const Ids& seats) {
    for (const int32_t seat : seats) seats_.at(seat).room += block_size_;
  }

 private:
  struct Seat {
    std::optional<Hasher> hasher;  // none if it is vacant
    int64_t length = 0;            // that is committed
    int64_t keeps_until = 0;       // the length at which it gives a block back
    int64_t room = 0;
    int64_t tenant = 0;
    int64_t published = 0;  // the length at which it has last published a block here, or 0
    bool publishes = true;
    std::vector<Hasher::Token> tokens{};  // that `hasher` lacks
  };

  void hand_over(int32_t seat) {
    hasher_of(seat).append(seats_.at(seat).tokens);
    seats_[seat].tokens.clear();
  }

  int64_t block_size_;
  std::vector<Seat> seats_;
  Ids vacant_;
};

}  // namespace fd::python
