// The blocks that wait for a store, which may be a whole cache. fd_ops/cache/tiers/backlog.py uses
// it. Every call holds the GIL.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <memory>
#include <string>
#include <tuple>

#include "python/bindings.h"
#include "python/key_index.h"
#include "python/queues.h"

namespace fd::python {
namespace {

namespace py = pybind11;
using SaltId = std::optional<std::string>;

// Blocks in the order of their arrival, each with its key, its salt's id and a ticket.
class BlockQueue {
 public:
  explicit BlockQueue(int32_t capacity)
      : index_(capacity), entries_(capacity), order_(capacity, 1) {}

  const KeyIndex& index() const { return index_; }

  // A key that is here keeps its block and its place. A block that is here gives up its old key.
  void add(const Keys& keys, const std::vector<SaltId>& salts, const Ids& ids, int64_t ticket) {
    index_.prefetch(keys);
    for (size_t n = 0; n < ids.size(); ++n) {
      if (index_.find(keys.at(n))) continue;
      const Entry entry{ticket, packed(salts.at(n))};
      remove(ids[n]);
      index_.insert(keys[n], ids[n]);
      entries_[ids[n]] = entry;
      order_.push(0, ids[n]);
    }
  }

  Ids among(const Ids& ids) const {
    Ids here;
    for (const int32_t id : ids) {
      if (index_.has(id)) here.push_back(id);
    }
    return here;
  }

  Ids oldest(size_t count) const {
    Ids ids;
    order_.list_oldest(0, count, ids);
    return ids;
  }

  int64_t ticket_of(int32_t id) const { return entry_of(id).ticket; }

  std::tuple<Key, SaltId, int64_t> pop(int32_t id) {
    const auto& [ticket, salt] = entry_of(id);
    remove(id);
    return {index_.key_of(id), salt[0] ? SaltId({salt.begin(), salt.end()}) : SaltId(), ticket};
  }

  // Of the blocks from `start` up to `stop`.
  void remove_salted(const std::string& salt, int32_t start, int64_t stop) {
    const Salt wanted = packed(salt);
    for (int32_t id = start; id < std::min<int64_t>(stop, index_.capacity()); ++id) {
      if (index_.has(id) && entries_[id].salt == wanted) remove(id);
    }
  }

  // While a store is set aside this follows every save, so a few blocks must not cost a whole
  // table.
  void clear() {
    if (index_.size() > index_.capacity() / 64) {
      order_.clear();
      index_.clear();
    }
    for (const int32_t id : oldest(index_.size())) remove(id);
  }

 private:
  using Salt = std::array<char, 32>;  // zeros for none

  struct Entry {
    int64_t ticket;
    Salt salt;
  };

  static Salt packed(const SaltId& id) {
    Salt salt{};
    require(!id || id->size() == salt.size(), "a salt's id has ", salt.size(), " digits");
    if (id) id->copy(salt.data(), salt.size());
    return salt;
  }

  const Entry& entry_of(int32_t id) const {
    require(index_.has(id), "block ", id, " is not in the queue");
    return entries_[id];
  }

  void remove(int32_t id) {
    index_.erase(id);
    order_.remove(id);
  }

  KeyIndex index_;
  std::vector<Entry> entries_;
  Queues order_;
};

}  // namespace

void bind_block_queue(py::module_& module) {
  py::class_<BlockQueue>(module, "BlockQueue")
      .def(py::init([](int64_t capacity) {
        return std::make_unique<BlockQueue>(checked_capacity(capacity));
      }))
      .def_property_readonly("index", &BlockQueue::index)
      .def("add", &BlockQueue::add)
      .def("among", &BlockQueue::among)
      .def("oldest", &BlockQueue::oldest)
      .def("ticket_of", &BlockQueue::ticket_of)
      .def("pop", &BlockQueue::pop)
      .def("remove_salted", &BlockQueue::remove_salted)
      .def("clear", &BlockQueue::clear);
}

}  // namespace fd::python
