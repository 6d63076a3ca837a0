// sparse_attention. Each token's slots are first made a list without gaps. The token is then a
// sequence of that length to the plan and to MLA's kernels, which gather its rows
// (common/gather.cuh).
#include <algorithm>

#include "cuda/attention/common/gather.cuh"
#include "cuda/attention/common/kernels.h"
#include "cuda/attention/planner/even.cuh"
#include "cuda/ops.h"
#include "cuda/ptx/grid.cuh"

namespace fd::cuda {
namespace {

// A long prefill goes in rounds of so many tokens and slots, which bounds the scratch.
constexpr int kRoundTokens = 4096;
constexpr int kRoundSlots = 8 << 20;

// One SM is slow to fetch thousands of scattered scales, so a few tokens' lists are split.
constexpr int kListThreads = 256, kListBlocksPerSm = 8, kMostListSplits = 32;

struct ListArgs : FdSparseAttentionParams {
  int first_token;
  int list_stride;
  int splits, stretch;  // the blocks for each token, and the slots of one
  int even_parts;       // if not 0, the plan is made here too
  int* lengths;         // [token of the round]
  uint32_t* places;     // [token of the round][list_stride]
  float* scales;        // the same, if the cache has any
  Divisor by_block;
  Fault* fault;

  __device__ int64_t num_slots() const { return int64_t{cache.num_blocks} * cache.block_size; }
  __device__ bool holds(int slot) const { return slot >= 0 && slot < num_slots(); }
};

// A slot, and the bits of its scale. Nothing waits for those until they are stored.
struct Entry {
  int slot;
  uint32_t place = 0, scale_bits = 0;

  __device__ Entry(const ListArgs& a, int slot) : slot(slot) {
    if (!a.holds(slot)) return;
    const Row row{slot / a.by_block, 0, uint32_t(slot % a.by_block)};
    place = uint32_t(row.block) << kPlaceTokenBits | row.token;
    if (a.cache.k_scale.data) scale_bits = load_scale_bits(a.cache, row.in(a.cache.k_scale));
  }
};

// Several blocks may list a token's slots, a stretch each. A block first counts the valid slots
// before its own, and the last one so learns the list's length.
template <typename T>
__global__ void __launch_bounds__(kListThreads)
    list_kernel(const __grid_constant__ ListArgs a,
                const __grid_constant__ AttentionArgs attention) {
  let_successor_start();
  wait_for_predecessor();
  const int list = blockIdx.x / a.splits, split = blockIdx.x % a.splits;
  const int begin = min(split * a.stretch, a.top_k), count = min(a.stretch, a.top_k - begin);
  const int token = a.first_token + list;
  const int* slots = a.slots + token * a.slots_stride;

  const int first_slot = threadIdx.x < count ? slots[begin + threadIdx.x] : -1;
  int counted = 0;
#pragma unroll 8
  for (int i = threadIdx.x; i < begin; i += kListThreads) counted += a.holds(slots[i]);
  Entry entry(a, first_slot);
  const int earlier = sum_over<kListThreads>(kListThreads, [&](int) { return counted; });

  const auto read = [&](int i) {
    if (i >= kListThreads) entry = Entry(a, slots[begin + i]);
    return a.holds(entry.slot);
  };
  const int own = scan<kListThreads>(count, read, [&](int, int before) {
    const int64_t at = int64_t{a.list_stride} * list + earlier + before;
    if (a.holds(entry.slot)) {
      a.places[at] = entry.place;
      if (a.cache.k_scale.data) a.scales[at] = scale_from_bits<T>(a.cache, entry.scale_bits);
    } else if (entry.slot != -1) {
      a.fault->raise(FaultKind::kSlot, token, entry.slot, a.num_slots());
    }
  });
  if (split < a.splits - 1) return;
  if (threadIdx.x == 0) a.lengths[list] = earlier + own;
  if (a.even_parts > 0) cut_evenly(attention, list, earlier + own, a.even_parts);
}

int round_tokens(const FdSparseAttentionParams& p) {
  return std::min(std::clamp(kRoundSlots / p.top_k, 1, kRoundTokens), p.num_tokens);
}

// The tokens from `first` on that fit in one round, laid out in the caller's scratch.
struct Round {
  ListArgs list;
  AttentionArgs attention;
  int64_t bytes = 0;

