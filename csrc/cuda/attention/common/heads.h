// The head sizes that have kernels. Any other runs in the next that holds it, padded with zeros.
#pragma once

namespace fd::cuda {

constexpr int kMlaHeadDim = 576;

// Of K. csrc/cuda/CMakeLists.txt lists them too.
constexpr int kHeadDims[] = {64, 96, 128, 192, 256, 512, kMlaHeadDim};

// The integer formats have fewer, which keeps the build short. No format of MLA has 4 bits.
constexpr bool has_kernel(int head_dim, bool rotated, int value_bits) {
  if (head_dim == kMlaHeadDim) return value_bits >= 8;
  return !rotated || (head_dim != 96 && head_dim != 192);
}

constexpr int value_dim(int head_dim) {
  return head_dim == kMlaHeadDim ? 512 : head_dim == 192 ? 128 : head_dim;
}

// The Hopper kernel holds rows of K and of V in panels of this many columns. MLA's V is in its K.
constexpr int kPanelColumns = 64;
constexpr int key_panels(int head_dim) { return (head_dim + kPanelColumns - 1) / kPanelColumns; }
constexpr int value_panels(int head_dim) {
  return head_dim == kMlaHeadDim ? 0 : key_panels(value_dim(head_dim));
}

// Of a WidenedRun (sm90/grid_widener.cuh).
constexpr int widened_run_bytes(int head_dim) {
  return 2048 * (key_panels(head_dim) + value_panels(head_dim)) + 256;
}

// A tile's sums of such values do not fit in the registers of one warp, or of one warpgroup.
constexpr bool is_huge(int head_dim) { return value_dim(head_dim) > 256; }

}  // namespace fd::cuda
