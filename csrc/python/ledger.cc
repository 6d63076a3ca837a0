// The state of every block of one pool of the cache manager. fd_ops/cache/manager/pools/pool.py
// has the rest: the index of keys, and the eviction policy. Every call holds the GIL.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <memory>
#include <numeric>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "common/error.h"
#include "python/bindings.h"
#include "python/queues.h"

namespace fd::python {
namespace {

namespace py = pybind11;
using Ids = std::vector<int32_t>;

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
  py::object key;  // null unless it can be found
  int32_t references = 0;
  State state = kAbsent;
  bool spare = false;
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
    if (from == kFree) free_.erase(block);
    if (to == kFree) free_.insert(block);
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

  // Handing out the lowest packs the blocks in use into few slabs.
  Ids lowest_free(size_t count) const {
    return {free_.begin(), std::next(free_.begin(), std::min(count, free_.size()))};
  }

 private:
  int64_t weight_of(State state) const {
    return state >= kHeld ? pages_ + int64_t{1} : state >= kAwaited;
  }

  int32_t pages_, num_unheld_ = 0;
  std::vector<int64_t> weights_;
  Queues queues_;
  std::set<int32_t> free_;
};

// `hold`, `release` and `unpublish` return the keys that the policy has to give up or take in.
class Ledger {
 public:
  Ledger(int32_t capacity, int32_t slab_pages) : blocks_(capacity), queues_(capacity, kRanked) {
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

  py::list keys_of(const Ids& ids) const {
    py::list keys;
    for (const int32_t id : ids) {
      if (const py::object& key = blocks_.at(id).key) keys.append(key);
    }
    return keys;
  }

  Ids spare_among(const Ids& ids) const {
    Ids spare;
    for (const int32_t id : ids) {
      if (blocks_.at(id).state == kSpare) spare.push_back(id);
    }
    return spare;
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

  py::list hold(const Ids& ids) {
    py::list ranked;
    for (const int32_t id : ids) {
      Block& block = blocks_.at(id);
      if (block.state == kRanked) ranked.append(block.key);
      if (block.references++ == 0) move(id, kHeld);
    }
    return ranked;
  }

  py::list release(const Ids& ids, const py::dict& awaited) {
    py::list ranked;
    Ids freed;
    for (const int32_t id : ids) {
      Block& block = blocks_.at(id);
      if (--block.references != 0) continue;
      if (!block.key) {
        freed.push_back(id);
        continue;
      }
      const bool is_awaited = PyDict_GetItem(awaited.ptr(), block.key.ptr()) != nullptr;
      move(id, is_awaited ? kAwaited : block.spare ? kSpare : kRanked);
      if (block.state == kRanked) ranked.append(block.key);
    }
    gain(freed);
    return ranked;
  }

  // `found` has the block that the index names for each key, which may be a twin.
  void publish(const py::list& keys, const Ids& ids, const Ids& found, bool spare) {
    for (size_t n = 0; n < ids.size(); ++n) {
      Block& block = blocks_.at(ids[n]);
      if (ids[n] != found.at(n) || block.key) continue;
      block.key = keys[n];
      block.spare = spare;
    }
  }

  py::list unpublish(const Ids& ids) {
    py::list ranked;
    Ids freed;
    for (const int32_t id : ids) {
      Block& block = blocks_.at(id);
      if (block.state == kRanked) ranked.append(block.key);
      if (block.state != kHeld) freed.push_back(id);
      block.key = {};
    }
    gain(freed);
    return ranked;
  }

  // Returns how many of them were ranked.
  int32_t doom(const std::vector<std::optional<int32_t>>& ids) {
    int32_t count = 0;
    for (const std::optional<int32_t>& id : ids) {
      if (!id || blocks_.at(*id).state != kRanked) continue;
      move(*id, kDoomed);
      ++count;
    }
    return count;
  }

  // Holds so many blocks, none of them ranked. Returns them, and the keys that the last ones had.
  std::pair<Ids, py::list> take(size_t count) {
    Ids ids;
    if (slabs_) {
      ids = slabs_->lowest_free(count);
    } else {
      queues_.list_newest(kFree, count, ids);
    }
    for (const State state : {kSpare, kDoomed, kAwaited}) queues_.list_oldest(state, count, ids);
    require(ids.size() == count, "a pool has ", ids.size(), " blocks to give, not ", count);
    py::list evicted = keys_of(ids);
    for (const int32_t id : ids) {
      move(id, kHeld);
      blocks_[id] = {{}, 1, kHeld};
    }
    return {ids, evicted};
  }

 private:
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
  std::array<int32_t, kAbsent + 1> counts_{};
  Queues queues_;
  std::optional<Slabs> slabs_;  // in a shared budget
};

}  // namespace

void bind_ledger(py::module_& module) {
  py::class_<Ledger>(module, "Ledger")
      .def(py::init([](int64_t capacity, int32_t slab_pages) {
        require(0 <= capacity && capacity <= INT32_MAX,
                "block ids have 32 bits, so a group cannot have ", capacity, " blocks");
        return std::make_unique<Ledger>(capacity, slab_pages);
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
      .def("references", &Ledger::references)
      .def("keys_of", &Ledger::keys_of)
      .def("spare_among", &Ledger::spare_among)
      .def("keep", &Ledger::keep)
      .def("gain", &Ledger::gain)
      .def("lose", &Ledger::lose)
      .def("hold", &Ledger::hold)
      .def("release", &Ledger::release)
      .def("publish", &Ledger::publish)
      .def("unpublish", &Ledger::unpublish)
      .def("doom", &Ledger::doom)
      .def("take", &Ledger::take);
}

}  // namespace fd::python
