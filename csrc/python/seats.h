// The sequences of a pace, which fd_ops/cache/manager/leases/pace.py explains.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "common/error.h"
#include "python/arrays.h"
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
    Numbers lengths(seats.size());
    for (size_t n = 0; n < seats.size(); ++n) lengths[n] = length_of(seats[n]);
    return lengths;
  }

  Array<int64_t> tenants_of(const Ids& seats) const {
    Array<int64_t> tenants(seats.size());
    int64_t* tenant = tenants.mutable_data();
    for (const int32_t seat : seats) *tenant++ = seats_.at(seat).tenant;
    return tenants;
  }

  // Returns its seat. `packed` is where its tokens are handed over.
  int32_t join(const pybind11::bytearray& packed, int64_t length, int64_t keeps_until, int64_t room,
               int64_t tenant) {
    if (vacant_.empty()) {
      seats_.emplace_back();
      vacant_.push_back(seats_.size() - 1);
    }
    const int32_t seat = vacant_.back();
    vacant_.pop_back();
    seats_[seat] = {/*taken=*/true, packed, length, keeps_until, room, tenant};
    return seat;
  }

  void stop_publishing(int32_t seat) { seats_.at(seat).publishes = false; }

  // Hands over its tokens. Returns its length, that at which it last published, and its room.
  std::tuple<int64_t, int64_t, int64_t> write_back(int32_t number) {
    Seat& seat = seats_.at(number);
    hand_over(seat);
    return {seat.length, seat.published, seat.room};
  }

  void leave(int32_t seat) {
    require(seats_.at(seat).taken, "seat ", seat, " is vacant");
    seats_[seat] = {};
    vacant_.push_back(seat);
  }

  // Notes a token for each row. Returns the rows' lengths, the seats that have a block to publish,
  // and those that have one to give back. These keep all others until `keep_until` says otherwise.
  std::tuple<Array<int64_t>, Ids, Ids> step(const Array<int64_t>& seats, std::string_view tokens) {
    const auto rows = seats.unchecked<1>();
    require(tokens.size() == kTokenBytes * rows.size(), "each row needs one token");
    Array<int64_t> lengths(rows.size());
    int64_t* length = lengths.mutable_data();
    Ids full, filled, passed;
    for (int64_t row = 0; row < rows.size(); ++row) {
      Seat& seat = seats_.at(rows(row));
      length[row] = rows(row) ? ++seat.length : 0;
      if (!rows(row)) continue;
      seat.tokens += tokens.substr(kTokenBytes * row, kTokenBytes);
      if (seat.length % block_size_ == 0) full.push_back(rows(row));
      if (seat.length >= seat.keeps_until) {
        seat.keeps_until = INT64_MAX;
        passed.push_back(rows(row));
      }
    }
    for (const int32_t number : full) {
      Seat& seat = seats_[number];
      hand_over(seat);
      if (!seat.publishes) continue;
      seat.published = seat.length;
      filled.push_back(number);
    }
    return {lengths, filled, passed};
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

  // The rows that may have none for their next token.
  Array<int64_t> lack_room(const Array<int64_t>& seats) const {
    const auto rows = seats.unchecked<1>();
    Numbers lacking;
    for (int64_t row = 0; row < rows.size(); ++row) {
      const Seat& seat = seats_.at(rows(row));
      if (seat.length >= seat.room) lacking.push_back(row);
    }
    return Array<int64_t>(lacking.size(), lacking.data());
  }

  // Each has got room for another block.
  void grow(const Ids& seats) {
    for (const int32_t seat : seats) seats_.at(seat).room += block_size_;
  }

 private:
  static constexpr size_t kTokenBytes = 4;

  struct Seat {
    bool taken = false;
    pybind11::bytearray packed;
    int64_t length = 0;       // that is committed
    int64_t keeps_until = 0;  // the length at which it gives a block back
    int64_t room = 0;
    int64_t tenant = 0;
    int64_t published = 0;  // the length at which it has last published a block here, or 0
    bool publishes = true;
    std::string tokens{};  // that `packed` lacks
  };

  static void hand_over(Seat& seat) {
    PyObject* packed = seat.packed.ptr();
    const size_t size = seat.packed.size();
    if (PyByteArray_Resize(packed, size + seat.tokens.size())) throw pybind11::error_already_set();
    std::memcpy(PyByteArray_AS_STRING(packed) + size, seat.tokens.data(), seat.tokens.size());
    seat.tokens.clear();
  }

  int64_t block_size_;
  std::vector<Seat> seats_;
  Ids vacant_;
};

}  // namespace fd::python
