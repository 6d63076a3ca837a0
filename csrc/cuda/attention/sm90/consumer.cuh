// The warpgroups that multiply.
#pragma once

#include "cuda/attention/sm90/merge.cuh"
#include "cuda/attention/sm90/queries.cuh"
#include "cuda/attention/sm90/softmax.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace fd::cuda {

template <typename Shared>
class Consumer {
 public:
  __device__ Consumer(const AttentionArgs& a, Shared& shared)
      : a_(a), shared_(shared), warp_(warp_id() - kLoadingWarps), index_(warp_ / 4) {}

  // As a call, it would have ptxas wait for each wgmma.
  __device__ __forceinline__ void run() {
    const Merger<Shared> merger(a_);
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
      if (uniform(piece.count) > 1) merger.count(piece);
    }
    if (index_ == 0) await_turn();
    merger.merge_shares(shared_.cuts, warp_);
  }

 private:
  using T = typename Shared::T;
  using Operand = typename Shared::Operand;
  using QLayout = typename Shared::QLayout;
  static constexpr bool kRotated = Shared::Format::kRotated;
  static constexpr bool kConvertsQueries = kRotated || !std::is_same_v<Operand, T>;
  static constexpr int kStep = Shared::kStep, kSlices = Shared::kHeadDim / 16;
  static constexpr int kValueDim = Shared::kValueDim;
  static constexpr int kOwnTiles = kValueDim / (Shared::kHuge ? 16 : 8);
  // Where there are registers to spare, Q stays in them, which spares shared memory its reads.
  static constexpr bool kHoldsQueries = Shared::kWidensInTile
                                            ? Shared::kHeadDim <= 96
                                            : Shared::kHeadDim == 96 || Shared::kHeadDim == 128;
  using Scores = float[kStep / 8][4];
  using Probabilities = uint4[kStep / 16];
  using Values = float[kOwnTiles][4];

  using Step = StepSoftmax<Operand, kStep / 8, kOwnTiles>;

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
      constexpr float kUnit = Shared::kQuantized && !Shared::kMla ? kValueUnit : 1.f;
      if (kUnit != 1.f && !kRotated) rescale(values, {kUnit, kUnit});

      float own[kOwnTiles][4];  // a copy, or wgmma would have to wait for its registers
      memcpy(own, values, sizeof own);
      if constexpr (kRotated)
        restore_rows<T, Shared::Format::kStoredValueBits>(a_, own, softmax, kUnit);
      Piece copy = uniform(piece);
      __builtin_assume(!copy.is_shared_prefix());
      Result<T, kValueDim, kOwnTiles> result(a_, copy, first_row, first_tile, own, softmax);
      if (copy.count > 1) {
        const int scratch = copy.partial + (copy.index + segment) * copy.partial_stride;
        with_part_type<Shared>(a_, copy, [&](auto element) {
          result.template store_partial<decltype(element)>(scratch);
        });
        continue;
      }
      if (segment > 0 || left.count > 0) {
        // The shuffle keeps these addresses from being worked out, and spilled, before the loop.
        const int scratch = a_.schedule.wide[Shared::Format::kWidened].partial +
                            uniform(blockIdx.x) * a_.schedule.fold_rows;
        result.fold(folds, scratch, segment > 0, left.count > 0);
      }
      if (left.count == 0) result.store_output(Sinks(a_, copy, first_row));
    }
  }

  // Each consumer takes 64 rows. In its turn it issues a step's values and the next step's scores.
  // The tensor cores then serve another, while it computes the softmax.
  __device__ void attend(const Piece& piece, bool together) {
    const Logits logits(a_, piece, 16 * warp_);
    const Rows rows = prepare_queries(piece);
    auto &k_pipe = shared_.kv_pipes[0], &v_pipe = shared_.kv_pipes[1];
    const auto sum = [&](int key, int steps, bool last, Softmax& softmax, Values& values) {
      for (int step = 0; step < steps; ++step, ++kv_use_) {
        Scores scores;
        await_tile(k_pipe);
        issue_scores(scores, 64 * index_);
        if (together && step > 0) pass_turn();
        const auto scales = step_scales();
        wait_for_wgmma(scores);
        pin(values);
        k_pipe.release(kv_use_);
        if (step > 0) v_pipe.release(kv_use_ - 1);
        if (!kHoldsQueries && last && step == steps - 1) shared_.q_pipe.release(piece_use_);
        Probabilities probabilities;
        Step(scores, rows, step == 0, softmax, values, probabilities)
            .weigh(logits, key + step * kStep, scales);
        if (together) await_turn();
        await_tile(v_pipe);
        issue_values(values, probabilities, 0);
      }
      if (together) pass_turn();
      wait_for_wgmma(values);
      v_pipe.release(kv_use_ - 1);
    };
    for_segments(piece, 16 * warp_, 0, sum);
  }

  // A piece of up to 64 rows needs one consumer. The others hand the buffers back.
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
    const Rows rows = prepare_queries(piece);
    const auto sum = [&](int key, int steps, bool last, Softmax& softmax, Values& values) {
      for (int step = 0; step < steps; ++step) {
        Scores scores;
        await_tile(shared_.kv_pipes[0]);
        issue_scores(scores, 0);
        const auto scales = step_scales();
        wait_for_wgmma(scores);
        if (!Shared::kMla) shared_.kv_pipes[0].release(kv_use_);
        if (last && step == steps - 1) shared_.q_pipe.release(piece_use_);
        Probabilities probabilities;
        Step(scores, rows, step == 0, softmax, values, probabilities)
            .weigh(logits, key + step * kStep, scales);
        await_turn();
        shared_.handover.put(probabilities, softmax, step == steps - 1);
        pass_turn();
        if (!Shared::kMla) await_tile(value_pipe());
        add_own_values(values, probabilities);
      }
    };
    for_segments(piece, 16 * warp_, 0, sum);
  }

  __device__ void follow(const Piece& piece) {
    shared_.q_pipe.release(piece_use_);
    const auto sum = [&](int, int steps, bool, Softmax& softmax, Values& values) {
      for (int step = 0; step < steps; ++step) {
        await_tile(value_pipe());
        Probabilities probabilities;
        await_turn();
        const Softmax next =
            shared_.handover.get(probabilities, step == steps - 1 && quad_lane_ == 0);
        pass_turn();
        const float decay[2] = {fast_exp2(softmax.top[0] - next.top[0]),
                                fast_exp2(softmax.top[1] - next.top[1])};
        softmax = next;
        if (!__all_sync(kAllLanes, decay[0] == 1.f && decay[1] == 1.f)) rescale(values, decay);
        add_own_values(values, probabilities);
      }
    };
    for_segments(piece, 16 * (warp_ % 4), kOwnTiles, sum);
  }

  __device__ void await_tile(Pipe<Shared::kSlots>& pipe) const {
    pipe.wait(kv_use_);
    if (Shared::copied_by_lanes(a_)) fence_async_proxy();
  }

  __device__ auto& value_pipe() { return shared_.kv_pipes[!Shared::kMla]; }

  __device__ void add_own_values(Values& values, const Probabilities& probabilities) {
    issue_values(values, probabilities, index_ * kOwnTiles / 8);
    wait_for_wgmma(values);
    value_pipe().release(kv_use_++);
  }

  __device__ auto step_scales() {
    if constexpr (Shared::kQuantized) {
      return LaneScales<kStep, Shared::kMla>(shared_.scales(kv_use_), quad_lane_);
    } else {
      return NoScales{};
    }
  }

  __device__ void await_turn() const { sync_at<2 * kWarpgroup>(kTurnBarrier + index_); }
  __device__ void pass_turn() const {
    arrive_at<2 * kWarpgroup>(kTurnBarrier + (index_ + 1 == Shared::kConsumers ? 0 : index_ + 1));
  }

  // Makes Q ready for wgmma.
  __device__ Rows prepare_queries(const Piece& piece) {
    const float scale = Shared::kQuantized ? 1.f : a_.scale * kLog2E;  // or it is in K's scales
    float factor[2] = {scale, scale};
    const bool converts = kConvertsQueries && !Shared::has_bfloat16_keys(a_);
    SharedQueries<Shared> queries(shared_, 16 * warp_);
    if constexpr (kHoldsQueries) {
#pragma unroll
      for (int i = 0; i < kSlices; ++i) held_.set(i, queries.get(i));
      __syncwarp();
      shared_.q_pipe.release(piece_use_);
      if (converts) convert_queries<Shared>(a_, held_, factor);
    } else {
      if (converts) convert_queries<Shared>(a_, queries, factor);
      fence_async_proxy();
      if (converts) sync_at<kWarpgroup>(kOwnBarrier + index_);
    }
    const bool few = uniform(piece.num_rows) <= 16 * warp_ + 8;
    const bool ones = __all_sync(kAllLanes, factor[0] == 1.f && factor[1] == 1.f);
    return {{factor[0], factor[1]}, few, ones && !few && !a_.deterministic};
  }

  __device__ void issue_scores(Scores& scores, int first_row) {
    Shared::has_bfloat16_keys(a_) ? issue_scores_as<bf16>(scores, first_row)
                                  : issue_scores_as<Operand>(scores, first_row);
  }

  template <typename Type>
  __device__ void issue_scores_as(Scores& scores, int first_row) {
    const auto q =
        Descriptor(shared_address(shared_.q) + first_row * 128, QLayout::kPanelBytes).anew(kv_use_);
    const Descriptor k(shared_address(shared_.tile(false, kv_use_)), Shared::kPanelBytes);
    begin_wgmma();
    const auto multiply = [&](int i, auto add) {
      if constexpr (kHoldsQueries) {
        wgmma<Type, 0, kStep / 8, /*kTransposed=*/true, decltype(add)::value>(scores, held_.get(i),
                                                                              k.slice(i));
      } else {
        wgmma_transposed<Type, decltype(add)::value>(scores, q.slice(i), k.slice(i));
      }
    };
    multiply(0, std::false_type{});
#pragma unroll
    for (int i = 1; i < kSlices; ++i) multiply(i, std::true_type{});
    commit_wgmma();
  }

  __device__ void issue_values(Values& values, const Probabilities& probabilities,
                               int first_panel) {
    constexpr int kPanelBytes = Shared::kPanelBytes;
    const Descriptor v(shared_address(shared_.tile(true, kv_use_)) + first_panel * kPanelBytes,
                       kPanelBytes);
    issue_product<Operand>(values, probabilities, v);
  }

  const AttentionArgs& a_;
  Shared& shared_;
  int warp_, index_;
  int quad_lane_ =
      __shfl_sync(kAllLanes, lane_id() % 4, lane_id());  // or it is read anew each step
  HeldQueries<kHoldsQueries ? kSlices : 1> held_;
  uint32_t piece_use_ = 0, kv_use_ = 0;
};

}  // namespace fd::cuda
