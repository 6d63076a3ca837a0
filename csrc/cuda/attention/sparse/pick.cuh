// The exact top k of a token's scores, by one block. It finds the k-th rank a digit at a time, and
// then lists the keys above it and the earliest that equal it, in rising position.
#pragma once

#include "cuda/attention/sparse/selection.cuh"
#include "cuda/ptx/grid.cuh"

namespace fd::cuda {

constexpr int kPickThreads = kPlannerThreads;  // for `scan`

class Picker {
 public:
  // The last group is filled up with ranks of 0, which come too late to win a tie.
  __device__ Picker(const uint32_t* ranks, int count)
      : ranks_(ranks), groups_(ceil_div(count, kGroupKeys)) {}

  // Calls take(key, its place in the row) for the best top_k keys.
  template <typename Take>
  __device__ void pick(int top_k, Take take) const {
    const Cut cut = find_cut(top_k);
    uint32_t reaching, tied;  // a bit for each key of this thread's group
    const auto count_both = [&](int group) {
      uint32_t above = reaching = 0;
      for_each_rank(group, [&](int key, uint32_t rank) {
        if (rank >= cut.lowest) reaching |= 1u << key;
        if (rank > cut.highest) above |= 1u << key;
      });
      tied = reaching & ~above;
      return int64_t{__popc(above)} << 32 | __popc(tied);
    };
    scan(groups_, count_both, [&](int group, int64_t before) {
      int ties = int(before), place = (before >> 32) + min(ties, cut.wanted);
      for (; reaching; reaching &= reaching - 1) {
        const int key = __ffs(reaching) - 1;
        if (!(tied >> key & 1) || ties++ < cut.wanted) take(group * kGroupKeys + key, place++);
      }
    });
  }

 private:
  static constexpr int kDigitBits = 12, kBins = 1 << kDigitBits;
  static constexpr int kOwnBins = kBins / kPickThreads;

  // The ranks with the leading digits of the k-th: how many keys have one, and how many of these
  // belong to the top k.
  struct Cut {
    uint32_t lowest, highest;
    int keys, wanted;
  };

  template <typename Visit>
  __device__ void for_each_rank(int group, Visit visit) const {
    uint32_t ranks[kGroupKeys];
#pragma unroll
    for (int key = 0; key < kGroupKeys; key += 4)
      reinterpret_cast<uint4&>(ranks[key]) =
          *reinterpret_cast<const uint4*>(ranks_ + place_of_rank(group, 0) + place_of_rank(0, key));
#pragma unroll
    for (int key = 0; key < kGroupKeys; ++key) visit(key, ranks[key]);
  }

  __device__ Cut find_cut(int top_k) const {
    Cut cut{0, UINT32_MAX, groups_ * kGroupKeys, top_k};
    // Each pass starts where the last one ended, with the ranks that L1 still holds.
    for (int pass = 0; pass * kDigitBits < 32 && cut.keys > cut.wanted; ++pass)
      cut = narrow(cut, max(32 - (pass + 1) * kDigitBits, 0), /*backwards=*/pass % 2);
    return cut;
  }

  // Settles the digit from bit `shift` up.
  __device__ Cut narrow(const Cut& cut, int shift, bool backwards) const {
    // From the highest digit down. A last bin for the ranks outside the cut saves a branch.
    __shared__ __align__(16) int bins[kBins + 1];
    __shared__ Cut found;
    int* own = bins + threadIdx.x * kOwnBins;
    for (int i = 0; i < kOwnBins; ++i) own[i] = 0;
    __syncthreads();
    for (int i = threadIdx.x; i < groups_; i += kPickThreads) {
      for_each_rank(backwards ? groups_ - 1 - i : i, [&](int, uint32_t rank) {
        atomicAdd(bins + min((cut.highest - rank) >> shift, kBins), 1);
      });
    }
    __syncthreads();
    static_assert(kOwnBins == 4);
    const auto own_keys = [&](int) { return own[0] + own[1] + own[2] + own[3]; };
    scan(kPickThreads, own_keys, [&](int thread, int higher) {
#pragma unroll
      for (uint32_t i = 0; i < kOwnBins; higher += own[i++]) {
        if (higher >= cut.wanted || higher + own[i] < cut.wanted) continue;
        const uint32_t highest = cut.highest - ((thread * kOwnBins + i) << shift);
        found = {highest >> shift << shift, highest, own[i], cut.wanted - higher};
      }
    });
    return found;
  }

  const uint32_t* ranks_;
  int groups_;
};

__global__ void __launch_bounds__(kPickThreads, 1)
    pick_kernel(const __grid_constant__ SelectArgs a) {
  wait_for_predecessor();
  let_successor_start();
  const int token = a.first_token + blockIdx.x;
  if (token == 0) check_sequences(a);
  const Candidates keys(a, token);
  int* row = a.slots + int64_t{a.top_k} * token;
  if (keys.count > a.top_k) {
    const Picker picker(a.ranks + int64_t{a.row_ranks} * blockIdx.x, keys.count);
    picker.pick(a.top_k, [&](int key, int place) { row[place] = key; });
  }
  // Apart from the picking, so that no thread waits for the block table at each key that it takes.
  for (uint32_t i = threadIdx.x; i < a.top_k; i += kPickThreads)
    row[i] = i >= keys.count ? -1 : keys.slot_of(keys.count > a.top_k ? row[i] : i);
}

}  // namespace fd::cuda
