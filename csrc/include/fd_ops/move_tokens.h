/* Copies of cached tokens to other slots, such as a draft tree's accepted path into place. */
#ifndef FD_OPS_MOVE_TOKENS_H_
#define FD_OPS_MOVE_TOKENS_H_

#include "fd_ops/types.h"

/* In every layer, the keys, values and scales at source_slots[i] go to target_slots[i], bit for
 * bit. Every source is read before any target is written, so the two may overlap in any way. No
 * slot is the target of two moves. A move with -1 on either side is padding. */
typedef struct FdMoveTokensParams {
  FdQueue queue;
  /* [num_layers] in ordinary host memory, not used after the call returns. There is at least one,
   * and they differ in their addresses and strides alone. */
  const FdCache* layers;
  int32_t num_layers;

  int32_t num_moves;
  const void* source_slots; /* [num_moves], block * block_size + offset */
  const void* target_slots;
  FdDtype slots_dtype; /* FD_INT32 or FD_INT64 */
} FdMoveTokensParams;

#endif /* FD_OPS_MOVE_TOKENS_H_ */
