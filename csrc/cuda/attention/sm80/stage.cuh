// One step of the cache as it is stored: K, V unless the cache is MLA's, and their scales.
#pragma once

#include "cuda/attention/common/pages.cuh"

namespace fd::cuda {

template <int kHeadDim, typename Format, int kStep>
struct Stage {
  static constexpr bool kMla = kHeadDim == kMlaHeadDim, kQuantized = Format::kQuantized;
  static constexpr int kKeys = kStep, kRowBytes = kHeadDim * Format::kValueBytes;
  using Layout = Swizzled<kStep, kRowBytes>;
  using Walk = PageWalk<kStep>;
  using Slab = typename Walk::Slab;
  static constexpr int kV = kMla ? 0 : Layout::kBytes;  // offsets in bytes; K is first
  static constexpr int kKScales = kV + Layout::kBytes;
  static constexpr int kVScales = kKScales + (kMla ? 0 : 4 * kStep);
  static constexpr int kBytes = kQuantized ? kVScales + 4 * kStep : kKScales;

  // Starts the copy of one warp's slab.
  template <Reuse kReuse>
  __device__ static void load(const AttentionArgs& a, uint32_t stage, const Slab& slab, int warp) {
    constexpr auto copy = copy_run<Layout, Walk::kRunKeys, kRowBytes, kReuse>;
#pragma unroll
    for (int i = 0; i < Walk::kRuns; ++i) {
      const int first = warp * Walk::kSlabKeys + i * Walk::kRunKeys;
      copy(stage, first, a.cache.k, slab.runs[i]);
      if (!kMla) copy(stage + kV, first, a.cache.v, slab.runs[i]);
    }
    if constexpr (kQuantized) {
      static_assert(Walk::kRunKeys % 8 == 0 && Walk::kRuns <= 2);
      a.packed_scales ? load_packed_scales<kReuse>(a, stage, slab, warp)
                      : load_scattered_scales(a.cache, stage, slab, warp);
    }
  }

  // From one key's scale to the next one's, in a stage.
  __device__ static int scale_pitch(const AttentionArgs& a) {
    return a.packed_scales && a.cache.scale_dtype != FD_FLOAT32 ? 2 : 4;
  }

  // Where a stage holds the scale of `key`, from the start of K's or V's scales. The same holds
  // for that key counted from any even one.
  __device__ static int scale_offset(const AttentionArgs& a, bool of_v, int head, int key) {
    const char* stored =
        address_in(of_v && !kMla ? a.cache.v_scale : a.cache.k_scale, 0, head, key);
    return key * scale_pitch(a) + (a.packed_scales ? 0 : reinterpret_cast<uintptr_t>(stored) % 4);
  }

 private:
  // A lane copies 16 bytes of one run's. Those of keys outside the piece may be anything.
  template <Reuse kReuse>
  __device__ static void load_packed_scales(const AttentionArgs& a, uint32_t stage,
                                            const Slab& slab, int warp) {
    const int size = a.cache.scale_dtype == FD_FLOAT32 ? 4 : 2;
    const int i = lane_id() / 16, byte = lane_id() % 8 * 16;
    const bool of_v = lane_id() & 8;
    const Run run = i ? slab.runs[Walk::kRuns - 1] : slab.runs[0];
    const int first = warp * Walk::kSlabKeys + i * Walk::kRunKeys;
    if (i >= Walk::kRuns || byte >= Walk::kRunKeys * size || (kMla && of_v)) return;
    copy_async<kReuse>(per_lane(stage + (of_v ? kVScales : kKScales) + first * size + byte),
                       run.in(scales_of(a.cache, of_v)) + byte, run.keys());
  }

  // A lane copies one key's. cp.async moves no less than a word, so a 16-bit scale keeps its half
  // of one. The other heads' scales share its sector, which is therefore left in L2.
  __device__ static void load_scattered_scales(const FdCache& cache, uint32_t stage,
                                               const Slab& slab, int warp) {
    const int size = cache.scale_dtype == FD_FLOAT32 ? 4 : 2, key = lane_id() % 16;
    const bool of_v = lane_id() >= 16;
    if (key >= Walk::kRunKeys || (kMla && of_v)) return;
#pragma unroll
    for (int i = 0; i < Walk::kRuns; ++i) {
      const int row = warp * Walk::kSlabKeys + i * Walk::kRunKeys + key;
      const char* scale = slab.runs[i].in(scales_of(cache, of_v), key);
      const uint32_t before = reinterpret_cast<uintptr_t>(scale) % 4;
      copy_word_async(stage + (of_v ? kVScales : kKScales) + 4 * row, scale - before,
                      slab.runs[i].keys() ? before + size : 0);
    }
  }

  // By value: the compiler then makes the lane's choice once, and not in every step.
  __device__ static FdPaged scales_of(const FdCache& cache, bool of_v) {
    const FdPaged &k = cache.k_scale, &v = cache.v_scale;
    return {of_v ? v.data : k.data, of_v ? v.block_stride : k.block_stride,
            of_v ? v.head_stride : k.head_stride, of_v ? v.token_stride : k.token_stride};
  }
};

}  // namespace fd::cuda
