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
  FD_UINT8 = 3,
  FD_INT32 = 4,
  FD_INT64 = 5,
  FD_FLOAT8_E4M3 = 6,
  FD_INT8 = 7,
  FD_OTHER_DTYPE = 8, /* any that no op takes, so a device never sees it */
} FdDtype;

/* Where an op runs. Work is queued on `stream` and the call returns without waiting for it; the
 * CPU ignores both fields and returns when done. The thread's current device is left unchanged. */
typedef struct FdQueue {
  int32_t device_id;
  void* stream;
} FdQueue;

/* Device memory for one call, from the caller's framework: aligned to 16 bytes, with any contents.
 */
typedef struct FdScratch {
  void* data; /* null if size is 0 */
  int64_t size;
} FdScratch;

/* [num_tokens, heads, head_dim] with a contiguous last axis. Strides count elements. */
typedef struct FdHeads {
  void* data;
  int64_t token_stride;
  int64_t head_stride;
} FdHeads;

/* How a row, the key or value of one token and head, is stored. */
typedef enum FdCacheFormat {
  FD_FORMAT_FP32 = 0,
  FD_FORMAT_FP16 = 1,
  FD_FORMAT_BF16 = 2,
  FD_FORMAT_FP8 = 3, /* E4M3 codes, and a scale for the row (write_cache.h) */
  /* A rotated row as integer codes, and a scale (common/integer_rows.h). */
  FD_FORMAT_INT8 = 4,
  FD_FORMAT_K8V4 = 5, /* 8 bits for keys and 4 for values */
  FD_FORMAT_INT4 = 6,
} FdCacheFormat;

/* [num_blocks, num_kv_heads, block_size] of rows or of scales, no two of which overlap. Strides
 * count bytes and are positive. A row is contiguous. The strides of rows are multiples of 16, or of
 * 8 if a row's bytes are no multiple of 16. */
typedef struct FdPaged {
  void* data;
  int64_t block_stride;
  int64_t head_stride;
  int64_t token_stride;
} FdPaged;

/* One layer's cache. Each tensor has strides of its own. An indexer's keys are a cache too, of one
 * head of 128 columns. Like MLA's it has no V, and its v_head_dim is 128. */
typedef struct FdCache {
  FdPaged k;       /* rows of head_dim values */
  FdPaged v;       /* rows of v_head_dim values; data is null for MLA, whose V is the start of K */
  FdPaged k_scale; /* data is null unless the format has scales */
  FdPaged v_scale; /* the same, and null for MLA */
  FdCacheFormat format;
  FdDtype scale_dtype; /* the model dtype or FD_FLOAT32 */
  int32_t num_blocks;
  int32_t num_kv_heads;
  int32_t block_size; /* a multiple of 16 up to 256 */
  int32_t head_dim;   /* a multiple of 8 from 32 to 256, or 512; 576 for MLA */
  int32_t v_head_dim; /* likewise, and at most head_dim; 512 for MLA */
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
