// The order of blocks or slabs, such as that in which a pool gives them up.
#pragma once

#include <cstdint>
#include <vector>

namespace fd::python {

// Numbered queues of numbered items. Each is a ring, closed by a node of its own after the items'
// nodes. An item that is in no queue is a ring by itself.
class Queues {
 public:
  Queues(int64_t num_items, int64_t num_queues)
      : num_items_(num_items), nodes_(num_items + num_queues) {
    clear();
  }

  void clear() {
    for (uint32_t node = 0; node < nodes_.size(); ++node) nodes_[node] = {node, node};
  }

  void push(int64_t queue, uint32_t item) {
    const uint32_t end = num_items_ + queue, newest = nodes_[end].older;
    nodes_[item] = {newest, end};
    nodes_[newest].newer = nodes_[end].older = item;
  }

  void remove(uint32_t item) {
    const auto [older, newer] = nodes_[item];
    nodes_[older].newer = newer;
    nodes_[newer].older = older;
    nodes_[item] = {item, item};
  }

  bool is_empty(int64_t queue) const { return oldest(queue) >= num_items_; }
  uint32_t oldest(int64_t queue) const { return nodes_[num_items_ + queue].newer; }

  // Appends a queue's oldest items, until there are `count` in all. They stay in the queue.
  void list_oldest(int64_t queue, size_t count, std::vector<int32_t>& items) const {
    list(queue, &Node::newer, count, items);
  }

  void list_newest(int64_t queue, size_t count, std::vector<int32_t>& items) const {
    list(queue, &Node::older, count, items);
  }

 private:
  struct Node {
    uint32_t older, newer;
  };

  void list(int64_t queue, uint32_t Node::* next, size_t count, std::vector<int32_t>& items) const {
    const uint32_t end = num_items_ + queue;
    for (uint32_t at = nodes_[end].*next; at != end && items.size() < count;
         at = nodes_[at].*next) {
      items.push_back(at);
    }
  }

  int64_t num_items_;
  std::vector<Node> nodes_;
};

}  // namespace fd::python
