// select_tokens and sparse_attention.
#include <cmath>

#include "common/error.h"
#include "core/cache.h"
#include "core/ops.h"
#include "core/sequences.h"

namespace fd::core {
namespace {

// A cache of one head without V, as floats or FP8.
FdCache checked_keys(const CacheArgs& args, const Tensor& q, int32_t head_dim) {
  require(args.format <= 1 + FD_FORMAT_FP8 && args.k.dtype != FD_INT8, args.k.name,
          " must hold floats or block_wise_fp8: sparse attention serves no other cache_format");
  require_shape(args.k,
                {{"num_blocks"}, {"num_kv_heads", 1}, {"block_size"}, {"head_dim", head_dim}});
  return checked_cache(args, q);
}

template <typename Params>
void add_queries(const Tensor& q, Params& params) {
  params.q =
      checked_heads(q, q, {"num_tokens"}, {"num_heads"}, {"head_dim", params.cache.head_dim});
  params.dtype = q.dtype;
  params.num_tokens = q.shape[0];
  params.num_heads = q.shape[1];
}

void add_weights(const Tensor& weights, FdSelectTokensParams& params) {
  require_shape(weights, {{"num_tokens", params.num_tokens}, {"num_heads", params.num_heads}});
  if (params.dtype == FD_FLOAT32) require_dtype(weights, {FD_FLOAT32});
  require_dtype(weights, {params.dtype, FD_FLOAT32});
  require_contiguous_rows(weights);
  params.weights = weights.data;
  params.weights_stride = weights.strides[0];
  params.weights_dtype = weights.dtype;
}

void add_slots(const Tensor& slots, FdSparseAttentionParams& params) {
  require_shape(slots, {{"num_tokens", params.num_tokens}, {"top_k"}});
  require_dtype(slots, {FD_INT32});
  require(slots.shape[1] > 0, "slots must have at least one column, got 0");
  require_contiguous_rows(slots);
  params.slots = static_cast<const int32_t*>(slots.data);
  params.slots_stride = slots.strides[0];
  params.top_k = slots.shape[1];
}

// `ask` is the device's function that sizes it.
template <typename Params>
FdScratch allocate_scratch(FdStatus (*ask)(const Params*, int64_t*), const Params& params,
                           const Device& device, Caller& caller) {
  int64_t bytes = 0;
  device.check(ask(&params, &bytes));
  return {bytes > 0 ? caller.allocate(Result::kScratch, {bytes}, FD_UINT8) : nullptr, bytes};
}

}  // namespace

Launch select_tokens(const SelectTokensArgs& args, Caller& caller) {
  const Tensor &q = args.index_q, &cache = args.cache.k;
  FdSelectTokensParams params{};
  params.cache = checked_keys(args.cache, q, kIndexHeadDim);
  require(cache.shape[0] * cache.shape[2] <= INT32_MAX,
          "index_cache must have fewer than 2^31 slots, got ", cache.shape[0], " blocks of ",
          cache.shape[2]);
  add_queries(q, params);
  add_weights(args.weights, params);
  params.cu_seqlens_q = checked_query_offsets(args.cu_seqlens_q, q, args.seq_lens);
  params.sequences = checked_sequences(args.block_table, args.seq_lens, params.cache.block_size);
  require(args.top_k > 0, "top_k must be positive, got ", args.top_k);
  params.top_k = args.top_k;
  params.deterministic = args.deterministic;
  require_place(cache, {&q, &args.weights, &args.block_table, &args.seq_lens, &args.cu_seqlens_q});

  Launch launch;
  params.queue = open_queue(cache.place, caller, launch);
  const FdDeviceApi& api = launch.device->api();
  require(api.select_tokens, "index_cache is on ", cache.place, ", which has no select_tokens");
  params.slots = static_cast<int32_t*>(
      caller.allocate(Result::kSlots, {params.num_tokens, params.top_k}, FD_INT32));
  if (params.num_tokens == 0) return launch;
  params.scratch = allocate_scratch(api.select_tokens_scratch, params, *launch.device, caller);
  launch.select = params;
  return launch;
}

Launch sparse_attention(const SparseAttentionArgs& args, Caller& caller) {
  const Tensor& cache = args.cache.k;
  FdSparseAttentionParams params{};
  params.cache = checked_keys(args.cache, args.q, kMlaHeadDim);
  add_queries(args.q, params);
  add_slots(args.slots, params);
  require(args.v_head_dim == kMlaValueDim, "v_head_dim must be 512 for MLA, got ", args.v_head_dim);
  require(std::isfinite(args.scale) && args.scale > 0, "scale must be positive and finite, got ",
          args.scale);
  params.scale = args.scale;
  params.deterministic = args.deterministic;
  require_place(cache, {&args.q, &args.slots});

  Launch launch;
  params.queue = open_queue(cache.place, caller, launch);
  const FdDeviceApi& api = launch.device->api();
  require(api.sparse_attention, "k_cache is on ", cache.place, ", which has no sparse_attention");
  const int64_t tokens = params.num_tokens, heads = params.num_heads, dim = kMlaValueDim;
  params.out = {caller.allocate(Result::kOut, {tokens, heads, dim}, params.dtype), heads * dim,
                dim};
  if (args.return_lse) {
    params.lse = static_cast<float*>(caller.allocate(Result::kLse, {tokens, heads}, FD_FLOAT32));
  }
  if (tokens == 0) return launch;
  params.scratch = allocate_scratch(api.sparse_attention_scratch, params, *launch.device, caller);
  launch.sparse = params;
  return launch;
}

}  // namespace fd::core
