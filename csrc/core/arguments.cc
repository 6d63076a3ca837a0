// The order in which the ops take their tensors and options. Saved Paddle models depend on it.
#include "core/ops.h"

namespace fd::core {
namespace {

CacheArgs read_cache(Caller& caller) {
  return {caller.required("k_cache"), caller.optional("v_cache"), caller.optional("k_scale"),
          caller.optional("v_scale")};
}

}  // namespace

WriteCacheArgs read_write_cache_args(Caller& caller, bool interleaved) {
  return {caller.required("k"),       caller.optional("v"), read_cache(caller),
          caller.required("slots"),   caller.optional("q"), caller.optional("positions"),
          caller.optional("cos_sin"), interleaved};
}

AttentionOptions unpack_options(const Reals& reals, const Integers& integers) {
  const auto [scale, softcap] = reals;
  const auto [causal, left, right, use_sqrt_alibi, v_head_dim, deterministic] = integers;
  return {scale,      softcap,           causal != 0, left, right, use_sqrt_alibi != 0,
          v_head_dim, deterministic != 0};
}

AttentionArgs read_attention_args(Caller& caller, const AttentionOptions& options) {
  return {caller.required("q"),
          read_cache(caller),
          caller.required("block_table"),
          caller.required("seq_lens"),
          caller.optional("cu_seqlens_q"),
          caller.optional("alibi_slopes"),
          caller.optional("tree_mask"),
          options};
}

}  // namespace fd::core
