#include "cpu/thread_pool.h"

#include <pthread.h>
#include <signal.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>

#include "cpu/thread_limit.h"

namespace fd::cpu {
namespace {

// About 15 microseconds on a Zen 3 core, which is what waking a sleeping thread costs.
constexpr double kWorkPerThread = 500e3;
// Long enough to span the gap between two ops, short enough not to starve a framework's threads.
constexpr std::chrono::microseconds kSpinTime{50};

class Job {
 public:
  Job(int64_t count, const std::function<void(int64_t)>& body) : count_(count), body_(body) {}

  void work() noexcept {
    try {
      for (int64_t i; (i = next_++) < count_;) body_(i);
    } catch (...) {
      if (!failed_.exchange(true)) error_ = std::current_exception();
    }
  }

  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  const int64_t count_;
  const std::function<void(int64_t)>& body_;
  std::atomic<int64_t> next_{0};
  std::atomic<bool> failed_{false};
  std::exception_ptr error_;
};

// Waits for a condition on atomics: spins at first, then sleeps.
class Signal {
 public:
  template <typename Ready>
  void wait(Ready ready) {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    do {
      if (ready()) return;
#ifdef __x86_64__
      __builtin_ia32_pause();
#endif
    } while (std::chrono::steady_clock::now() < deadline);
    std::unique_lock lock(mutex_);
    changed_.wait(lock, ready);
  }

  // Call after making the condition true.
  void wake(int sleepers) {
    {
      std::lock_guard between_check_and_sleep(mutex_);
    }
    for (int i = 0; i < sleepers; ++i) changed_.notify_one();
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
};

// A job offers seats. The caller works too, and withdraws the seats that are still empty when the
// work runs out, so it never waits for a thread that is slow to wake.
class Pool {
 public:
  int limit() const { return limit_; }

  void run(Job& job, int helpers) {
    std::lock_guard turn(turn_);
    helpers = grow(helpers);
    job_ = &job;
    finished_ = 0;
    seats_ = helpers;
    offered_.wake(helpers);
    job.work();
    const int seated = helpers - seats_.exchange(0);
    left_.wait([&] { return finished_ == seated; });
  }

 private:
  // Returns how many of the wanted workers exist. A refused thread only makes the job slower.
  int grow(int wanted) {
    if (workers_ >= wanted) return wanted;
    sigset_t all, before;  // workers inherit the mask, which leaves signals to the application
    sigfillset(&all);
    for (const int fault : {SIGSEGV, SIGBUS, SIGILL, SIGFPE}) sigdelset(&all, fault);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    try {
      for (; workers_ < wanted; ++workers_) {
        std::thread worker([this] { serve(); });
        pthread_setname_np(worker.native_handle(), "fd_ops");
        worker.detach();
      }
    } catch (const std::exception&) {
      wanted = workers_;
    }
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    return wanted;
  }

  bool take_seat() {
    int seats = seats_;
    while (seats > 0 && !seats_.compare_exchange_weak(seats, seats - 1)) continue;
    return seats > 0;
  }

  [[noreturn]] void serve() {
    for (;;) {
      offered_.wait([this] { return take_seat(); });
      job_->work();
      ++finished_;
      left_.wake(1);
    }
  }

  const int limit_ = thread_limit();
  std::mutex turn_;
  int workers_ = 0;
  Job* job_ = nullptr;  // valid for whoever holds a seat
  alignas(64) std::atomic<int> seats_{0};
  alignas(64) std::atomic<int> finished_{0};
  Signal offered_, left_;
};

// Never destroyed, since workers sleep in it until the process ends. A forked child has none of
// them and perhaps a held lock, so it abandons the parent's pool and makes its own.
std::atomic<Pool*> current_pool{nullptr};
[[maybe_unused]] const int kForkHandler =
    pthread_atfork(nullptr, nullptr, [] { current_pool = nullptr; });

Pool& pool() {
  Pool* existing = current_pool;
  if (existing) return *existing;
  auto fresh = std::make_unique<Pool>();
  return current_pool.compare_exchange_strong(existing, fresh.get()) ? *fresh.release() : *existing;
}

}  // namespace

int threads_for(double work) {
  return static_cast<int>(std::clamp<double>(work / kWorkPerThread, 1, pool().limit()));
}

void parallel_for(int64_t count, int threads, const std::function<void(int64_t)>& body) {
  Job job(count, body);
  const int helpers = static_cast<int>(std::min<int64_t>(threads, count)) - 1;
  if (helpers > 0) {
    pool().run(job, helpers);
  } else {
    job.work();
  }
  job.rethrow();
}

}  // namespace fd::cpu
