/* Types that every op of the C ABI shares. */
#ifndef FD_OPS_TYPES_H_
#define FD_OPS_TYPES_H_

#include <stdint.h>

/* Anything but FD_OK leaves a message in the calling thread's FdDeviceApi::last_error. */
typedef enum FdStatus {
  FD_OK = 0,
  FD_INVALID_ARGUMENT = 1, /* the caller's mistake, or something this device cannot do */
  FD_OUT_OF_MEMORY = 2,
  FD_DEVICE_ERROR = 3, /* the driver or the operating system refused */
} FdStatus;

typedef enum FdDtype {
  FD_FLOAT32 = 0,
  FD_FLOAT16 = 1,
  FD_BFLOAT16 = 2,
  FD_UINT8 = 3, /* in a cache: FP8 E4M3 codes */
  FD_INT32 = 4,
  FD_INT64 = 5,
} FdDtype;

/* Where an op runs. Work is queued on `stream` and the call returns without waiting for it; the
 * CPU ignores both fields and returns when done. The thread's current device is left unchanged. */
typedef struct FdQueue {
  int32_t device_id;
  void* stream;
} FdQueue;

/* [num_tokens, heads, head_dim] with a contiguous last axis. Strides count elements. */
typedef struct FdHeads {
  void* data;
  int64_t token_stride;
  int64_t head_stride;
} FdHeads;

/* One layer's cache. Every tensor is contiguous. */
typedef struct FdCache {
  void* k;       /* [num_blocks, num_kv_heads, block_size, head_dim] */
  void* v;       /* like k; null for MLA, whose V is the first v_head_dim columns of K */
  void* k_scale; /* [num_blocks, num_kv_heads, block_size]; null unless dtype is FD_UINT8 */
  void* v_scale; /* like k_scale; null for MLA */
  FdDtype dtype;
  FdDtype scale_dtype; /* the model dtype or FD_FLOAT32 */
  int32_t num_blocks;
  int32_t num_kv_heads;
  int32_t block_size; /* a power of two from 16 to 256 */
  int32_t head_dim;   /* 64, 96, 128 or 256; 576 for MLA */
} FdCache;

/* Which blocks hold each sequence. Only entries whose tokens are read need to be valid ids. */
typedef struct FdSequences {
  const int32_t* block_table; /* [num_seqs, table_width], rows table_stride apart */
  const int32_t* seq_lens;    /* [num_seqs], new tokens included */
  int64_t table_stride;
  int32_t table_width;
  int32_t num_seqs;
} FdSequences;

#endif /* FD_OPS_TYPES_H_ */
