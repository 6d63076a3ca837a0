// Runs kernels on the host. Each lane has a stack of its own and runs until its next barrier.
#include <cuda_runtime.h>
#include <setjmp.h>
#include <ucontext.h>

#include <mutex>
#include <vector>

#include "card.h"

dim3 threadIdx, blockIdx, gridDim;

namespace {

constexpr unsigned kWarpLanes = 64, kMostLanes = 1024;
constexpr size_t kStackBytes = 256 << 10;

struct Lane {
  std::vector<char> stack;  // empty until it first runs
  jmp_buf resume;           // unlike swapcontext, a jump makes no system call
  bool done;
};

Lane lanes[kMostLanes];
jmp_buf scheduler;
const std::function<void()>* kernel;

void run_lane() {
  while (true) {
    (*kernel)();
    lanes[threadIdx.x].done = true;
    __syncthreads();
  }
}

void start(Lane& lane) {
  lane.stack.resize(kStackBytes);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = lane.stack.data();
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, run_lane, 0);
  setcontext(&context);
}

[[gnu::noinline]] void advance(Lane& lane) {
  if (_setjmp(scheduler)) return;
  if (lane.stack.empty()) start(lane);
  _longjmp(lane.resume, 1);
}

// False if only some of the lanes reach a barrier. Successive blocks run their lanes in opposite
// orders, so a missing barrier shows whichever way its data flows.
bool run_block(unsigned count) {
  static bool backwards = false;
  backwards = !backwards;
  for (unsigned i = 0; i < count; ++i) lanes[i].done = false;
  unsigned done = 0;
  bool together = true;
  while (done < count) {
    for (unsigned i = 0; i < count; ++i) {
      threadIdx.x = backwards ? count - 1 - i : i;
      Lane& lane = lanes[threadIdx.x];
      if (lane.done) continue;
      advance(lane);
      done += lane.done;
    }
    together &= done == 0 || done == count;
  }
  return together;
}

}  // namespace

void __syncthreads() {
  if (!_setjmp(lanes[threadIdx.x].resume)) _longjmp(scheduler, 1);
}

cudaError_t run_grid(dim3 grid, dim3 block, const std::function<void()>& lane) {
  const bool whole_warps = block.x > 0 && block.x % kWarpLanes == 0 && block.x <= kMostLanes;
  if (card::refuses("cudaLaunchKernel") || !whole_warps || block.y != 1 || grid.x == 0 ||
      grid.y == 0 || grid.y > 65535) {
    return cudaErrorInvalidValue;
  }
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  kernel = &lane;
  gridDim = grid;
  for (blockIdx.y = 0; blockIdx.y < grid.y; ++blockIdx.y) {
    for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x) {
      if (!run_block(block.x)) return cudaErrorInvalidValue;
    }
  }
  return cudaSuccess;
}
