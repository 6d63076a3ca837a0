// The evictable blocks, by the request that used them last.
// fd_ops/cache/manager/eviction/adaptive.py chooses among them. Every call holds the GIL.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <memory>
#include <numeric>
#include <unordered_map>

#include "python/arrays.h"
#include "python/bindings.h"
#include "python/key_index.h"
#include "python/queues.h"

namespace fd::python {
namespace {

namespace py = pybind11;

// Each request has a queue of keys, from its tail to its head, with the run of each.
class Shelf {
 public:
  explicit Shelf(int32_t capacity)
      : index_(capacity),
        entries_(capacity),
        unused_(capacity),
        queues_(capacity, capacity),
        owners_(capacity),
        listed_(capacity) {
    std::iota(unused_.rbegin(), unused_.rend(), 0);
    std::iota(listed_.begin(), listed_.end(), 0);
    queue_of_.reserve(capacity);  // so that it never pauses to grow
  }

  int32_t num_blocks() const { return index_.size(); }
  int32_t num_requests() const { return queue_of_.size(); }
  int64_t num_arrivals() const { return num_arrivals_; }
  bool has(int64_t request) const { return queue_of_.count(request); }

  // Requests have the places below `num_requests`, in no order.
  Numbers requests_at(const Ids& places) const {
    return each(places, [&](int32_t place) { return owners_[listed_.at(place)].request; });
  }

  // The run that `pop` would take from.
  int64_t next_run(int64_t request) const {
    return entries_[queues_.oldest(queue_of_.at(request))].run;
  }

  // The keys are in sequence order, and come before those that the request has here.
  void add(int64_t request, int64_t run, const Keys& keys) {
    require(keys.size() <= unused_.size(), "the policy has no room for ", keys.size(), " keys");
    index_.prefetch(keys);
    for (auto key = keys.rbegin(); key != keys.rend(); ++key) {
      const int32_t id = unused_.back();
      require(index_.insert(*key, id), "the policy has this key already");
      unused_.pop_back();
      entries_[id] = {run, queue_for(request)};
      queues_.push(entries_[id].queue, id);
    }
  }

  void remove(const Keys& keys) {
    for (const std::optional<int32_t>& id : index_.find_each(keys)) {
      require(id && index_.has(*id), "the policy does not have this key");
      erase(*id);
    }
  }

  // Removes the last keys of a request: at most `count`, and all of one run.
  Keys pop(int64_t request, size_t count) {
    Ids ids;
    const int64_t run = next_run(request);
    queues_.list_oldest(queue_of_.at(request), count, ids);
    const auto differs = [&](int32_t id) { return entries_[id].run != run; };
    ids.erase(std::find_if(ids.begin(), ids.end(), differs), ids.end());
    const Keys keys = index_.keys_of(ids);
    index_.prefetch(keys);
    for (const int32_t id : ids) erase(id);
    return keys;
  }

 private:
  struct Entry {
    int64_t run;
    int32_t queue;
  };

  struct Owner {
    int64_t request;
    int32_t place;
  };

  int32_t queue_for(int64_t request) {
    if (const auto found = queue_of_.find(request); found != queue_of_.end()) return found->second;
    const int32_t place = num_requests(), queue = listed_[place];
    owners_[queue] = {request, place};
    ++num_arrivals_;
    return queue_of_[request] = queue;
  }

  // If it was its request's only key, the last request takes that one's place.
  void erase(int32_t id) {
    index_.erase(id);
    queues_.remove(id);
    unused_.push_back(id);
    const int32_t queue = entries_[id].queue;
    if (!queues_.is_empty(queue)) return;
    const auto [request, place] = owners_[queue];
    queue_of_.erase(request);
    std::swap(listed_[place], listed_[num_requests()]);
    owners_[listed_[place]].place = place;
  }

  KeyIndex index_;
  std::vector<Entry> entries_;  // by the id that a key has in the index
  Ids unused_;
  Queues queues_;
  std::vector<Owner> owners_;  // by queue
  Ids listed_;                 // the queue at each place, and then those that are empty
  std::unordered_map<int64_t, int32_t> queue_of_;
  int64_t num_arrivals_ = 0;  // of requests
};

}  // namespace

void bind_shelf(py::module_& module) {
  py::class_<Shelf>(module, "Shelf")
      .def(py::init(
          [](int64_t capacity) { return std::make_unique<Shelf>(checked_capacity(capacity)); }))
      .def_property_readonly("num_blocks", &Shelf::num_blocks)
      .def_property_readonly("num_arrivals", &Shelf::num_arrivals)
      .def("__len__", &Shelf::num_requests)
      .def("__contains__", &Shelf::has)
      .def("requests_at", &Shelf::requests_at)
      .def("next_run", &Shelf::next_run)
      .def("add", &Shelf::add)
      .def("remove", &Shelf::remove)
      .def("pop", &Shelf::pop);
}

}  // namespace fd::python
