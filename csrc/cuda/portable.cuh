// What differs for the files that csrc/iluvatar compiles too. CoreX speaks CUDA 10 without PTX.
#pragma once

#include <cuda_runtime.h>

namespace fd::cuda {

#ifdef FD_OPS_ILUVATAR

#define FD_GRID_CONSTANT
constexpr int kWarpLanes = 64;
__device__ inline uint4 load_streaming(const uint4* from) { return *from; }
__device__ inline void store_streaming(uint4* to, uint4 value) { *to = value; }

#else

#define FD_GRID_CONSTANT __grid_constant__
constexpr int kWarpLanes = 32;
__device__ inline uint4 load_streaming(const uint4* from) { return __ldcs(from); }
__device__ inline void store_streaming(uint4* to, uint4 value) { __stcs(to, value); }

#endif

}  // namespace fd::cuda
