// select_tokens. One kernel writes the scores of a round of tokens to scratch, and one picks.
#include <algorithm>

#include "cuda/attention/sparse/pick.cuh"
#include "cuda/attention/sparse/score.cuh"
#include "cuda/launch.h"
#include "cuda/ops.h"

namespace fd::cuda {
namespace {

constexpr int kUsualIndexHeads = 64, kMostIndexHeads = 128;
constexpr int64_t kMostScoreBytes = 256 << 20;
// The scoring blocks fill the card so many times, which evens out sequences of unequal length.
constexpr int kScoreWaves = 4;

int64_t capacity_of(const FdSelectTokensParams& p) {
  return int64_t{p.sequences.table_width} * p.cache.block_size;
}

// A table that holds no more than top_k keys needs no scores.
int64_t row_ranks_of(const FdSelectTokensParams& p) {
  return capacity_of(p) > p.top_k ? ceil_div(capacity_of(p), kPageRanks) * kPageRanks : 0;
}

int64_t row_bytes_of(const FdSelectTokensParams& p) { return row_ranks_of(p) * sizeof(uint32_t); }

int round_tokens(const FdSelectTokensParams& p) {
  return std::clamp<int64_t>(kMostScoreBytes / std::max<int64_t>(row_bytes_of(p), 1), 1,
                             p.num_tokens);
}

template <typename T, typename Format, int kHeads>
void score(SelectArgs a, const DeviceInfo& device) {
  constexpr int kBytes = sizeof(ScoreShared<T, Format, kHeads>), kThreads = 32 * kScoreWarps;
  const int resident =
      device.num_sms * std::min(kScoreBlocksPerSm, device.shared_bytes_per_sm / (kBytes + 1024));
  a.splits =
      std::clamp(kScoreWaves * resident / a.tokens_in_round, 1, a.capacity / kFewestSplitKeys + 1);
  const int blocks = a.tokens_in_round * a.splits;
  if (use_hopper_kernels(device)) {
    launch<score_kernel<T, Format, kHeads, true>, kBytes>(a.queue, blocks, kThreads, a);
  } else {
    launch<score_kernel<T, Format, kHeads, false>, kBytes>(a.queue, blocks, kThreads, a);
  }
}

template <typename T, typename Format>
void run(SelectArgs a, const DeviceInfo& device) {
  for (; a.first_token < a.num_tokens; a.first_token += round_tokens(a)) {
    a.tokens_in_round = std::min(round_tokens(a), a.num_tokens - a.first_token);
    if (a.row_ranks > 0) {
      a.num_heads <= kUsualIndexHeads ? score<T, Format, kUsualIndexHeads>(a, device)
                                      : score<T, Format, kMostIndexHeads>(a, device);
    }
    launch<pick_kernel>(a.queue, a.tokens_in_round, kPickThreads, a);
  }
}

}  // namespace

int64_t select_tokens_scratch(const FdSelectTokensParams& params) {
  require_supported(params.dtype, params.cache);
  require(params.num_heads <= kMostIndexHeads, "index_q must have at most ", kMostIndexHeads,
          " heads on a GPU, got ", params.num_heads);
  return round_tokens(params) * row_bytes_of(params);
}

void select_tokens(const FdSelectTokensParams& params) {
  check_scratch(params.scratch, select_tokens_scratch(params));
  require_aligned("index_q", params.q);
  require_aligned("scratch", params.scratch.data);
  const DeviceGuard guard(params.queue.device_id);
  const DeviceInfo& device = device_info(params.queue.device_id);
  SelectArgs args{params};
  args.capacity = capacity_of(params);
  args.row_ranks = row_ranks_of(params);
  args.keys_read_once = params.num_tokens <= params.sequences.num_seqs;
  args.ranks = static_cast<uint32_t*>(params.scratch.data);
  args.by_block = Divisor::of(params.cache.block_size);
  args.fault = device.fault;
  with_format(params.dtype, params.cache.format, [&](auto type, auto format) {
    if constexpr (!decltype(format)::kRotated)  // csrc/core refuses those
      run<decltype(type), decltype(format)>(args, device);
  });
}

}  // namespace fd::cuda
