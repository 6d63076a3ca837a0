// RoPE, quantisation and scatter in one pass. A group takes as many of one token's heads as its
// lanes cover, a chunk each; the token's heads are numbered K's first, then V's, then Q's.
#include "cuda/slots.cuh"
#include "iluvatar/formats.cuh"
#include "iluvatar/launch.h"
#include "iluvatar/ops.h"

namespace fd::iluvatar {
namespace {

struct WriteArgs : FdWriteCacheParams {
  int all_heads;
  int groups_per_token;
  Fault* fault;
};

// The chunk at `column` of a head whose values are in `head`.
__device__ Chunk rotated(const WriteArgs& a, const Chunk* head, int column, int64_t position) {
  const int half = a.rotary_dim / 2;
  const float* cos_sin = a.cos_sin + position * a.rotary_dim;
  const bool neox = a.rope_style == FD_ROPE_NEOX;
  const auto value = [&](int c) { return head[c / kChunk].x[c % kChunk]; };
  Chunk result;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    const int c = column + i;
    const bool first = neox ? c < half : c % 2 == 0;
    const int distance = neox ? half : 1;
    const int pair = neox ? (first ? c : c - half) : c / 2;
    const float partner = first ? -value(c + distance) : value(c - distance);
    result.x[i] = value(c) * cos_sin[pair] + partner * cos_sin[half + pair];
  }
  return result;
}

// Divides each head by its scale, which is returned. The whole group must call it.
template <typename Format>
__device__ float normalize(const WriteArgs& a, Chunk& chunk, int first_lane, int lanes) {
  __shared__ float largest[kLanes];
  float absmax = 0.f;
  for (float x : chunk.x) absmax = fmaxf(absmax, fabsf(x));
  largest[threadIdx.x] = absmax;
  __syncthreads();
  for (int i = 0; i < lanes; ++i) absmax = fmaxf(absmax, largest[first_lane + i]);
  const float scale = Format::scale_for(absmax, a.dtype, a.cache.scale_dtype);
  for (float& x : chunk.x) x = scale == 0.f ? 0.f : x * (1.f / scale);
  return scale;
}

template <typename Format>
__global__ void __launch_bounds__(kLanes) write_kernel(const WriteArgs a) {
  __shared__ Chunk chunks[kLanes];
  const FdCache& cache = a.cache;
  const int token = blockIdx.x / a.groups_per_token;
  const int64_t slot = cuda::find_slot(a, token, a.fault);
  if (slot < 0) return;
  const int64_t position = a.cos_sin ? cuda::load_index(a.positions, a.positions_dtype, token) : 0;
  if (a.cos_sin && (position < 0 || position >= a.max_position)) {
    return a.fault->raise(FaultKind::kPosition, token, position, a.max_position);
  }

  const int lane = threadIdx.x, lanes = cache.head_dim / kChunk, heads_per_group = kLanes / lanes;
  const int column = lane % lanes * kChunk, first_lane = lane - lane % lanes;
  const int index = blockIdx.x % a.groups_per_token * heads_per_group + lane / lanes;
  const bool active = lane / lanes < heads_per_group && index < a.all_heads;
  const bool is_k = index < cache.num_kv_heads, is_q = index >= 2 * cache.num_kv_heads;
  const int head = is_q ? index - 2 * cache.num_kv_heads : index % cache.num_kv_heads;
  const FdHeads input = is_k ? a.k : is_q ? a.q : a.v;
  const int64_t source = offset_of(input, token, head) + column;

  Chunk chunk = chunks[lane] = active ? load_chunk(input.data, a.dtype, source) : Chunk{};
  __syncthreads();
  if (active && a.cos_sin && (is_k || is_q) && column < a.rotary_dim) {
    chunk = rotated(a, chunks + first_lane, column, position);
    if (is_q) store_chunk(input.data, a.dtype, source, chunk);
  }

  float scale = 0.f;
  if constexpr (Format::kScaled) {
    scale = normalize<Format>(a, chunk, first_lane, active ? lanes : 0);
  }
  if (!active || is_q) return;
  const Slot to{int32_t(slot / cache.block_size), int32_t(slot % cache.block_size)};
  auto* row = reinterpret_cast<Packed<Format>*>(row_of(is_k ? cache.k : cache.v, to, head));
  row[column / kChunk] = Packed<Format>::from(chunk);
  if (Format::kScaled && column == 0) {
    store_value(row_of(is_k ? cache.k_scale : cache.v_scale, to, head), cache.scale_dtype, 0,
                scale);
  }
}

using Kernel = void (*)(WriteArgs);

}  // namespace

void write_cache(const FdWriteCacheParams& params) {
  require_supported(params.dtype, params.cache);
  if (params.num_tokens == 0) return;
  require_aligned("k", params.k);
  require_aligned("v", params.v);
  const bool has_q = params.cos_sin && params.q.data;
  if (has_q) require_aligned("q", params.q);
  const DeviceGuard guard(params.queue.device_id);
  const int heads = 2 * params.cache.num_kv_heads + (has_q ? params.num_heads : 0);
  const int groups = ceil_div(heads, kLanes * kChunk / params.cache.head_dim);
  const Kernel kernel = with_format(
      params.cache, [](auto format) -> Kernel { return write_kernel<decltype(format)>; });
  launch(kernel, {params, heads, groups, cuda::fault_flag()}, int64_t{params.num_tokens} * groups);
}

}  // namespace fd::iluvatar
