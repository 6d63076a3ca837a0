// How the Hopper kernel's blocks find their work. It is numbered: the line's shares, then the wide
// pieces that read the cache, then those that read widened keys. Blocks draw these numbers from one
// cursor, so the work goes to whichever are running, which may not be all of them (merge.cuh).
#pragma once

#include "cuda/attention/common/plan.h"

namespace fd::cuda {

// Lives in shared memory, and one thread draws.
class Tickets {
 public:
  // A plain addition would be shared among the warp, which then waits for the answer.
  __device__ static uint32_t draw(const AttentionArgs& a) {
    return atomicInc(&a.view.progress->hopper_cursor, INT32_MAX);
  }

  Tickets() = default;

  // `first` is the block's first ticket. With another call's plan, all are blanks.
  __device__ Tickets(const AttentionArgs& a, PlanHeader header, uint32_t first) {
    if (header.signature != a.schedule.signature) header = {};
    num_shares_ = header.hopper_shares;
    first_widened_ = num_shares_ + header.num_wide;
    count_ = first_widened_ + header.num_widened;
    to_queue_ = a.view.queue - a.view.narrow + header.num_shared - num_shares_;
    hold(a, first);
  }

  // The next piece's place from PlanView::narrow on, or -1 if the phase has no more. A ticket for a
  // later phase is kept.
  __device__ int take(const AttentionArgs& a, bool widened) {
    if (held_ == kNone) hold(a, draw(a));
    const uint32_t ticket = held_;
    if (ticket >= (widened ? count_ : first_widened_)) return -1;
    held_ = kNone;
    return ticket < num_shares_ ? ticket : ticket + to_queue_;
  }

  __device__ bool queue_is_one_wave() const { return num_shares_ < count_ && count_ <= gridDim.x; }

 private:
  static constexpr uint32_t kNone = UINT32_MAX;

  // Every block draws until it gets a blank. After the last, no block needs the counters.
  __device__ void hold(const AttentionArgs& a, uint32_t ticket) {
    held_ = ticket;
    if (ticket == count_ + gridDim.x - 1)
      a.view.progress->hopper_cursor = a.view.progress->widening_done = 0;
  }

  uint32_t num_shares_, first_widened_, count_, to_queue_, held_;
};

}  // namespace fd::cuda
