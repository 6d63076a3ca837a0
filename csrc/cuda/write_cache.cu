// RoPE, quantisation and scatter in one pass. A group of lanes takes a few heads of one token's
// K, V or Q, so that its loads overlap and its cosines and sines serve them all.
#include <cuda_fp8.h>

#include <cfloat>

#include "cuda/launch.h"
#include "cuda/numeric.cuh"
#include "cuda/ops.h"
#include "cuda/ptx/grid.cuh"
#include "cuda/slots.cuh"

namespace fd::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kChunk = 8;  // values in a lane's 16 bytes
constexpr float kFp8Max = 448.f;

struct WriteArgs : FdWriteCacheParams {
  int k_tasks, kv_tasks, tasks;  // a token's tasks: first K's, then V's, then Q's
  Fault* fault;
};

struct Chunk {
  float x[kChunk];
};

template <typename T>
__device__ Chunk to_floats(const uint4& bits) {
  const float2 a = unpack<T>(bits.x), b = unpack<T>(bits.y), c = unpack<T>(bits.z),
               d = unpack<T>(bits.w);
  return {a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y};
}

template <typename T>
__device__ uint4 to_bits(const Chunk& c) {
  return {pack<T>(c.x[0], c.x[1]), pack<T>(c.x[2], c.x[3]), pack<T>(c.x[4], c.x[5]),
          pack<T>(c.x[6], c.x[7])};
}

__device__ uint2 to_fp8(const Chunk& c, float scale) {
  if (scale == 0.f) return {0, 0};
  const float inverse = __frcp_rn(scale);
  const auto pair = [&](int i) -> uint32_t {
    return __nv_cvt_float2_to_fp8x2({c.x[i] * inverse, c.x[i + 1] * inverse}, __NV_SATFINITE,
                                    __NV_E4M3);
  };
  return {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
}

// The scale that is stored for `absmax`; write_cache.h gives the rule.
template <typename T>
__device__ float scale_for(float absmax, FdDtype scale_dtype) {
  if (absmax == 0.f) return 0.f;
  const float scale = fmaxf(__fdiv_rn(absmax, kFp8Max), FLT_MIN);
  if (scale_dtype == FD_FLOAT32) return scale;
  if constexpr (std::is_same_v<T, fp16>)
    return __half2float(__float2half_ru(fminf(scale, 65504.f)));
  return __bfloat162float(__float2bfloat16_ru(scale));
}

// RoPE for one chunk of a head: x * cos + partner * sin, with the sign folded into sin.
class Rotation {
 public:
  __device__ Rotation(const WriteArgs& a, bool enabled, int column)
      : offset_(column - (a.cache.v ? 0 : a.cache.head_dim - a.rotary_dim)),
        half_(a.rotary_dim / 2),
        active_(enabled && offset_ >= 0 && offset_ < a.rotary_dim),
        neox_(a.rope_style == FD_ROPE_NEOX) {}

  // How far away the chunk's partner columns lie; 0 if it needs none from elsewhere.
  __device__ int partner_distance() const {
    return active_ && neox_ ? (offset_ < half_ ? half_ : -half_) : 0;
  }

  __device__ void load(const float* cos_sin) {
    if (!active_) return;
    const auto four = [&](int i) { return *reinterpret_cast<const float4*>(cos_sin + i); };
    if (neox_) {
      const int i = offset_ < half_ ? offset_ : offset_ - half_;
      const float sign = offset_ < half_ ? -1.f : 1.f;
      const float4 c = four(i), d = four(i + 4), s = four(half_ + i), t = four(half_ + i + 4);
      cos_ = {c.x, c.y, c.z, c.w, d.x, d.y, d.z, d.w};
      sin_ = {s.x, s.y, s.z, s.w, t.x, t.y, t.z, t.w};
      for (float& value : sin_.x) value *= sign;
    } else {
      const float4 c = four(offset_ / 2), s = four(half_ + offset_ / 2);
      cos_ = {c.x, c.x, c.y, c.y, c.z, c.z, c.w, c.w};
      sin_ = {-s.x, s.x, -s.y, s.y, -s.z, s.z, -s.w, s.w};
    }
  }

  template <typename T>
  __device__ Chunk apply(const uint4& own, const uint4& distant) const {
    Chunk c = to_floats<T>(own);
    if (!active_) return c;
    const auto swap = [](uint32_t pair) { return __byte_perm(pair, 0, 0x1032); };
    const Chunk partner =
        to_floats<T>(neox_ ? distant : uint4{swap(own.x), swap(own.y), swap(own.z), swap(own.w)});
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      c.x[i] = __fadd_rn(__fmul_rn(c.x[i], cos_.x[i]), __fmul_rn(partner.x[i], sin_.x[i]));
    }
    return c;
  }

 private:
  int offset_, half_;
  bool active_, neox_;
  Chunk cos_, sin_;
};

