// The state of every block of one pool of the cache manager. fd_ops/cache/manager/pools/pool.py
// has the eviction policy. Every call holds the GIL.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <map>
#include <memory>
#include <numeric>
#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

#include "common/error.h"
#include "python/bindings.h"
#include "python/key_index.h"
#include "python/queues.h"
#include "python/tail_moves.h"

namespace fd::python {
namespace {

namespace py = pybind11;

// Blocks are handed out in this order, up to the awaited ones. Each of those states is a queue.
enum State : uint8_t {
  kFree,
  kSpare,    // cached, but a sequence only passed through it
  kDoomed,   // cached, and the policy has chosen it
  kAwaited,  // cached, and a running sequence will hand it to the policy when it ends
  kRanked,   // cached, and the policy has it
  kHeld,
  kAbsent,  // the pool does not own it
};

struct Block {
  int32_t references = 0;
  int32_t awaited = 0;  // by so many sequences
  State state = kAbsent;
  bool spare = false;
};

// A set of ids, as words of bits. The blocks of a slab come and go together, and share a word.
class IdSet {
 public:
  void flip(int32_t id) {
    const auto word = words_.try_emplace(id / 64).first;
    if ((word->second ^= uint64_t{1} << id % 64) == 0) words_.erase(word);
  }

  Ids lowest(size_t count) const {
    Ids ids;
    for (auto word = words_.begin(); word != words_.end() && ids.size() < count; ++word) {
      for (uint64_t bits = word->second; bits && ids.size() < count; bits &= bits - 1) {
        ids.push_back(word->first * 64 + __builtin_ctzll(bits));
      }
    }
    return ids;
  }

 private:
  std::map<int32_t, uint64_t> words_;
};

// A pool's slabs by weight, which counts the ranked and awaited blocks. One that is held or absent
// outweighs any number of those, and keeps its slab out of the queues.
class Slabs {
 public:
  Slabs(int32_t num_blocks, int32_t pages)
      : pages_(pages),
        weights_(num_blocks / pages + 1, pages * weight_of(kAbsent)),
        queues_(weights_.size(), pages + int64_t{1}) {}

  void change(int32_t block, State from, State to) {
    const int32_t slab = block / pages_;
    int64_t& weight = weights_[slab];
    num_unheld_ -= weight <= pages_;
    weight += weight_of(to) - weight_of(from);
    num_unheld_ += weight <= pages_;
    queues_.remove(slab);
    if (weight <= pages_) queues_.push(weight, slab);
    if ((from == kFree) != (to == kFree)) free_.flip(block);
  }

  int32_t num_unheld() const { return num_unheld_; }

  // Among equals, the one that has been unchanged for longest comes first.
  Ids lightest(size_t count, int32_t max_weight) const {
    Ids slabs;
    for (int64_t weight = 0; weight <= std::min(max_weight, pages_); ++weight) {
      queues_.list_oldest(weight, count, slabs);
    }
    return slabs;
  }

  Ids blocks_in(const Ids& slabs) const {
    Ids ids;
    for (const int64_t slab : slabs) {
      for (int32_t page = 0; page < pages_; ++page) ids.push_back(slab * pages_ + page);
    }
    return ids;
  }

  // Handing out the lowest packs the blocks in use into few slabs.
  Ids lowest_free(size_t count) const { return free_.lowest(count); }

 private:
  int64_t weight_of(State state) const {
    return state >= kHeld ? pages_ + int64_t{1} : state >= kAwaited;
  }

  int32_t pages_, num_unheld_ = 0;
  std::vector<int64_t> weights_;
  Queues queues_;
  IdSet free_;
};

// Holding, releasing and unpublishing return the keys that the policy has to give up or take in.
class Ledger {
 public:
  Ledger(int32_t capacity, int32_t slab_pages)
      : blocks_(capacity), index_(capacity), queues_(capacity, kRanked) {
    counts_[kAbsent] = capacity;
    if (slab_pages > 0) slabs_.emplace(capacity, slab_pages);
  }

  // Of the blocks in the states from `first` to `last`.
  template <State first, State last = first>
  int32_t count() const {
    return std::accumulate(&counts_[first], &counts_[last] + 1, 0);
  }

