// The warpgroup that takes pieces from the queue and fills Q, K and V for the consumers.
#pragma once

#include "cuda/attention/hopper_shared.cuh"

namespace fd::cuda {

template <typename Shared>
class Producer {
 public:
  __device__ Producer(const AttentionArgs& a, const CacheMaps& maps, Shared& shared)
      : a_(a), maps_(maps), shared_(shared), warp_(warp_id()) {}

  __device__ void run(int first_piece, int num_pieces) {
    for (;; ++piece_use_) {
      int& taken = shared_.taken[piece_use_ % 2];
      if (threadIdx.x == 0) {
        taken = atomicInc(&a_.view.header->hopper_cursor, num_pieces + gridDim.x - 1);
      }
      sync_at<kWarpgroup>(kProducerBarrier);
      if (taken >= num_pieces) break;
      const Piece piece = load_fresh(a_.view.queue + first_piece + taken);
      if constexpr (Shared::kFp8) {
        convert_steps(piece);
      } else {
        copy_steps(piece);
      }
    }
    send_queries(Piece{});
    commit_copies();
    wait_for_copies<0>();
  }

 private:
  using T = typename Shared::T;
  using Walk = PageWalk<Shared::kStep>;
  using KvLayout = typename Shared::KvLayout;
  using Codes = typename Shared::Codes;
  static constexpr int kRowBytes = Shared::kHeadDim * 2;

  // Q's buffer frees after K's first slot does, so the callers send one tile of K first.
  __device__ void send_queries(const Piece& piece) {
    constexpr int kWarpRows = Shared::kRows / kLoadingWarps, kChunks = kRowBytes / 16;
    const int first = warp_ * kWarpRows, rows = piece.num_rows - first;
    const T* own = lane_id() < rows ? Query(a_, piece, first + lane_id()).in<T>(a_.q)
                                    : static_cast<const T*>(a_.q.data);
    Barrier& full = shared_.q_pipe.acquire(piece_use_);
#pragma unroll 4
    for (uint32_t i = lane_id(); piece.num_rows > 0 && i < kWarpRows * kChunks; i += 32) {
      const int row = i / kChunks, chunk = i % kChunks;
      const auto source = __shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(own), row);
      copy_async(shared_address(shared_.q) + Shared::QLayout::offset(first + row, chunk),
                 reinterpret_cast<const char*>(source) + 16 * chunk, row < rows, evict_first());
    }
    full.arrive_after_copies();
    if (threadIdx.x != 0) return;
    shared_.pieces[piece_use_ % 2] = piece;
    full.arrive();
  }

  __device__ void copy_steps(const Piece& piece) {
    Walk walk(a_, piece, warp_);
    const int steps = Steps<Shared::kStep>(piece).count;
    for (int step = 0; step < steps; ++step, ++kv_use_) {
      Run runs[Walk::kRuns];
      for (Run& run : runs) run = walk.next();
      copy_slab(0, runs);
      if (step == 0) send_queries(piece);
      if (!Shared::kMla) copy_slab(1, runs);
    }
  }

  // Whole runs go by TMA. It cannot leave rows out, and the slots after a sequence's last token may
  // hold NaN, so the other runs go by cp.async.
  __device__ void copy_slab(int of_v, const Run (&runs)[Walk::kRuns]) {
    Barrier& full = shared_.kv_pipes[of_v].acquire(kv_use_);
    const uint32_t tile = shared_.tile(of_v, kv_use_);
#pragma unroll
    for (int i = 0; i < Walk::kRuns; ++i) {
      const int first = warp_ * Walk::kSlabKeys + i * Walk::kRunKeys;
      if (runs[i].count < Walk::kRunKeys) {
        copy_run<KvLayout, Walk::kRunKeys, kRowBytes, /*kUnroll=*/2>(
            tile, first, of_v ? a_.cache.v : a_.cache.k, runs[i], evict_normal());
        commit_copies();
        wait_for_copies<0>();
        fence_async_proxy();
      } else if (lane_id() == 0) {
        full.expect(Shared::kPanels * Walk::kRunKeys * 128);
#pragma unroll
        for (int panel = 0; panel < Shared::kPanels; ++panel) {
          copy_box(tile + panel * KvLayout::kPanelBytes + first * 128, of_v ? maps_.v : maps_.k,
                   runs[i].row, panel * kPanelColumns, full);
        }
      }
    }
    __syncwarp();
    if (lane_id() == 0) full.arrive();
  }

