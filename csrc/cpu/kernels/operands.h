// What a lane holds in the matrix products. One struct for each choice:
//
//   kPerLane        how many elements
//   kIntegers       whether they are integers, for which keys are widened to int16
//   query_floats()  the room that a query of this many columns, in whole strips, takes
//   to_query()      turns a row of float32 in strip order into a query, in place. Its products,
//                   times what this returns, are `factor` times the row's
//   multiply_add()  c plus the products of a's and b's elements, lane by lane
//   total()         such a sum as float32
//   read()          the vector of a key's strip that starts at this column, in strip order
//
// A query may take less room than its float32, so turn each row before you write the next.
#pragma once

#include "cpu/kernels/scaled_rows.h"

namespace fd::cpu::FD_ISA {

// Operands that are multiplied in the vector registers. amx.h has the others.
struct OnVectors {
  static constexpr bool kOnAmx = false, kIntegers = false;
  struct Registers {};  // what a call has to borrow from its thread
};

// One float32.
struct Singles : OnVectors {
  static constexpr int kPerLane = 1;

  static constexpr int query_floats(int columns) { return columns; }

  static float to_query(float* row, int columns, float factor) {
    update_vectors(row, columns, [=](Floats x, int) { return x * factor; });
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
  static constexpr bool kIntegers = true;
  static constexpr int kPerLane = 2;

  static constexpr int query_floats(int columns) { return columns / 2; }

  static float to_query(float* row, int columns, float factor) {
    const float unit = unit_of(row, columns);
    for (int column = 0; column < columns; column += kStrip) {
      store(row + column / 2, in_units(row + column, unit));
    }
    return factor * unit;
  }

  static FD_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
    return dot_integer_twins(a, b, c);
  }
  static FD_INLINE Floats total(Floats sum) { return __builtin_convertvector(Ints(sum), Floats); }

  template <typename>
  static FD_INLINE Floats read(const char* strip, int) {
    return load_once(strip);
  }

 protected:
  // Sums with levels of up to 128 must fit in 32 bits, and AMX's high byte in an int8.
  static FD_INLINE float unit_of(const float* row, int columns) {
    const float most = lesser(INT8_MAX << 8, INT32_MAX / 128 / columns - 1);
    return greater(absmax(row, columns) * (1 / most), __FLT_MIN__);
  }

  static FD_INLINE ManyShorts in_units(const float* strip, float unit) {
    return round_to_int16({load(strip), load(strip + kLanes)}, 1 / unit);
  }
};

// Two bfloat16, so that an instruction forms twice the products. Subnormals count as zero.
struct Twins : OnVectors {
  static constexpr int kPerLane = 2;

  static constexpr int query_floats(int columns) { return columns / 2; }

  static float to_query(float* row, int columns, float factor) {
    for (int column = 0; column < columns; column += kStrip) {
      store(row + column / 2, join(load(row + column), load(row + column + kLanes)));
    }
    return factor;  // scaling would round the query
  }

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

}  // namespace fd::cpu::FD_ISA
