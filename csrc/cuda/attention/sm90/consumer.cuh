// The warpgroups that multiply.
#pragma once

#include "cuda/attention/common/rotated.cuh"
#include "cuda/attention/sm90/merge.cuh"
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
    Merger<T, kValueDim, 4 * Shared::kConsumers> merger(a_);
    if (index_ == Shared::kConsumers - 1) pass_turn();
    for (;; ++piece_use_) {
      shared_.q_pipe.wait(piece_use_);
      const Piece& piece = shared_.piece(piece_use_);
      const int rows = uniform(piece.num_rows);
      if (rows == 0) break;
      if constexpr (Shared::kHuge) {
        index_ == 0 ? lead(piece) : follow(piece);
      } else {
        const bool together = rows > kWarpgroupRows;
        together || index_ == 0 ? attend(piece, together) : sit_out(piece);
      }
      if (uniform(piece.count) > 1) merger.count(piece, shared_.piece_ids[piece_use_ % 4]);
    }
    if (index_ == 0) await_turn();
    merger.merge_shares(warp_);
  }

 private:
  using T = typename Shared::T;
  using Operand = typename Shared::Operand;
  using QLayout = typename Shared::QLayout;
  static constexpr bool kRotated = Shared::Format::kRotated;
  static constexpr bool kConvertsQueries = kRotated || !std::is_same_v<Operand, T>;
  static constexpr int kStep = Shared::kStep;
  static constexpr int kValueDim = Shared::kValueDim;
  static constexpr int kOwnTiles = kValueDim / (Shared::kHuge ? 16 : 8);
  // Where there are registers to spare, Q stays in them, which spares shared memory its reads.
  static constexpr bool kHoldsQueries =
      !Shared::kQuantized && (Shared::kHeadDim == 96 || Shared::kHeadDim == 128);
  using Scores = float[kStep / 8][4];
  using Probabilities = uint4[kStep / 16];
  using Values = float[kOwnTiles][4];

  // From each row's scores to its logits.
  struct QueryFactor {
    float of_half[2];
    bool allows_by_key;  // Softmax::advance_by_key
  };

  // Calls sum(first key, steps, is last, softmax, values) and stores the result: once, or for each
  // segment of a deterministic piece.
  template <typename Sum>
  __device__ void for_segments(const Piece& piece, int first_row, int first_tile, Sum sum) {
    auto left = uniform(Shared::steps_of(a_, piece));
    Fold folds[2];
    for (int segment = 0; left.count > 0; ++segment) {
      const int key = left.first_key,
                to_boundary = (kSegmentTokens - (key & (kSegmentTokens - 1))) / kStep;
      const int steps = a_.deterministic ? min(left.count, to_boundary) : left.count;
      left.first_key += steps * kStep;
      left.count -= steps;
      Softmax softmax;
      Values values = {};
      sum(key, steps, left.count == 0, softmax, values);
      if (first_row >= uniform(piece.num_rows)) continue;
      if (Shared::kQuantized && !Shared::kMla) rescale(values, {kValueUnit, kValueUnit});

      float own[kOwnTiles][4];  // a copy, or wgmma would have to wait for its registers
      memcpy(own, values, sizeof own);
      if constexpr (kRotated)
        restore_values<T, typename Shared::Format::Value, 1>(a_, own, softmax);
      Piece copy = uniform(piece);
      __builtin_assume(!copy.is_shared_prefix());
      Result<T, kValueDim, kOwnTiles> result(a_, copy, first_row, first_tile, own, softmax);
      int scratch = copy.partial + (copy.index + segment) * copy.partial_stride;
      if (copy.count == 1 && (segment > 0 || left.count > 0)) {
        scratch = a_.schedule.wide_partial + blockIdx.x * a_.schedule.fold_rows;
        result.fold(folds, scratch, segment > 0, left.count > 0);
      }
      copy.count == 1 && left.count == 0 ? result.store_output(Sinks(a_, copy, first_row))
                                         : result.store_partial(scratch);
    }
  }

  // From a step's scores to its probabilities.
  template <typename Scales>
  __device__ void weigh_step(Scores& scores, const QueryFactor& query_factor, const Logits& logits,
                             int key, const Scales& scales, Softmax& softmax,
                             float (&decay)[2]) const {
    decay[0] = decay[1] = 1.f;
    const auto note = [&](const float (&by)[2]) { decay[0] = by[0], decay[1] = by[1]; };
    if constexpr (!Shared::kQuantized) {
      weigh<T>(scores, query_factor.of_half, logits, key, softmax, note);
    } else if (!Shared::kMla &&
               __all_sync(kAllLanes, query_factor.allows_by_key & scales.values_are_scaled() &
                                         logits.plain(key, kStep))) {
      softmax.advance_by_key(scores, scales, note);
      softmax.add(scores);
    } else {
      weigh_codes</*kSeldom=*/true>(scores, query_factor.of_half, logits, key, softmax, scales,
                                    note);
    }
  }

  // Each consumer takes 64 rows. While it computes a step's softmax, the tensor cores finish its
  // previous step's values and then serve another consumer.
  __device__ void attend(const Piece& piece, bool together) {
    const Logits logits(a_, piece, 16 * warp_);
    const QueryFactor query_factor = prepare_queries();
    for_segments(
        piece, 16 * warp_, 0, [&](int key, int steps, bool last, Softmax& softmax, Values& values) {
          Scores scores;
          Probabilities probabilities;
          float decay[2];
          const auto absorb_scores = [&](int step, const auto& scales) {
            shared_.kv_pipes[0].release(kv_use_);
            if (!kHoldsQueries && last && step == steps - 1) shared_.q_pipe.release(piece_use_);
            weigh_step(scores, query_factor, logits, key + step * kStep, scales, softmax, decay);
          };

          shared_.kv_pipes[0].wait(kv_use_);
          issue_scores(scores, 64 * index_);
          const auto first_scales = step_scales();
          wait_for_wgmma<0>(scores);
          absorb_scores(0, first_scales);
          to_operands<Operand>(scores, probabilities);
          for (int step = 1; step < steps; ++step) {
            const uint32_t previous = kv_use_++;
            if (Shared::kTakesTurns && together) await_turn();
            shared_.kv_pipes[0].wait(kv_use_);
            issue_scores(scores, 64 * index_);
            shared_.kv_pipes[1].wait(previous);
            const auto scales = step_scales();
            issue_values(values, probabilities, previous, 0);
            if (Shared::kTakesTurns && together) pass_turn();
            wait_for_wgmma<1>(scores);
            absorb_scores(step, scales);
            // This wait has ended already. It is a branch, which stops ptxas from moving the next
            // one up before the softmax.
            pin(scores);
            shared_.kv_pipes[1].wait(previous);
            wait_for_wgmma<0>(values);
            shared_.kv_pipes[1].release(previous);
            to_operands<Operand>(scores, probabilities);
            rescale_if_needed(values, decay);
          }
          shared_.kv_pipes[1].wait(kv_use_);
          issue_values(values, probabilities, kv_use_, 0);
          wait_for_wgmma<0>(values);
          shared_.kv_pipes[1].release(kv_use_++);
        });
  }

  // A piece of up to 64 rows needs one consumer. The others only hand the buffers back.
  __device__ void sit_out(const Piece& piece) {
    shared_.q_pipe.release(piece_use_);
    for (int steps = uniform(Shared::steps_of(a_, piece).count); steps > 0; --steps, ++kv_use_) {
      for (auto& pipe : shared_.kv_pipes) {
        pipe.wait(kv_use_);
        pipe.release(kv_use_);
      }
    }
  }

  // A huge head's 512 columns of V fill both consumers' registers, so they share 64 rows. The first
  // computes the probabilities and hands them to the second.
  __device__ void lead(const Piece& piece) {
    const Logits logits(a_, piece, 16 * warp_);
    const QueryFactor query_factor = prepare_queries();
    for_segments(
        piece, 16 * warp_, 0, [&](int key, int steps, bool last, Softmax& softmax, Values& values) {
          for (int step = 0; step < steps; ++step) {
            Scores scores;
            shared_.kv_pipes[0].wait(kv_use_);
            if (Shared::kCopiedByLanes) fence_async_proxy();
            issue_scores(scores, 0);
            const auto scales = step_scales();
            wait_for_wgmma<0>(scores);
            if (!Shared::kMla) shared_.kv_pipes[0].release(kv_use_);
            if (last && step == steps - 1) shared_.q_pipe.release(piece_use_);
            float decay[2];
            weigh_step(scores, query_factor, logits, key + step * kStep, scales, softmax, decay);
            Probabilities probabilities;
            to_operands<Operand>(scores, probabilities);
            await_turn();
            auto& handover = shared_.handover;
            handover.top[thread() / 4] = {softmax.top[0], softmax.top[1]};
            if (step == steps - 1)
              handover.sum[thread() / 4] = {quad_sum(softmax.sum[0]), quad_sum(softmax.sum[1])};
#pragma unroll
            for (int k = 0; k < kStep / 16; ++k)
              handover.probabilities[k][thread()] = probabilities[k];
            pass_turn();
            if (!Shared::kMla) value_pipe().wait(kv_use_);
            add_own_values(values, decay, probabilities);
          }
        });
  }

  __device__ void follow(const Piece& piece) {
    shared_.q_pipe.release(piece_use_);
    for_segments(piece, 16 * (warp_ % 4), kOwnTiles,
                 [&](int, int steps, bool, Softmax& softmax, Values& values) {
                   for (int step = 0; step < steps; ++step) {
                     value_pipe().wait(kv_use_);
                     if (Shared::kCopiedByLanes) fence_async_proxy();
                     await_turn();
                     const auto& handover = shared_.handover;
                     const float2 top = handover.top[thread() / 4];
                     const float2 sum = step == steps - 1 && quad_lane_ == 0
                                            ? handover.sum[thread() / 4]
                                            : float2{};
                     Probabilities probabilities;
#pragma unroll
                     for (int k = 0; k < kStep / 16; ++k)
                       probabilities[k] = handover.probabilities[k][thread()];
                     pass_turn();
                     const float decay[2] = {fast_exp2(softmax.top[0] - top.x),
                                             fast_exp2(softmax.top[1] - top.y)};
                     softmax = {{top.x, top.y}, {sum.x, sum.y}};
                     add_own_values(values, decay, probabilities);
                   }
                 });
  }

  __device__ auto& value_pipe() { return shared_.kv_pipes[!Shared::kMla]; }

  __device__ void add_own_values(Values& values, const float (&decay)[2],
                                 const Probabilities& probabilities) {
    rescale_if_needed(values, decay);
    issue_values(values, probabilities, kv_use_, index_ * kOwnTiles / 8);
    wait_for_wgmma<0>(values);
    value_pipe().release(kv_use_++);
  }

  __device__ static void rescale_if_needed(Values& values, const float (&decay)[2]) {
    if (!__all_sync(kAllLanes, decay[0] == 1.f && decay[1] == 1.f)) rescale(values, decay);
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
  __device__ void pass_turn() const {
    arrive_at<2 * kWarpgroup>(kTurnBarrier + (index_ + 1 == Shared::kConsumers ? 0 : index_ + 1));
  }

  // Makes Q ready for wgmma.
  __device__ QueryFactor prepare_queries() {
    float factor[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      factor[half] = Shared::kQuantized ? 1.f : a_.scale * kLog2E;  // or it is in K's scales
      if constexpr (kConvertsQueries) factor[half] = convert_query(half);
    }
    fence_async_proxy();
    if constexpr (kConvertsQueries) sync_at<kWarpgroup>(kOwnBarrier + index_);
    if constexpr (kHoldsQueries) {
#pragma unroll
      for (int i = 0; i < Shared::kHeadDim / 16; ++i) {
        held_[i] =
            load_matrices(shared_address(shared_.q) +
                          QLayout::offset(16 * warp_ + lane_id() % 16, 2 * i + lane_id() / 16));
      }
      __syncwarp();
      shared_.q_pipe.release(piece_use_);
    }
    const bool by_key = !a_.deterministic && factor[0] == 1.f && factor[1] == 1.f;
    return {{factor[0], factor[1]}, by_key};
  }

  __device__ float convert_query(int half) {
    constexpr int kOwn = Shared::kHeadDim / 32;
    const auto chunk = [&](int i) -> uint4& {
      return *reinterpret_cast<uint4*>(
          shared_.q + QLayout::offset(lane_row(16 * warp_, half), 4 * i + lane_id() % 4));
    };
    uint32_t pairs[4 * kOwn];
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const uint4 eight = chunk(i);
      memcpy(pairs + 4 * i, &eight, sizeof eight);
    }
    // The softmax is faster for rows without a unit.
    float unit;
    if constexpr (kRotated) {
      unit = rotate_query<T, 8, /*kAcross=*/false>(a_, pairs);
    } else {
      unit = convert_to_float16(pairs);
    }
#pragma unroll
    for (int i = 0; i < kOwn; ++i)
      chunk(i) = {pairs[4 * i], pairs[4 * i + 1], pairs[4 * i + 2], pairs[4 * i + 3]};
    return unit;
  }

  __device__ void issue_scores(Scores& scores, int first_row) {
    const auto q =
        Descriptor(shared_address(shared_.q) + first_row * 128, QLayout::kPanelBytes).anew(kv_use_);
    const Descriptor k(shared_address(shared_.tile(false, kv_use_)), Shared::kPanelBytes);
    begin_wgmma();
    const auto multiply = [&](int i, auto add) {
      if constexpr (kHoldsQueries) {
        wgmma<Operand, 0, kStep / 8, /*kTransposed=*/true, decltype(add)::value>(scores, held_[i],
                                                                                 k.slice(i));
      } else {
        wgmma_transposed<Operand, decltype(add)::value>(scores, q.slice(i), k.slice(i));
      }
    };
    multiply(0, std::false_type{});
#pragma unroll
    for (int i = 1; i < Shared::kHeadDim / 16; ++i) multiply(i, std::true_type{});
    commit_wgmma();
  }

  __device__ void issue_values(Values& values, const Probabilities& probabilities, uint32_t use,
                               int first_panel) {
    constexpr int kPanelBytes = Shared::kPanelBytes;
    const Descriptor v(shared_address(shared_.tile(true, use)) + first_panel * kPanelBytes,
                       kPanelBytes);
    issue_product<Operand>(values, probabilities, v);
  }

  const AttentionArgs& a_;
  Shared& shared_;
  int warp_, index_;
  int quad_lane_ =
      __shfl_sync(kAllLanes, lane_id() % 4, lane_id());  // or it is read anew each step
  uint4 held_[kHoldsQueries ? Shared::kHeadDim / 16 : 1];
  uint32_t piece_use_ = 0, kv_use_ = 0;
};

}  // namespace fd::cuda