  const Slabs& slabs() const { return slabs_.value(); }

  int32_t references(int32_t id) const { return blocks_.at(id).references; }

  const KeyIndex& index() const { return index_; }

  // How many sequences await each key.
  py::dict awaited() const {
    py::dict counts = py::cast(awaited_elsewhere_);
    for (size_t id = 0; id < blocks_.size(); ++id) {
      if (blocks_[id].awaited) counts[py::cast(index_.key_of(id))] = blocks_[id].awaited;
    }
    return counts;
  }

  // Blocks that nobody holds, as the free ones, the spare ones and the rest.
  std::array<Ids, 3> sort_out(const Ids& ids) const {
    std::array<Ids, 3> sorted;
    for (const int32_t id : ids) sorted[std::min(blocks_.at(id).state, kDoomed)].push_back(id);
    return sorted;
  }

  // They are not spare after their next release. Returns those that would have been.
  Ids keep(const Ids& ids) {
    Ids kept;
    for (const int32_t id : ids) {
      if (std::exchange(blocks_.at(id).spare, false)) kept.push_back(id);
    }
    return kept;
  }

  // They become free. Without slabs, the first of them is the next to be taken.
  void gain(const Ids& ids) {
    for (auto id = ids.rbegin(); id != ids.rend(); ++id) move(*id, kFree);
  }

  void lose(const Ids& ids) {
    for (const int32_t id : ids) move(id, kAbsent);
  }

  Keys hold(const Ids& ids) {
    Keys ranked;
    for (const int32_t id : ids) {
      Block& block = blocks_.at(id);
      if (block.state == kRanked) ranked.push_back(index_.key_of(id));
      if (block.references++ == 0) move(id, kHeld);
    }
    return ranked;
  }

  Keys release(const Ids& ids) {
    Keys ranked;
    Ids freed;
    for (const int32_t id : ids) {
      Block& block = blocks_.at(id);
      if (--block.references != 0) continue;
      if (!index_.has(id)) {
        freed.push_back(id);
        continue;
      }
      move(id, block.awaited ? kAwaited : block.spare ? kSpare : kRanked);
      if (block.state == kRanked) ranked.push_back(index_.key_of(id));
    }
    gain(freed);
    return ranked;
  }

  // A twin of a block that can be found stays private.
  void publish(const Keys& keys, const Ids& ids, bool spare) {
    index_.prefetch(keys);
    for (size_t n = 0; n < ids.size(); ++n) {
      if (!index_.insert(keys.at(n), ids[n])) continue;
      const auto waiting = awaited_elsewhere_.extract(keys[n]);
      blocks_[ids[n]].awaited = waiting ? waiting.mapped() : 0;
      blocks_[ids[n]].spare = spare;
    }
  }

  // Returns the keys that they had, and those of them that were ranked. Blocks may repeat.
  std::pair<Keys, Keys> unpublish(const Ids& ids) {
    Keys keys, ranked;
    Ids freed;
    index_.prefetch(index_.keys_of(ids));
    for (const int32_t id : ids) {
      if (!index_.has(id)) continue;
      keys.push_back(index_.key_of(id));
      if (blocks_[id].state == kRanked) ranked.push_back(keys.back());
      if (blocks_[id].state != kHeld) freed.push_back(id);
      forget_key(id);
    }
    gain(freed);
    return {keys, ranked};
  }

  // Keys count as often as they are given. Returns the cached blocks that change their rank.
  Ids change_awaited(const Keys& old_keys, const Keys& new_keys) {
    Ids cached;
    add_awaited(new_keys, 1, cached);
    add_awaited(old_keys, -1, cached);
    return cached;
  }

  Ids move_tails(const TailMoves& moves) {
    return change_awaited(moves.leaving(), moves.entering());
  }

  // Returns how many of them were ranked.
  int32_t doom(const Keys& keys) {
    int32_t count = 0;
    for (const std::optional<int32_t>& id : index_.find_each(keys)) {
      if (!id || blocks_[*id].state != kRanked) continue;
      move(*id, kDoomed);
      ++count;
    }
    return count;
  }

