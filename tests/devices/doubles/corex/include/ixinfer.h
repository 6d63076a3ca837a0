// ixInfer's paged attention, with the parameters in the order in which FastDeploy passes them.
#pragma once

#include <cuda_runtime.h>

#pragma GCC visibility push(default)

enum cuinferStatus_t { CUINFER_STATUS_SUCCESS, CUINFER_STATUS_BAD_PARAM = 3 };
using cuinferHandle_t = struct cuinferContext*;

struct PageAttentionWithKVCacheArguments {
  float scale, k_scale, v_scale, softcap;
  int window_left, window_right;
  bool causal, sqrt_alibi, graph, reserved;
  const float* alibi_slopes;
  const void *key, *value;
  void* workspace;
  bool merged_qkv = false;  // releases add members from here on
};

const char* cuinferGetErrorString(cuinferStatus_t status);
cuinferStatus_t cuinferCreate(cuinferHandle_t* handle);
cuinferStatus_t cuinferSetStream(cuinferHandle_t handle, cudaStream_t stream);
cuinferStatus_t cuInferPageAttentionGetWorkspaceV7(int num_seqs, int num_heads, int num_kv_heads,
                                                   int head_dim, int block_size,
                                                   int max_context_len, size_t* bytes);
cuinferStatus_t cuInferPageAttentionV7(cuinferHandle_t handle, void* out, cudaDataType_t out_type,
                                       const void* q, cudaDataType_t q_type, int num_seqs,
                                       int num_heads, int num_kv_heads, int head_dim, int q_stride,
                                       int block_stride, int head_stride, const void* k_cache,
                                       cudaDataType_t k_type, const void* v_cache,
                                       cudaDataType_t v_type, int block_size, int table_width,
                                       int max_context_len, const int32_t* block_table,
                                       const int32_t* seq_lens,
                                       PageAttentionWithKVCacheArguments& options);

#pragma GCC visibility pop