// kLanes lanes cover a head in kPasses chunks each, and take kHeads heads.
template <typename T, int kLanes, int kPasses, int kHeads>
__global__ void __launch_bounds__(kThreads) write_kernel(const __grid_constant__ WriteArgs a) {
  let_successor_start();
  wait_for_predecessor();
  const uint32_t index = blockIdx.x * (kThreads / kLanes) + threadIdx.x / kLanes;
  const int token = index / a.tasks, task = index % a.tasks;
  if (token >= a.num_tokens) return;
  const int lane = threadIdx.x % kLanes;
  const unsigned group = (kAllLanes >> (32 - kLanes)) << (lane_id() - lane);

  const FdCache& cache = a.cache;
  const bool is_q = task >= a.kv_tasks, is_k = task < a.k_tasks;
  const FdHeads& input = is_q ? a.q : is_k ? a.k : a.v;
  const int first_head = (task - (is_q ? a.kv_tasks : is_k ? 0 : a.k_tasks)) * kHeads;
  const int heads = (is_q ? a.num_heads : cache.num_kv_heads) - first_head;
  T* source =
      static_cast<T*>(input.data) + token * input.token_stride + first_head * input.head_stride;
  const auto column = [&](int pass) { return (pass * kLanes + lane) * kChunk; };
  const auto rotation_of = [&](int pass) {
    return Rotation(a, a.cos_sin && (is_q || is_k), column(pass));
  };

  uint4 own[kHeads][kPasses] = {}, distant[kHeads][kPasses] = {};
#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
#pragma unroll
    for (int p = 0; p < kPasses; ++p) {
      if (h >= heads || column(p) >= cache.head_dim) continue;
      const T* chunk = source + h * input.head_stride + column(p);
      const int distance = rotation_of(p).partner_distance();
      own[h][p] = *reinterpret_cast<const uint4*>(chunk);
      if (distance) distant[h][p] = *reinterpret_cast<const uint4*>(chunk + distance);
    }
  }

  const int64_t position = a.cos_sin ? load_index(a.positions, a.positions_dtype, token) : 0;
  const int64_t slot = find_slot(a, token, a.fault);
  if (slot < 0) return;
  if (a.cos_sin && (position < 0 || position >= a.max_position)) {
    return a.fault->raise(FaultKind::kPosition, token, position, a.max_position);
  }

  Chunk values[kHeads][kPasses];
#pragma unroll
  for (int p = 0; p < kPasses; ++p) {
    Rotation rotation = rotation_of(p);
    rotation.load(a.cos_sin + position * a.rotary_dim);
#pragma unroll
    for (int h = 0; h < kHeads; ++h) values[h][p] = rotation.apply<T>(own[h][p], distant[h][p]);
  }
  __syncwarp(group);  // Q is rotated in place: every partner has been read

  const int64_t offset = slot & (cache.block_size - 1);
  const int64_t first_row =
      (slot - offset) * cache.num_kv_heads + first_head * cache.block_size + offset;
  void* target = is_k ? cache.k : cache.v;
#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
    if (h >= heads) break;
    const int64_t row = first_row + h * cache.block_size;
    if (is_q || cache.dtype != FD_UINT8) {
      T* out =
          is_q ? source + h * input.head_stride : static_cast<T*>(target) + row * cache.head_dim;
#pragma unroll
      for (int p = 0; p < kPasses; ++p) {
        if (column(p) >= cache.head_dim) continue;
        *reinterpret_cast<uint4*>(out + column(p)) = to_bits<T>(values[h][p]);
      }
      continue;
    }
    float absmax = 0.f;
    for (const Chunk& chunk : values[h]) {
      for (float x : chunk.x) absmax = fmaxf(absmax, fabsf(x));
    }
#pragma unroll
    for (int step = kLanes / 2; step > 0; step /= 2) {
      absmax = fmaxf(absmax, __shfl_xor_sync(group, absmax, step));
    }
    const float scale = scale_for<T>(absmax, cache.scale_dtype);
    uint8_t* out = static_cast<uint8_t*>(target) + row * cache.head_dim;
#pragma unroll
    for (int p = 0; p < kPasses; ++p) {
      if (column(p) >= cache.head_dim) continue;
      *reinterpret_cast<uint2*>(out + column(p)) = to_fp8(values[h][p], scale);
    }
    if (lane != 0) continue;
    void* scales = is_k ? cache.k_scale : cache.v_scale;
    if (cache.scale_dtype == FD_FLOAT32) {
      static_cast<float*>(scales)[row] = scale;
    } else {
      static_cast<T*>(scales)[row] = T(scale);
    }
  }
}

template <typename T, int kLanes, int kPasses, int kHeads>
void launch_write(WriteArgs a) {
  a.k_tasks = ceil_div(a.cache.num_kv_heads, kHeads);
  a.kv_tasks = a.k_tasks * (a.cache.v ? 2 : 1);
  a.tasks = a.kv_tasks + (a.cos_sin && a.q.data ? ceil_div(a.num_heads, kHeads) : 0);
  const int64_t tasks = int64_t{a.num_tokens} * a.tasks;
  require(tasks <= INT32_MAX, "k has too many tokens for one call: ", a.num_tokens);
  launch<write_kernel<T, kLanes, kPasses, kHeads>>(a.queue, ceil_div(tasks, kThreads / kLanes),
                                                   kThreads, a);
}

template <typename T>
void launch_write(const WriteArgs& a) {
  if (a.cache.head_dim <= 64) return launch_write<T, 8, 1, 4>(a);
  if (a.cache.head_dim <= 128) return launch_write<T, 16, 1, 4>(a);
  if (a.cache.head_dim <= 256) return launch_write<T, 32, 1, 4>(a);
  launch_write<T, 32, 3, 1>(a);
}

}  // namespace

void write_cache(const FdWriteCacheParams& params) {
  require_supported(params.dtype, params.cache);
  if (params.num_tokens == 0) return;
  require_aligned("k", params.k);
  if (params.v.data) require_aligned("v", params.v);
  if (params.q.data) require_aligned("q", params.q);
  require_aligned("cos_sin", params.cos_sin);
  const DeviceGuard guard(params.queue.device_id);
  WriteArgs args{params};
  args.fault = device_info(params.queue.device_id).fault;
  params.dtype == FD_FLOAT16 ? launch_write<fp16>(args) : launch_write<bf16>(args);
}

}  // namespace fd::cuda
