// Widens the codes of prompts once, for all their tiles of queries. The values are those that a
// tile would make for itself (tile_widener.cuh).
#pragma once

#include "cuda/attention/planner/tools.cuh"
#include "cuda/attention/sm90/shared.cuh"
#include "cuda/ptx/grid.cuh"

namespace fd::cuda {

// A run of one KV head, as it is to lie in shared memory.
template <int kHeadDim>
struct WidenedRun {
  using Panel = Swizzled<kRunTokens, 2 * kPanelColumns>;

  char panels[key_panels(kHeadDim) + value_panels(kHeadDim)][Panel::kBytes];  // of K, then of V
  RunScales<kHeadDim == kMlaHeadDim> scales;
  char unused[256 - sizeof scales];  // keeps the panels on whole lines of L2

  __device__ static WidenedRun& at(const AttentionArgs& a, int index) {
    static_assert(sizeof(WidenedRun) == widened_run_bytes(kHeadDim));
    return reinterpret_cast<WidenedRun*>(a.view.widened_scratch)[index];
  }
};

template <typename Shared>
class GridWidener {
 public:
  __device__ explicit GridWidener(const AttentionArgs& a) : a_(a) {}

  // Every thread of the grid calls it. There are as many equal shares as blocks. They go to
  // whichever are running, so none waits for one that has not started. Returns how many this took.
  __device__ int run(int num_runs, int& taken) const {
    for (int count = 0;; ++count) {
      const int drawn =
          threadIdx.x == 0 ? atomicInc(&a_.view.progress->widening_cursor, 2 * gridDim.x - 1) : 0;
      __syncthreads();
      if (threadIdx.x == 0) taken = drawn;
      __syncthreads();
      const int share = uniform(taken);
      if (share >= gridDim.x) return count;
      for (int i = share + gridDim.x * warp_id(); i < num_runs * kParts; i += gridDim.x * kWarps)
        widen(i / kParts, i % kParts * kPartPanels);
    }
  }

  // This waits for the block's stores, so a consumer does it while the producer finds its piece.
  __device__ static void report(const AttentionArgs& a, int shares) {
    if (shares > 0 && threadIdx.x == kWarpgroup)
      add_release(&a.view.progress->widening_done, shares);
  }

  __device__ static void await(const AttentionArgs& a) {
    while (load_acquire(&a.view.progress->widening_done) < gridDim.x) __nanosleep(50);
  }

 private:
  using Format = typename Shared::Format;
  using Target = WidenedRun<Shared::kHeadDim>;
  // A warp takes a part: some panels of a run's K and of its V. Eight lanes take a row.
  static constexpr int kPartPanels = std::min(Shared::kPanels, Shared::kMla ? 3 : 2);
  static constexpr int kParts = ceil_div(Shared::kPanels, kPartPanels);
  static constexpr int kKeys = kRunTokens / 4;  // of a lane
  static constexpr int kWarps = Shared::kThreads / 32;
  using Codes = uint2[kPartPanels][kKeys];

  struct Slab {
    Run runs[1];
  };

  // Neighbouring shares take neighbouring heads, which lie side by side in a token-major cache.
  __device__ void widen(int index, int first_panel) const {
    const int seq = last_starting_by(index, a_.sequences.num_seqs,
                                     [&](int seq) { return a_.view.widened[seq].first_run; });
    const WidenedKeys keys = a_.view.widened[seq];
    const int own = index - keys.first_run;
    if (own >= keys.num_heads * keys.runs_per_head()) return;  // too little room for another head
    const int head = own % keys.num_heads, nth = keys.begin / kRunTokens + own / keys.num_heads;
    const Run run = locate(seq, head, nth * kRunTokens, keys);
    Target& target = Target::at(a_, keys.run_of_key_zero(head) + nth);

    SlabScales<Shared, 1> scales(a_, lane_id());
    scales.fetch(Slab{run});
    Codes k, v;
    load<false>(run, first_panel, k);
    if (!Shared::kMla) load<true>(run, first_panel, v);
    const half2 v_scale = scales.publish(&target.scales);
    store<false>(k, first_panel, v_scale, target);
    if (!Shared::kMla) store<true>(v, first_panel, v_scale, target);
  }

  __device__ Run locate(int seq, int head, int key, const WidenedKeys& keys) const {
    const int block = table_row(a_, seq)[key / a_.by_block];
    return checked_run<kRunTokens>(a_, seq, head, block, key, keys.begin, keys.end);
  }

  __device__ uint4 as_keys(const uint4& eight) const {
    const auto exactly = [](uint32_t pair) {
      const float2 values = unpack<fp16>(pair);
      return pack<bf16>(values.x, values.y);
    };
    if (!Shared::ForWidened::has_bfloat16_keys(a_)) return eight;
    return {exactly(eight.x), exactly(eight.y), exactly(eight.z), exactly(eight.w)};
  }

  __device__ static uint32_t key(int i) { return 4 * i + lane_id() / 8; }

  // Keys that no query sees, and the padding of rows, get codes of zero.
  template <bool kOfV>
  __device__ void load(const Run& run, int first_panel, Codes& codes) const {
    const int columns = kOfV ? a_.v_head_dim : a_.cache.head_dim;
#pragma unroll
    for (int n = 0; n < kPartPanels * kKeys; ++n) {
      const int column = (first_panel + n / kKeys) * kPanelColumns + lane_id() % 8 * 8;
      const char* row = run.row(key(n % kKeys)).in(kOfV ? a_.cache.v : a_.cache.k);
      uint2& eight = codes[n / kKeys][n % kKeys] = {};
      if (column < columns && run.bits >> key(n % kKeys) & 1)
        eight = load_eight_once(row + Format::bytes_of(kOfV, column), Format::bits(kOfV));
    }
  }

  // The scratch is to stay in L2, and not the codes.
  __device__ static uint2 load_eight_once(const char* codes, int bits) {
    return bits == 4 ? uint2{__ldcs(reinterpret_cast<const uint32_t*>(codes)), 0}
                     : __ldcs(reinterpret_cast<const uint2*>(codes));
  }

  template <bool kOfV>
  __device__ void store(const Codes& codes, int first_panel, half2 v_scale, Target& target) const {
#pragma unroll
    for (int n = 0; n < kPartPanels * kKeys; ++n) {
      const int panel = first_panel + n / kKeys;
      if (panel >= (kOfV ? Shared::kValuePanels : Shared::kPanels)) break;
      const uint2 eight = codes[n / kKeys][n % kKeys];
      char* place = target.panels[kOfV * Shared::kPanels + panel] +
                    Target::Panel::offset(key(n % kKeys), lane_id() % 8);
      *reinterpret_cast<uint4*>(place) =
          kOfV ? scale_eight(widen_eight<typename Format::Value>(eight),
                             __shfl_sync(kAllLanes, v_scale, key(n % kKeys)))
               : as_keys(widen_eight<typename Format::Key>(eight));
    }
  }

  const AttentionArgs& a_;
};

}  // namespace fd::cuda
