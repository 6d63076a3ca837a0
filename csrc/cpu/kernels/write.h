// RoPE, quantisation and storing of one token, bit for bit as fd_ops/write_cache.h defines them.
#pragma once

#include "cpu/kernels/formats.h"

namespace fd::cpu::FD_ISA {

// One position's rotation.
class Rotation {
 public:
  Rotation(const FdWriteCacheParams& p, int64_t position)
      : pairs_(p.rotary_dim / 2),
        first_column_(p.cache.v ? 0 : p.cache.head_dim - p.rotary_dim),
        interleaved_(p.rope_style == FD_ROPE_INTERLEAVED),
        cos_(p.cos_sin + position * p.rotary_dim),
        sin_(cos_ + pairs_) {
    if (!interleaved_) return;
    for (int i = 0; i < pairs_; ++i) {
      column_cos_[2 * i] = column_cos_[2 * i + 1] = cos_[i];
      column_sin_[2 * i] = -sin_[i];
      column_sin_[2 * i + 1] = sin_[i];
    }
  }

  int first_column() const { return first_column_; }

  // `x` points at the rotary columns.
  void apply(float* x) const { interleaved_ ? turn_neighbours(x) : turn_halves(x, x + pairs_); }

 private:
  void turn_halves(float* __restrict first, float* __restrict second) const {
    for (int i = 0; i < pairs_; ++i) {
      const float a = first[i], b = second[i];
      first[i] = a * cos_[i] - b * sin_[i];
      second[i] = b * cos_[i] + a * sin_[i];
    }
  }

  // As a plain loop this is a complex product, which GCC 12 fuses despite -ffp-contract=off.
  void turn_neighbours(float* x) const {
    using Couples = uint64_t __attribute__((vector_size(sizeof(Floats))));
    for (int i = 0, end = 2 * pairs_; i < end; i += kLanes) {
      const Couples couples = load<Couples>(x + i);
      const Floats swapped = Floats(couples << 32 | couples >> 32);
      store(x + i, Floats(couples) * load(column_cos_ + i) + swapped * load(column_sin_ + i));
    }
  }

  const int pairs_, first_column_;
  const bool interleaved_;
  const float *const cos_, *const sin_;
  alignas(64) float column_cos_[kMaxHeadDim], column_sin_[kMaxHeadDim];
};

// NaN if the row holds one, so that its scale passes it on to attention.
inline float absmax(const float* row, int count) {
  Ints largest{};  // sizes order as their bits do, with NaN last
  for (int i = 0; i < count; i += kLanes) {
    const Ints size = load<Ints>(row + i) & 0x7fffffff;
    largest = size > largest ? size : largest;
  }
  return reduce(Floats(largest), [](Floats a, Floats b) { return Ints(a) > Ints(b) ? a : b; });
}

// Stores the FP8 scale of a row with this absmax, and returns it as stored.
inline float write_scale(FdDtype dtype, float absmax, char* to) {
  const float largest = dtype == FD_FLOAT16    ? 65504
                        : dtype == FD_BFLOAT16 ? 0x1.fep127f
                                               : __FLT_MAX__;
  const float exact =
      absmax == 0 ? 0 : lesser(greater(absmax / E4M3::kLargest, __FLT_MIN__), largest);
  float stored = 0;
  with_float_format(dtype, [&](auto format) {
    char bytes[sizeof(Floats)];
    format.write(bytes, splat(exact));
    // Only 16-bit formats can have rounded down; their next value has the next bit pattern.
    if (format.read(bytes)[0] < exact) store(bytes, load<Shorts>(bytes) + 1);
    stored = format.read(bytes)[0];
    __builtin_memcpy(to, bytes, format.kBytes);
  });
  return stored;
}

// Stores one head of one token as row `index` of a cache tensor. `rotation` may be null.
inline void write_head(const FdWriteCacheParams& p, const char* from, const Rotation* rotation,
                       void* tensor, void* scales, int64_t index) {
  const FdCache& cache = p.cache;
  const int row_bytes = cache.head_dim * element_bytes(cache.dtype);
  char* to = static_cast<char*>(tensor) + index * row_bytes;
  if (!rotation && p.dtype == cache.dtype) {
    __builtin_memmove(to, from, row_bytes);
    return;
  }
  alignas(64) float row[kMaxHeadDim];
  read_floats(p.dtype, from, cache.head_dim, 1, row);
  if (rotation) rotation->apply(row + rotation->first_column());
  if (cache.dtype == FD_UINT8) {
    char* scale_to = static_cast<char*>(scales) + index * element_bytes(cache.scale_dtype);
    const float scale = write_scale(cache.scale_dtype, absmax(row, cache.head_dim), scale_to);
    for (int i = 0; i < cache.head_dim; i += kLanes) {
      store(row + i, scale == 0 ? Floats{} : load(row + i) * (1 / scale));
    }
  }
  write_floats(cache.dtype, row, cache.head_dim, to);
}

inline void rotate_queries(const FdWriteCacheParams& p, int64_t token, const Rotation& rotation) {
  for (int head = 0; head < p.num_heads; ++head) {
    char* columns =
        head_address(p.q, p.dtype, token, head) + rotation.first_column() * element_bytes(p.dtype);
    alignas(64) float row[kMaxHeadDim];
    read_floats(p.dtype, columns, p.rotary_dim, 1, row);
    rotation.apply(row);
    write_floats(p.dtype, row, p.rotary_dim, columns);
  }
}

inline void write_heads(const FdWriteCacheParams& p, int64_t token, int64_t slot,
                        const Rotation* rotation) {
  const FdCache& cache = p.cache;
  const int64_t block = slot / cache.block_size, offset = slot % cache.block_size;
  for (int head = 0; head < cache.num_kv_heads; ++head) {
    const int64_t index = cache_row(cache, block, head, offset);
    write_head(p, head_address(p.k, p.dtype, token, head), rotation, cache.k, cache.k_scale, index);
    if (!cache.v) continue;
    write_head(p, head_address(p.v, p.dtype, token, head), nullptr, cache.v, cache.v_scale, index);
  }
}

inline void write_token(const FdWriteCacheParams& p, int64_t token, int64_t slot,
                        int64_t position) {
  if (!p.cos_sin) return write_heads(p, token, slot, nullptr);
  const Rotation rotation(p, position);
  write_heads(p, token, slot, &rotation);
  if (p.q.data) rotate_queries(p, token, rotation);
}

}  // namespace fd::cpu::FD_ISA
