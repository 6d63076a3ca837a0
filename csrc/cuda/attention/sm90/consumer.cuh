// The two warpgroups that multiply.
#pragma once

#include "cuda/attention/common/result.cuh"
#include "cuda/attention/sm90/shared.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace fd::cuda {

template <typename Shared>
class Consumer {
 public:
  __device__ Consumer(const AttentionArgs& a, Shared& shared)
      : a_(a), shared_(shared), warp_(warp_id() - kLoadingWarps), index_(warp_ / 4) {}

  __device__ void run() {
    if (index_ == 1) pass_turn();
    for (;; ++piece_use_) {
      shared_.q_pipe.wait(piece_use_);
      const Piece& piece = shared_.piece(piece_use_);
      if (uniform(piece.num_rows) == 0) break;
      if constexpr (!Shared::kMla) {
        attend(piece);
      } else if (index_ == 0) {
        lead_mla(piece);
      } else {
        follow_mla(piece);
      }
    }
    if (index_ == 0) await_turn();
  }

 private:
  using T = typename Shared::T;
  using Operand = typename Shared::Operand;
  using QLayout = typename Shared::QLayout;
  using KvLayout = typename Shared::KvLayout;
  static constexpr int kStep = Shared::kStep;
  static constexpr int kValueDim = Shared::kMla ? kMlaValueDim : Shared::kHeadDim;
  static constexpr int kOwnTiles = kValueDim / (Shared::kMla ? 16 : 8);
  using Scores = float[kStep / 8][4];
  using Probabilities = uint4[kStep / 16];
  using Values = float[ceil_div(kOwnTiles, 8) * 8][4];

  // Each consumer takes 64 rows. While it computes a step's softmax, the tensor cores finish its
  // previous step's values and then serve the other consumer: the two take turns to issue.
  __device__ void attend(const Piece& piece) {
    const auto steps = uniform(Steps<kStep>(piece));
    const Logits logits(a_, piece, 16 * warp_);
    float query_factor[2];
    prepare_queries(query_factor);
    Softmax softmax;
    Scores scores;
    Probabilities probabilities;
    Values values = {};
    float decay[2];

    const auto absorb_scores = [&](int step, const auto& scales) {
      shared_.kv_pipes[0].release(kv_use_);
      if (step == steps.count - 1) shared_.q_pipe.release(piece_use_);
      const int key = steps.key(step);
      if constexpr (!Shared::kQuantized) {
        weigh<T>(scores, query_factor, logits, key, softmax, decay);
      } else if (scales.values_are_scaled() && logits.plain(key, kStep)) {
        for_each(scores, [&](float& s, int, int column) { s *= scales.key(column); });
        softmax.advance<fp16>(scores, query_factor, decay);
        softmax.add(scores);
      } else {
        weigh_codes</*kSeldom=*/true>(
            scores, query_factor, logits, key, softmax, scales,
            [&](Scores& all) { softmax.advance<fp16>(all, {1.f, 1.f}, decay); });
      }
    };

    shared_.kv_pipes[0].wait(kv_use_);
    issue_scores(scores, 64 * index_);
    const auto first_scales = step_scales();
    wait_for_wgmma<0>(scores);
    absorb_scores(0, first_scales);
    to_operands<Operand>(scores, probabilities);
    for (int step = 1; step < steps.count; ++step) {
      const uint32_t previous = kv_use_++;
      await_turn();
      shared_.kv_pipes[0].wait(kv_use_);
      issue_scores(scores, 64 * index_);
      shared_.kv_pipes[1].wait(previous);
      const auto scales = step_scales();
      issue_values(values, probabilities, previous, 0);
      pass_turn();
      wait_for_wgmma<1>(scores);
      absorb_scores(step, scales);
      // This wait has ended already. It is a branch, which stops ptxas from moving the next one
      // up before the softmax.
      pin(scores);
      shared_.kv_pipes[1].wait(previous);
      wait_for_wgmma<0>(values);
      shared_.kv_pipes[1].release(previous);
      to_operands<Operand>(scores, probabilities);
      rescale(values, decay);
    }
    shared_.kv_pipes[1].wait(kv_use_);
    issue_values(values, probabilities, kv_use_, 0);
    wait_for_wgmma<0>(values);
    shared_.kv_pipes[1].release(kv_use_++);
    if (Shared::kQuantized) for_each(values, [](float& value, int, int) { value *= kValueUnit; });
    finish(piece, 16 * warp_, 0, values, softmax);
  }

  // MLA's 512 columns of V fill both consumers' registers, so they share 64 rows. The first
  // computes the probabilities and hands them to the second.
  __device__ void lead_mla(const Piece& piece) {
    const auto steps = uniform(Steps<kStep>(piece));
    const Logits logits(a_, piece, 16 * warp_);
    float query_factor[2];
    prepare_queries(query_factor);
    Softmax softmax;
    Values values = {};
    for (int step = 0; step < steps.count; ++step) {
      Scores scores;
      shared_.kv_pipes[0].wait(kv_use_);
      issue_scores(scores, 0);
      wait_for_wgmma<0>(scores);
      if (step == steps.count - 1) shared_.q_pipe.release(piece_use_);
      float decay[2];
      weigh<T>(scores, query_factor, logits, steps.key(step), softmax, decay);
      Probabilities probabilities;
      to_operands<Operand>(scores, probabilities);
      await_turn();
      shared_.extra.softmax[thread()] = softmax;
#pragma unroll
      for (int k = 0; k < kStep / 16; ++k)
        shared_.extra.probabilities[k][thread()] = probabilities[k];
      pass_turn();
      add_mla_values(values, decay, probabilities);
    }
    finish(piece, 16 * warp_, 0, values, softmax);
  }