  // Holds so many blocks, none of them ranked. Returns them, and the keys that the last ones had.
  std::pair<Ids, Keys> take(size_t count) {
    Ids ids;
    if (slabs_) {
      ids = slabs_->lowest_free(count);
    } else {
      queues_.list_newest(kFree, count, ids);
    }
    for (const State state : {kSpare, kDoomed, kAwaited}) queues_.list_oldest(state, count, ids);
    require(ids.size() == count, "a pool has ", ids.size(), " blocks to give, not ", count);
    const Keys evicted = index_.keys_of(ids);
    index_.prefetch(evicted);
    for (const int32_t id : ids) {
      forget_key(id);
      move(id, kHeld);
      blocks_[id] = {1, 0, kHeld};
    }
    return {ids, evicted};
  }

 private:
  void add_awaited(const Keys& keys, int32_t change, Ids& cached) {
    const auto ids = index_.find_each(keys);
    for (size_t n = 0; n < keys.size(); ++n) {
      if (ids[n]) {
        Block& block = blocks_[*ids[n]];
        block.awaited += change;
        if (block.state != kHeld && block.awaited == (change > 0)) cached.push_back(*ids[n]);
      } else if ((awaited_elsewhere_[keys[n]] += change) == 0) {
        awaited_elsewhere_.erase(keys[n]);
      }
    }
  }

  void forget_key(int32_t id) {
    if (const int32_t count = std::exchange(blocks_[id].awaited, 0)) {
      awaited_elsewhere_[index_.key_of(id)] = count;
    }
    index_.erase(id);
  }

  // Makes a block the newest of that state.
  void move(int32_t id, State to) {
    const State from = std::exchange(blocks_.at(id).state, to);
    --counts_[from];
    ++counts_[to];
    if (from < kRanked) queues_.remove(id);
    if (to < kRanked) queues_.push(to, id);
    if (slabs_) slabs_->change(id, from, to);
  }

  std::vector<Block> blocks_;
  KeyIndex index_;
  std::unordered_map<Key, int32_t, KeyHash> awaited_elsewhere_;  // the keys that no block has
  std::array<int32_t, kAbsent + 1> counts_{};
  Queues queues_;
  std::optional<Slabs> slabs_;  // in a shared budget
};

}  // namespace

void bind_ledger(py::module_& module) {
  py::class_<TailMoves>(module, "TailMoves").def(py::init<>()).def("add", &TailMoves::add);
  py::class_<Ledger>(module, "Ledger")
      .def(py::init([](int64_t capacity, int32_t slab_pages) {
        return std::make_unique<Ledger>(checked_capacity(capacity), slab_pages);
      }))
      .def_property_readonly("size", &Ledger::count<kFree, kHeld>)
      .def_property_readonly("num_free", &Ledger::count<kFree>)
      .def_property_readonly("num_spare", &Ledger::count<kSpare>)
      .def_property_readonly("num_cheap", &Ledger::count<kFree, kDoomed>)
      .def_property_readonly("num_ranked", &Ledger::count<kRanked>)
      .def_property_readonly("available", &Ledger::count<kFree, kRanked>)
      .def_property_readonly("num_unheld_slabs",
                             [](const Ledger& self) { return self.slabs().num_unheld(); })
      .def("lightest_slabs",
           [](const Ledger& self, size_t count, int32_t max_weight) {
             return self.slabs().lightest(count, max_weight);
           })
      .def("blocks_in",
           [](const Ledger& self, const Ids& slabs) { return self.slabs().blocks_in(slabs); })
      .def("references", &Ledger::references)
      .def_property_readonly("index", &Ledger::index)
      .def("awaited", &Ledger::awaited)
      .def("sort_out", &Ledger::sort_out)
      .def("keep", &Ledger::keep)
      .def("gain", &Ledger::gain)
      .def("lose", &Ledger::lose)
      .def("hold", &Ledger::hold)
      .def("release", &Ledger::release)
      .def("publish", &Ledger::publish)
      .def("unpublish", &Ledger::unpublish)
      .def("change_awaited", &Ledger::change_awaited)
      .def("move_tails", &Ledger::move_tails)
      .def("doom", &Ledger::doom)
      .def("take", &Ledger::take);
}

}  // namespace fd::python