  Round(const FdSparseAttentionParams& p, int first) : list{p, first}, attention{} {
    const int tokens = std::min(round_tokens(p), p.num_tokens - first);
    list.list_stride = ceil_div(p.top_k, kRunTokens) * kRunTokens;
    const int64_t entries = int64_t{tokens} * list.list_stride;
    list.lengths = take<int>(tokens);
    list.places = take<uint32_t>(entries);
    list.scales = take<float>(p.cache.k_scale.data ? entries : 0);
    list.by_block = Divisor::of(p.cache.block_size);
    const DeviceInfo& device = device_info(p.queue.device_id);
    list.fault = device.fault;
    list.splits = std::clamp(kListBlocksPerSm * device.num_sms / tokens, 1, kMostListSplits);
    list.stretch = ceil_div(p.top_k, list.splits);
    describe_attention(tokens);
    attention.plan = take<char>(0);
    bytes += make_schedule(attention);
    list.even_parts = even_parts(attention);
    list.splits += list.even_parts > 0;  // this block has no slots, and so gets to the plan sooner
  }

 private:
  template <typename Element>
  Element* take(int64_t count) {
    const uintptr_t start = reinterpret_cast<uintptr_t>(list.scratch.data) + bytes;
    bytes += ceil_div(count * int64_t{sizeof(Element)}, 128) * 128;
    return reinterpret_cast<Element*>(start);
  }

  FdHeads from_first_token(FdHeads heads) const {
    heads.data = static_cast<uint16_t*>(heads.data) + list.first_token * heads.token_stride;
    return heads;
  }

  void describe_attention(int tokens) {
    AttentionArgs& a = attention;
    a.queue = list.queue;
    a.cache = list.cache;
    if (list.cache.k_scale.data) {
      const int64_t stride = int64_t{sizeof(float)} * list.list_stride;
      a.cache.k_scale = {list.scales, stride, stride, sizeof(float)};
      a.cache.scale_dtype = FD_FLOAT32;
    }
    a.sequences = {reinterpret_cast<const int*>(list.places), list.lengths, list.list_stride,
                   ceil_div(list.top_k, list.cache.block_size), tokens};
    a.dtype = list.dtype;
    a.num_tokens = tokens;
    a.num_heads = list.num_heads;
    a.v_head_dim = list.cache.v_head_dim;
    a.q = from_first_token(list.q);
    a.out = from_first_token(list.out);
    a.lse = list.lse ? list.lse + int64_t{list.first_token} * list.num_heads : nullptr;
    a.scale = list.scale;
    a.window_left = a.window_right = -1;
    a.deterministic = list.deterministic;
  }
};

template <typename T, typename Format>
void run(const Round& round) {
  const AttentionArgs& a = round.attention;
  launch<list_kernel<T>>(a.queue, a.num_tokens * round.list.splits, kListThreads, round.list, a);
  if (round.list.even_parts == 0) launch_planner(a);
  launch_attention<T, kMlaHeadDim, Gathered<Format>>(a);
}

}  // namespace

int64_t sparse_attention_scratch(const FdSparseAttentionParams& params) {
  require_supported(params.dtype, params.cache);
  constexpr int kMostBlocks = 1 << (32 - kPlaceTokenBits);
  require(params.cache.num_blocks <= kMostBlocks, "k_cache must have at most ", kMostBlocks,
          " blocks for sparse attention on a GPU, got ", params.cache.num_blocks);
  require(params.top_k <= kRoundSlots, "slots must have at most ", kRoundSlots,
          " columns on a GPU, got ", params.top_k);
  const DeviceGuard guard(params.queue.device_id);
  const int last = (params.num_tokens - 1) / round_tokens(params) * round_tokens(params);
  return std::max(Round(params, 0).bytes, Round(params, last).bytes);
}

void sparse_attention(const FdSparseAttentionParams& params) {
  check_scratch(params.scratch, sparse_attention_scratch(params));
  require_aligned("q", params.q);
  require_aligned("out", params.out);
  const DeviceGuard guard(params.queue.device_id);
  with_format(params.dtype, params.cache.format, [&](auto type, auto format) {
    if constexpr (!decltype(format)::kRotated) {  // csrc/core refuses those
      for (int first = 0; first < params.num_tokens; first += round_tokens(params))
        run<decltype(type), decltype(format)>(Round(params, first));
    }
  });
}

}  // namespace fd::cuda