  __device__ void follow_mla(const Piece& piece) {
    const int steps = uniform(Steps<kStep>(piece).count);
    shared_.q_pipe.release(piece_use_);
    Softmax softmax;
    Values values = {};
    for (int step = 0; step < steps; ++step) {
      shared_.kv_pipes[0].wait(kv_use_);
      await_turn();
      const Softmax next = shared_.extra.softmax[thread()];
      Probabilities probabilities;
#pragma unroll
      for (int k = 0; k < kStep / 16; ++k)
        probabilities[k] = shared_.extra.probabilities[k][thread()];
      pass_turn();
      const float decay[2] = {fast_exp2(softmax.top[0] - next.top[0]),
                              fast_exp2(softmax.top[1] - next.top[1])};
      softmax = next;
      add_mla_values(values, decay, probabilities);
    }
    finish(piece, 16 * (warp_ % 4), kOwnTiles, values, softmax);
  }

  __device__ void add_mla_values(Values& values, const float (&decay)[2],
                                 const Probabilities& probabilities) {
    rescale(values, decay);
    issue_values(values, probabilities, kv_use_, index_ * kOwnTiles / 8);
    wait_for_wgmma<0>(values);
    shared_.kv_pipes[0].release(kv_use_++);
  }

  __device__ auto step_scales() {
    if constexpr (Shared::kQuantized) {
      return LaneScales(shared_.scales(kv_use_), quad_lane_);
    } else {
      return nullptr;
    }
  }

  __device__ int thread() const { return threadIdx.x % kWarpgroup; }
  __device__ void await_turn() const { sync_at<2 * kWarpgroup>(kTurnBarrier + index_); }
  __device__ void pass_turn() const { arrive_at<2 * kWarpgroup>(kTurnBarrier + 1 - index_); }

  // Makes Q ready for wgmma, and gives the factor from each row's scores to its logits.
  __device__ void prepare_queries(float (&factor)[2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      factor[half] = a_.scale * kLog2E;
      if constexpr (!std::is_same_v<Operand, T>) factor[half] *= convert_query(half);
    }
    fence_async_proxy();
    if constexpr (!std::is_same_v<Operand, T>) sync_at<kWarpgroup>(kOwnBarrier + index_);
  }

  __device__ float convert_query(int half) {
    constexpr int kOwn = Shared::kHeadDim / 32;
    const auto chunk = [&](int i) -> uint4& {
      return *reinterpret_cast<uint4*>(
          shared_.q + QLayout::offset(lane_row(16 * warp_, half), 4 * i + lane_id() % 4));
    };
    uint4 own[kOwn];
    uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      own[i] = chunk(i);
      for (uint32_t pair : {own[i].x, own[i].y, own[i].z, own[i].w}) {
        largest = larger_magnitudes(largest, pair);
      }
    }
    const float unit = float16_unit(largest);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      chunk(i) = {to_float16(own[i].x, unit), to_float16(own[i].y, unit),
                  to_float16(own[i].z, unit), to_float16(own[i].w, unit)};
    }
    return unit;
  }

  __device__ void issue_scores(Scores& scores, int first_row) {
    const Descriptor q(shared_address(shared_.q) + first_row * 128, QLayout::kPanelBytes);
    const Descriptor k(shared_.tile(0, kv_use_), KvLayout::kPanelBytes);
    begin_wgmma();
    wgmma_transposed<Operand, false>(scores, q.slice(0), k.slice(0));
#pragma unroll
    for (int i = 1; i < Shared::kHeadDim / 16; ++i)
      wgmma_transposed<Operand, true>(scores, q.slice(i), k.slice(i));
    commit_wgmma();
  }

  __device__ void issue_values(Values& values, const Probabilities& probabilities, uint32_t use,
                               int first_panel) {
    constexpr int kPanelBytes = KvLayout::kPanelBytes;
    const Descriptor v(shared_.tile(1, use) + first_panel * kPanelBytes, kPanelBytes);
    issue_product<Operand>(values, probabilities, v);
  }

  __device__ void finish(const Piece& piece, int first_row, int first_tile, Values& values,
                         const Softmax& softmax) {
    if (first_row >= uniform(piece.num_rows)) return;
    float own[kOwnTiles][4];  // without the columns that pad a head to whole panels
    memcpy(own, values, sizeof own);
    const Piece copy = uniform(piece);
    using Own = Result<T, kValueDim, kOwnTiles>;
    const bool part = Own(a_, copy, first_row, first_tile, own, softmax).store();
    if (part) Own::merge_if_last(a_, copy, first_row, first_tile, warp_);
  }

  const AttentionArgs& a_;
  Shared& shared_;
  int warp_, index_;
  int quad_lane_ =
      __shfl_sync(kAllLanes, lane_id() % 4, lane_id());  // or it is read anew each step
  uint32_t piece_use_ = 0, kv_use_ = 0;
};

}  // namespace fd::cuda
