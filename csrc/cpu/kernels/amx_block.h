// The product of a block of rows with a panel, in AMX's registers.
#pragma once

#include "cpu/kernels/formats.h"
#include "cpu/simd/amx.h"

namespace fd::cpu::FD_ISA {

// The thread's AMX registers, as a strip of sums for up to kRows rows. At the end of the scope they
// get back the shapes that they had: a framework may count on its own.
class AmxBlock {
 public:
  static constexpr int kRows = 2 * kLanes;

  AmxBlock() { amx_get_shapes(found_); }
  AmxBlock(const AmxBlock&) = delete;
  ~AmxBlock() { amx_set_shapes(found_); }

  // Calls body(first row, rows) on blocks of rows, with the registers cut to fit each.
  template <typename Body>
  FD_INLINE void for_blocks(int rows, Body body) {
    for (int first = 0; first < rows; first += kRows) {
      fit(lesser(rows - first, kRows));
      body(first, rows_);
    }
  }

  // Multiplies the block's rows of `a` with a panel of `depth` times kLanes strips. Each kLanes
  // strips meet one vector of a row, and those lie kApart vectors apart.
  template <bool kIntegers, int kApart = 1>
  FD_INLINE void multiply(const float* a, int64_t stride, const float* panel, int depth,
                          Pair (&sums)[kRows]) {
    for_halves([](auto half) { amx_zero<half.kSums>(), amx_zero<half.kSums + 1>(); });
    for (; depth > 0; --depth, a += kApart * kLanes, panel += kLanes * kStrip) {
      amx_load<kPanel>(panel, kStrip);
      amx_load<kPanel + 1>(panel + kLanes, kStrip);
      for_halves([=](auto half) {
        amx_load<half.kFactors>(a + half.kRow * stride, stride);
        amx_multiply_add<kIntegers, half.kSums, half.kFactors, kPanel>();
        amx_multiply_add<kIntegers, half.kSums + 1, half.kFactors, kPanel + 1>();
      });
    }
    for_halves([&](auto half) {
      amx_store<half.kSums>(&sums[half.kRow].first, kStrip);
      amx_store<half.kSums + 1>(&sums[half.kRow].second, kStrip);
    });
  }

 private:
  // The registers of the kLanes rows from kRow: two of sums and one of factors.
  template <int kIndex>
  struct Half {
    static constexpr int kRow = kIndex * kLanes, kSums = 3 * kIndex, kFactors = kSums + 2;
  };
  static constexpr int kPanel = 6;

  template <typename Body>
  FD_INLINE void for_halves(Body body) const {
    body(Half<0>{});
    if (rows_ > kLanes) body(Half<1>{});
  }

  void fit(int rows) {
    if (rows == rows_) return;
    AmxShapes shapes{1, {}, {}, {}};
    for (int i = 0; i < kPanel + 2; ++i) {
      shapes.row_bytes[i] = sizeof(Floats);
      shapes.rows[i] = kLanes;
      if (i < kPanel && i / 3 == (rows - 1) / kLanes) shapes.rows[i] = (rows - 1) % kLanes + 1;
    }
    amx_set_shapes(shapes);
    rows_ = rows;
  }

  AmxShapes found_;
  int rows_ = 0;
};

}  // namespace fd::cpu::FD_ISA
