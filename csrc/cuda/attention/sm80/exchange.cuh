// The warps that divided a narrow piece's keys add up their sums, and divide the columns instead.
#pragma once

#include "cuda/attention/common/softmax.cuh"

namespace fd::cuda {

// Lives in shared memory. Each of kWarps warps brings kWarps * kTiles accumulator tiles, and leaves
// with kTiles of them.
template <int kWarps, int kTiles, int kHalves>
class Exchange {
 public:
  // The whole block calls it. Nothing else may use this memory from its first barrier on.
  __device__ Softmax run(int self, const Softmax& softmax, const float (&all)[kWarps * kTiles][4],
                         float (&own)[kTiles][4]) {
    __syncthreads();
    send(self, softmax, all, own);
    __syncthreads();
    return receive(self, softmax, own);
  }

 private:
  static constexpr int kOthers = kWarps - 1;

  struct alignas(8 * kHalves) Part {
    float at[2 * kHalves];
  };

  __device__ void send(int self, const Softmax& softmax, const float (&all)[kWarps * kTiles][4],
                       float (&own)[kTiles][4]) {
    softmax_[self][lane_id()] = softmax;
#pragma unroll
    for (int n = 0; n < kWarps * kTiles; ++n) {
      const int to = n / kTiles, j = n % kTiles;
      Part part;
#pragma unroll
      for (int i = 0; i < 2 * kHalves; ++i) {
        part.at[i] = all[n][i];
        own[j][i] = to == 0 || to == self ? all[n][i] : own[j][i];
      }
      if (to != self) parts_[to][self - (self > to)][j][lane_id()] = part;
    }
  }

  // The softmax is summed in one order by every warp, since they must agree on a row's LSE.
  __device__ Softmax receive(int self, const Softmax& softmax, float (&own)[kTiles][4]) const {
    Softmax each[kWarps], total;
    Part parts[kOthers][kTiles];
#pragma unroll
    for (int w = 0; w < kWarps; ++w) each[w] = softmax_[w][lane_id()];
#pragma unroll
    for (int n = 0; n < kOthers * kTiles; ++n)
      parts[n / kTiles][n % kTiles] = parts_[self][n / kTiles][n % kTiles][lane_id()];
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      float &top = total.top[half], weights[kWarps];
      for (const Softmax& one : each) top = fmaxf(top, one.top[half]);
#pragma unroll
      for (int w = 0; w < kWarps; ++w) {
        weights[w] = fast_exp2(each[w].top[half] - top);
        total.sum[half] = fmaf(weights[w], each[w].sum[half], total.sum[half]);
      }
      const float own_weight = fast_exp2(softmax.top[half] - top);
#pragma unroll
      for (int n = 0; n < 2 * kTiles; ++n) {
        const int j = n / 2, i = 2 * half + n % 2;
        own[j][i] = __fmul_rn(own[j][i], own_weight);
#pragma unroll
        for (int from = 0; from < kOthers; ++from) {
          const float weight = from < self ? weights[from] : weights[from + 1];
          own[j][i] = fmaf(weight, parts[from][j].at[i], own[j][i]);
        }
      }
    }
    return total;
  }

  Softmax softmax_[kWarps][32];
  Part parts_[kWarps][kOthers][kTiles][32];  // [to][from]
};

}  // namespace fd::cuda
