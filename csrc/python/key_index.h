// Which block has which key, in memory that is allocated once and holds no Python object.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <optional>
#include <random>
#include <vector>

#include "common/error.h"

namespace fd::python {

// A SHA-256. In Python it is 32 bytes.
struct Key {
  std::array<uint64_t, 4> words;
  bool operator==(const Key& other) const { return words == other.words; }
};

using Keys = std::vector<Key>;
using Ids = std::vector<int32_t>;

// Keys are random already. The secret factor keeps prompts from being chosen to collide.
struct KeyHash {
  static inline const uint64_t factor = [] {
    std::random_device source;
    return std::uniform_int_distribution<uint64_t>()(source) | 1;
  }();
  uint32_t operator()(const Key& key) const { return key.words[0] * factor >> 32; }
};

inline int32_t checked_capacity(int64_t capacity) {
  require(0 <= capacity && capacity <= INT32_MAX, "block ids have 32 bits, so a group cannot have ",
          capacity, " blocks");
  return capacity;
}

// A key has at most one block, and a block at most one key. The table is probed linearly, and is
// at most half full.
class KeyIndex {
 public:
  explicit KeyIndex(int32_t capacity)
      : keys_(capacity), present_(capacity), slots_(2 * size_t(capacity) + 1) {}

  int32_t capacity() const { return keys_.size(); }
  int32_t size() const { return size_; }
  bool has(int32_t id) const { return present_.at(id); }
  const Key& key_of(int32_t id) const { return keys_.at(id); }

  // Of those blocks that have one.
  Keys keys_of(const Ids& ids) const {
    Keys keys;
    keys.reserve(ids.size());
    for (const int32_t id : ids) {
      if (has(id)) keys.push_back(keys_[id]);
    }
    return keys;
  }

  std::optional<int32_t> find(const Key& key) const {
    const int32_t id = slots_[place_of(key)].id;
    return id < 0 ? std::nullopt : std::optional(id);
  }

  std::vector<std::optional<int32_t>> find_each(const Keys& keys) const {
    prefetch(keys);
    std::vector<std::optional<int32_t>> ids;
    ids.reserve(keys.size());
    for (const Key& key : keys) ids.push_back(find(key));
    return ids;
  }

  // In a large table each key is a cache miss. This lets them overlap.
  void prefetch(const Keys& keys) const {
    for (const Key& key : keys) __builtin_prefetch(&slots_[home(KeyHash()(key))]);
  }

  // False, with nothing changed, if the key or the block is here already.
  bool insert(const Key& key, int32_t id) {
    Slot& slot = slots_[place_of(key)];
    if (has(id) || slot.id >= 0) return false;
    slot = {KeyHash()(key), id};
    keys_[id] = key;
    present_[id] = true;
    ++size_;
    return true;
  }

  void erase(int32_t id) {
    if (!has(id)) return;
    size_t gap = place_of(keys_[id]);
    // An entry moves back into the gap, unless that would put it before its home.
    for (size_t at = next(gap); slots_[at].id >= 0; at = next(at)) {
      if (distance(home(slots_[at].hash), at) < distance(gap, at)) continue;
      slots_[gap] = slots_[at];
      gap = at;
    }
    slots_[gap] = {};
    present_[id] = false;
    --size_;
  }

  void clear() {
    std::fill(slots_.begin(), slots_.end(), Slot{});
    std::fill(present_.begin(), present_.end(), false);
    size_ = 0;
  }

 private:
  struct Slot {
    uint32_t hash = 0;
    int32_t id = -1;  // none
  };

  size_t home(uint32_t hash) const { return uint64_t{hash} * slots_.size() >> 32; }
  size_t next(size_t at) const { return at + 1 < slots_.size() ? at + 1 : 0; }
  size_t distance(size_t from, size_t to) const {
    return to >= from ? to - from : to + slots_.size() - from;
  }

  // The key's slot, or the empty one that it would get.
  size_t place_of(const Key& key) const {
    const uint32_t hash = KeyHash()(key);
    for (size_t at = home(hash);; at = next(at)) {
      const Slot& slot = slots_[at];
      if (slot.id < 0 || (slot.hash == hash && keys_[slot.id] == key)) return at;
    }
  }

  Keys keys_;
  std::vector<bool> present_;
  std::vector<Slot> slots_;
  int32_t size_ = 0;
};

}  // namespace fd::python

template <>
struct pybind11::detail::type_caster<fd::python::Key> {
  PYBIND11_TYPE_CASTER(fd::python::Key, const_name("bytes of length 32"));

  bool load(handle source, bool) {
    if (!PyBytes_Check(source.ptr()) || PyBytes_GET_SIZE(source.ptr()) != sizeof value)
      return false;
    std::memcpy(&value, PyBytes_AS_STRING(source.ptr()), sizeof value);
    return true;
  }

  static handle cast(const fd::python::Key& key, return_value_policy, handle) {
    return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(&key), sizeof key);
  }
};
