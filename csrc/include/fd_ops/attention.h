/* Attention of new tokens over a paged cache. */
#ifndef FD_OPS_ATTENTION_H_
#define FD_OPS_ATTENTION_H_

#include "fd_ops/types.h"

/* A sequence's queries are its last tokens: query i of n is at position seq_len - n + i. A query
 * that sees no key gets output 0 and LSE -inf. */
typedef struct FdAttentionParams {
  FdQueue queue;
  FdCache cache;
  FdSequences sequences;
  /* [num_seqs + 1], rising from 0 to at most num_tokens; later tokens are padding and see no key.
   * Null means one query per sequence. */
  const int32_t* cu_seqlens_q;

  FdDtype dtype; /* of q and out */
  int32_t num_tokens;
  int32_t num_heads;  /* a multiple of cache.num_kv_heads */
  int32_t v_head_dim; /* cache.head_dim, or 512 for MLA */
  FdHeads q;
  FdHeads out;
  float* lse; /* [num_tokens, num_heads], natural logarithm; may be null */

  /* Logits: scale, then softcap, then ALiBi on |query position - key position|, then the mask. */
  float scale;               /* positive */
  float softcap;             /* 0 is off */
  const float* alibi_slopes; /* [num_heads]; may be null */
  int32_t use_sqrt_alibi;
  int32_t causal;
  int32_t window_left;  /* -1 is unbounded */
  int32_t window_right; /* -1 is unbounded; 0 whenever causal is set */
  /* [num_tokens]; may be null. Bit j shows the sequence's j-th new token, of at most 64, and older
   * tokens are always seen. It replaces the causal mask: with it causal is 0, both windows are -1
   * and there is no ALiBi. */
  const int64_t* tree_mask;

  int32_t deterministic; /* a token's bits depend on nothing but its query and its keys */

  /* Schedule and scratch: plan_bytes or more, aligned to 16 bytes, with any contents before
   * plan_attention fills it. */
  void* plan;
  int64_t plan_size;
} FdAttentionParams;

#endif /* FD_OPS_ATTENTION_H_ */
