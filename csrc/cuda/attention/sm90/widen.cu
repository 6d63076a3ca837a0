// Widens the codes of long prompts once, for all tiles of queries. They get the bits that the
// Hopper kernel's producer would give them (widener.cuh).
#include "cuda/attention/common/kernels.h"
#include "cuda/attention/planner/tools.cuh"
#include "cuda/attention/sm90/widened.cuh"
#include "cuda/formats.cuh"
#include "cuda/paged.cuh"
#include "cuda/ptx/grid.cuh"

namespace fd::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kBlocksPerSm = 4;

// A warp widens one KV head of a block of PlanView::widened_cache. Eight lanes take a row, so a
// lane has every fourth key. Keys that no query sees get codes and scales of zero.
template <typename T, typename Format>
class RunWidener {
 public:
  __device__ RunWidener(const AttentionArgs& a, int target, int head)
      : a_(a), target_(target), head_(head) {
    const int seq = last_starting_by(target, a.sequences.num_seqs,
                                     [&](int seq) { return a.view.widened[seq].first_block; });
    const WidenedKeys keys = a.view.widened[seq];
    const int first = (target - keys.block_of(0)) * kRunTokens;
    block_ = table_row(a, seq)[first / a.by_block];
    token_ = first % a.by_block;
    // The Hopper kernel reports a bad id.
    begin_ = keys.begin - first, end_ = block_ < a.cache.num_blocks ? keys.end - first : 0;
  }

  __device__ void run() const {
    const FdCache &cache = a_.cache, &widened = a_.view.widened_cache;
    half2 ones[kKeys], scales[kKeys];
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      ones[i] = __float2half2_rn(1.f);
      scales[i] = __float2half2_rn(SplitScale::of<Value>(value_scale(i)).applied);
    }
    for (int column = lane_id() % 8 * 8; column < cache.head_dim; column += 64) {
      const bool has_v = cache.v.data && column < cache.v_head_dim;
      uint2 k[kKeys] = {}, v[kKeys] = {};
      load<Key>(cache.k, column, k);
      if (has_v) load<Value>(cache.v, column, v);
      store<Key>(widened.k, column, k, ones);
      if (has_v) store<Value>(widened.v, column, v, scales);
    }
  }

 private:
  static constexpr int kKeys = kRunTokens / 4;
  using Key = typename Format::Key;
  using Value = typename Format::Value;

  __device__ static int key(int i) { return 4 * i + lane_id() / 8; }
  __device__ bool has(int i) const { return key(i) >= begin_ && key(i) < end_; }
  __device__ const char* stored(const FdPaged& paged, int i) const {
    return address_in(paged, block_, head_, token_ + key(i));
  }

  __device__ float value_scale(int i) const {
    if (!has(i) || !a_.cache.v_scale.data) return 0.f;
    return load_scale<T>(a_.cache, stored(a_.cache.v_scale, i));
  }

  template <typename Codes>
  __device__ void load(const FdPaged& rows, int column, uint2 (&values)[kKeys]) const {
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      if (!has(i)) continue;
      if constexpr (Codes::kBits == 4) {
        values[i].x = __ldcs(reinterpret_cast<const uint32_t*>(stored(rows, i)) + column / 8);
      } else {
        values[i] = __ldcs(reinterpret_cast<const uint2*>(stored(rows, i)) + column / 8);
      }
    }
  }

  template <typename Codes>
  __device__ void store(const FdPaged& rows, int column, const uint2 (&values)[kKeys],
                        const half2 (&scales)[kKeys]) const {
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      uint4& target =
          reinterpret_cast<uint4*>(address_in(rows, target_, head_, key(i)))[column / 8];
      target = scale_eight(widen_eight<Codes>(values[i]), scales[i]);
    }
  }

  const AttentionArgs& a_;
  int target_, head_;
  uint32_t block_;
  int token_, begin_, end_;  // the run's place in its block, and its keys that are seen
};

template <typename T, typename Format>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    widen_kernel(const __grid_constant__ AttentionArgs a) {
  wait_for_predecessor();
  let_successor_start();
  const PlanHeader& header = *a.view.header;
  if (header.signature != a.schedule.signature) return;
  constexpr int kWarps = kThreads / 32;
  const int heads = a.cache.num_kv_heads, count = header.widened_blocks * heads;
  for (int i = blockIdx.x * kWarps + warp_id(); i < count; i += gridDim.x * kWarps)
    RunWidener<T, Format>(a, i / heads, i % heads).run();
}

}  // namespace

void launch_widening(const AttentionArgs& a) {
  with_format(a.dtype, a.cache.format, [&](auto type, auto format) {
    if constexpr (decltype(format)::kQuantized) {
      launch<widen_kernel<decltype(type), decltype(format)>>(
          a.queue, kBlocksPerSm * a.schedule.wide_blocks, kThreads, a);
    }
  });
}

}  // namespace fd::cuda
