// What a lane holds in the matrix products. One struct for each choice:
//
//   kPerLane        how many elements
//   kQueryVectors   how many vectors hold a strip of a query
//   scale_query()   readies a row of float32 for read(), and returns what its products are yet to
//                   be multiplied by, so that they come out `factor` times as large
//   multiply_add()  c plus the products of a's and b's elements, lane by lane
//   total()         such a sum as float32
//   read()          the vector of a stored strip that starts at this column, in strip order
#pragma once

#include "cpu/kernels/scaled_rows.h"

namespace fd::cpu::FD_ISA {

// Operands that are multiplied in the vector registers. amx.h has the others.
struct OnVectors {
  static constexpr bool kOnAmx = false;
  struct Registers {};  // what a call has to borrow from its thread
};

// One float32.
struct Singles : OnVectors {
  static constexpr int kPerLane = 1, kQueryVectors = 2;

  static float scale_query(float* row, int count, float factor) {
    update_vectors(row, count, [=](Floats x, int) { return x * factor; });
    return 1;
  }

  static FD_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return fma(a, b, c); }
  static FD_INLINE Floats total(Floats sum) { return sum; }

  template <typename Format>
  static FD_INLINE Floats read(const char* strip, int column) {
    const Pair both = Format::read_strip(strip);
    return column ? both.second : both.first;
  }
};

// The operands of queries and keys, where weights and values have these.
template <typename Operands, bool kRotated>
struct ForKeys {
  using Type = Operands;
};

#ifdef FD_BF16_KERNELS
// Two int16, at the rate of two bfloat16. A rotated query would lose too much in bfloat16, and
// keeps about 15 bits here.
struct IntegerTwins : OnVectors {
  static constexpr int kPerLane = 2, kQueryVectors = 1;

  static float scale_query(float* row, int count, float factor) {
    // Sums with levels of up to 128 must fit in 32 bits.
    const float units = lesser(INT16_MAX, INT32_MAX / 128 / count - 1);
    const float unit = greater(absmax(row, count) / units, __FLT_MIN__);
    update_vectors(row, count, [=](Floats x, int) { return x * (1 / unit); });
    return factor * unit;
  }

  static FD_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
    return dot_integer_twins(a, b, c);
  }
  static FD_INLINE Floats total(Floats sum) { return __builtin_convertvector(Ints(sum), Floats); }

  template <typename Format>
  static FD_INLINE Floats read(const char* strip, int) {
    // 0x1.8p23 leaves the nearest integer in the low bits.
    const auto rounded = [](Floats x) { return bits_of(x + 0x1.8p23f); };
    const Pair both = Format::read_strip(strip);
    return from_bits((rounded(both.first) & 0xffff) | rounded(both.second) << 16);
  }
};

// Two bfloat16, so that an instruction forms twice the products. Subnormals count as zero.
struct Twins : OnVectors {
  static constexpr int kPerLane = 2, kQueryVectors = 1;

  // Scaling would round the query.
  static float scale_query(float*, int, float factor) { return factor; }

  // Both must be exact in bfloat16.
  static FD_INLINE Floats join(Floats low, Floats high) {
    return from_bits(bits_of(low) >> 16 | bits_of(high));
  }

  // Rounds a strip to nearest even, and joins each even element to the next.
  static FD_INLINE Floats round_and_join(Floats first, Floats second) {
    return round_to_twins(first, second);
  }

  static FD_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return dot_twins(a, b, c); }
  static FD_INLINE Floats total(Floats sum) { return sum; }

  template <typename Format>
  static FD_INLINE Floats read(const char* strip, int) {
    if constexpr (Format::kSplitsStrips) return load_once(strip);  // joined as it is stored
    const Pair both = Format::read_strip(strip);
    return join(both.first, both.second);
  }
};

template <>
struct ForKeys<Twins, true> {
  using Type = IntegerTwins;
};
#endif

// Calls body(Best), the set's own operands, if the caller and the cache allow twins, or else
// body(Singles). Twins need bfloat16 queries.
template <typename Best, typename Cache, typename Body>
FD_INLINE void with_operands(bool twins, Body body) {
  if constexpr (Cache::kAllowsTwins) {
    if (twins) return body(Best{});
  }
  body(Singles{});
}

// Turns a row of float32 in strip order into operands, in place. Rows of operands can lie closer
// together than rows of float32, if each is turned before the next is written.
template <typename Operands>
void to_operands(float* row, int columns) {
  if constexpr (Operands::kQueryVectors == 1) {
    for (int column = 0; column < columns; column += kStrip) {
      store(row + column / Operands::kPerLane,
            Operands::template read<Float32>(reinterpret_cast<const char*>(row + column), 0));
    }
  } else if constexpr (Operands::kOnAmx) {
    for (int column = 0; column < columns; column += kStrip) Operands::split(row + column);
  }
}

}  // namespace fd::cpu::FD_ISA