  // FP8 codes pass through a ring of two stages, and each thread scales one key's to 16 bits.
  __device__ void convert_steps(const Piece& piece) {
    static_assert(Shared::kStep == kWarpgroup);
    Walk walk(a_, piece, warp_);
    const Steps<Shared::kStep> steps(piece);
    for (int step = -2; step < steps.count; ++step) {
      char* codes = shared_.extra + (step & 1) * Codes::kBytes;
      if (step >= 0) {
        wait_for_copies<1>();
        __syncwarp();
        const int key = steps.key(step) + threadIdx.x;
        const bool present = key >= piece.kv_begin && key < piece.kv_end;
        convert_keys(codes, present ? own_scale(codes + Codes::kKScales) : 0.f);
        convert_values(codes + Codes::kV, present ? own_scale(codes + Codes::kVScales) : 0.f);
        if (step == 0) send_queries(piece);
        ++kv_use_;
      }
      if (step + 2 < steps.count) {
        Codes::load(a_.cache, shared_address(codes), walk, warp_, evict_normal());
      }
      commit_copies();
    }
  }

  __device__ float own_scale(const char* scales) const {
    const float2 pair = Codes::scale_pair(a_.cache, scales, threadIdx.x & ~1);
    return threadIdx.x % 2 ? pair.y : pair.x;
  }

  // An error in K grows with the logits, so K takes float16's precision. To fit its range, the
  // tile is in a unit that brings its largest scale near the top.
  __device__ void convert_keys(const char* codes, float scale) {
    uint32_t* of_warp = shared_.largest_scales[kv_use_ % 2];  // bits order as the scales do
    const uint32_t largest = __reduce_max_sync(kAllLanes, __float_as_uint(fabsf(scale)));
    if (lane_id() == 0) of_warp[warp_] = largest;
    sync_at<kWarpgroup>(kProducerBarrier);
    const float unit =
        unit_for<7>(__uint_as_float(max(max(of_warp[0], of_warp[1]), max(of_warp[2], of_warp[3]))));
    scale *= fast_reciprocal(unit);

    Barrier& full = shared_.kv_pipes[0].acquire(kv_use_);
    char* tile = shared_.kv[0][kv_use_ % kSlots];
    if (scale == 0.f || scale >= 0x1p-14f) {
      const half2 factor = __float2half2_rn(scale);
      convert_key<4>(codes, tile, [&](uint32_t pair) {
        return bits_as<uint32_t>(__hmul2(bits_as<half2>(pair), factor));
      });
    } else {  // the scale itself would lose bits in float16
      convert_key<1>(codes, tile, [&](uint32_t pair) { return scaled<fp16>(pair, scale); });
    }
    if (threadIdx.x == 0) shared_.key_units[kv_use_ % kSlots] = unit;
    publish(full);
  }

  // A query may see only the smallest values of a tile, so V takes bfloat16's range.
  __device__ void convert_values(const char* codes, float scale) {
    Barrier& full = shared_.kv_pipes[1].acquire(kv_use_);
    convert_key<4>(codes, shared_.kv[1][kv_use_ % kSlots],
                   [&](uint32_t pair) { return scaled<bf16>(pair, scale); });
    publish(full);
  }

  template <typename To>
  __device__ static uint32_t scaled(uint32_t pair, float scale) {
    const float2 x = unpack<fp16>(pair);
    return pack<To>(x.x * scale, x.y * scale);
  }

  __device__ static void publish(Barrier& full) {
    fence_async_proxy();
    __syncwarp();
    if (lane_id() == 0) full.arrive();
  }

  // Reads kBatch chunks of codes at a time.
  template <int kBatch, typename Scale>
  __device__ static void convert_key(const char* codes, char* tile, Scale scale) {
    constexpr int kChunks = Codes::Layout::kChunks, kTaken = kChunks % kBatch ? kBatch - 1 : kBatch;
    const auto store = [&](int chunk, uint32_t low, uint32_t high) {
      const uint2 a = widen_fp8(low), b = widen_fp8(high);
      *reinterpret_cast<uint4*>(tile + KvLayout::offset(threadIdx.x, chunk)) = {
          scale(a.x), scale(a.y), scale(b.x), scale(b.y)};
    };
#pragma unroll 1
    for (int first = 0; first < kChunks; first += kTaken) {
      uint4 batch[kTaken];
#pragma unroll
      for (int i = 0; i < kTaken; ++i) {
        batch[i] =
            *reinterpret_cast<const uint4*>(codes + Codes::Layout::offset(threadIdx.x, first + i));
      }
#pragma unroll
      for (int i = 0; i < kTaken; ++i) {
        store(2 * (first + i), batch[i].x, batch[i].y);
        store(2 * (first + i) + 1, batch[i].z, batch[i].w);
      }
    }
  }

  const AttentionArgs& a_;
  const CacheMaps& maps_;
  Shared& shared_;
  int warp_;
  uint32_t piece_use_ = 0, kv_use_ = 0;
};

}  // namespace fd::cuda
