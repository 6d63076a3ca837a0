// Computes what the vendor's kernel computes, and refuses whatever that one might trip over.
#include <cuda_fp16.h>
#include <ixinfer.h>

#include <vector>

#include "card.h"

struct cuinferContext {
  bool has_stream = false;
};

namespace {

cuinferStatus_t status(bool valid) {
  return valid ? CUINFER_STATUS_SUCCESS : CUINFER_STATUS_BAD_PARAM;
}

size_t workspace_bytes(int num_seqs, int num_heads, int max_context_len) {
  return size_t(num_seqs) * num_heads * max_context_len;
}

// It must come filled with 0xff, and is left otherwise.
bool use_workspace(void* workspace, size_t bytes) {
  char* begin = static_cast<char*>(workspace);
  if (!card::holds(begin, bytes) || size_t(std::count(begin, begin + bytes, '\xff')) != bytes)
    return false;
  std::fill_n(begin, bytes, 0);
  return true;
}

struct Head {
  cudaDataType_t type;
  uint16_t* bits;

  Head(cudaDataType_t type, const void* data, int64_t offset)
      : type(type), bits(static_cast<uint16_t*>(const_cast<void*>(data)) + offset) {}
  double get(int i) const {
    return type == CUDA_R_16F ? __half2float(__ushort_as_half(bits[i]))
                              : __uint_as_float(uint32_t{bits[i]} << 16);
  }
  void set(int i, float x) const {
    bits[i] = type == CUDA_R_16F ? __half_as_ushort(__float2half_rn(x))
                                 : (__float_as_uint(x) + 0x8000) >> 16;
  }
};

// keys[i] and values[i] lie i tokens before the query.
void attend(Head out, Head q, const std::vector<Head>& keys, const std::vector<Head>& values,
            int head_dim, double slope, const PageAttentionWithKVCacheArguments& options) {
  std::vector<double> logits, sums(head_dim);
  for (const Head& key : keys) {
    double product = 0, distance = logits.size();
    for (int i = 0; i < head_dim; ++i) product += q.get(i) * key.get(i);
    logits.push_back(product * options.scale -
                     slope * (options.sqrt_alibi ? sqrt(distance) : distance));
  }
  double largest = *std::max_element(logits.begin(), logits.end()), total = 0;
  for (size_t j = 0; j < keys.size(); ++j) {
    const double weight = exp(logits[j] - largest);
    total += weight;
    for (int i = 0; i < head_dim; ++i) sums[i] += weight * values[j].get(i);
  }
  for (int i = 0; i < head_dim; ++i) out.set(i, sums[i] / total);
}

}  // namespace

const char* cuinferGetErrorString(cuinferStatus_t) { return "CUINFER_STATUS_BAD_PARAM"; }

cuinferStatus_t cuinferCreate(cuinferHandle_t* handle) {
  if (card::refuses(__func__)) return CUINFER_STATUS_BAD_PARAM;
  *handle = new cuinferContext;
  return CUINFER_STATUS_SUCCESS;
}

cuinferStatus_t cuinferSetStream(cuinferHandle_t handle, cudaStream_t) {
  return status(!card::refuses(__func__) && handle && (handle->has_stream = true));
}

cuinferStatus_t cuInferPageAttentionGetWorkspaceV7(int num_seqs, int num_heads, int num_kv_heads,
                                                   int head_dim, int block_size,
                                                   int max_context_len, size_t* bytes) {
  *bytes = workspace_bytes(num_seqs, num_heads, max_context_len);
  return status(!card::refuses(__func__) && num_heads % num_kv_heads == 0 && head_dim % 32 == 0 &&
                block_size == 16);
}

cuinferStatus_t cuInferPageAttentionV7(cuinferHandle_t handle, void* out, cudaDataType_t type,
                                       const void* q, cudaDataType_t q_type, int num_seqs,
                                       int num_heads, int num_kv_heads, int head_dim, int q_stride,
                                       int block_stride, int head_stride, const void* k_cache,
                                       cudaDataType_t k_type, const void* v_cache,
                                       cudaDataType_t v_type, int block_size, int table_width,
                                       int max_context_len, const int32_t* block_table,
                                       const int32_t* seq_lens,
                                       PageAttentionWithKVCacheArguments& options) {
  const bool plain = options.k_scale == 1 && options.v_scale == 1 && options.softcap == 0 &&
                     !options.reserved && !options.key && !options.value && !options.merged_qkv;
  if (card::refuses(__func__) || !handle || !handle->has_stream || !plain || block_size != 16 ||
      q_type != type || k_type != type || v_type != type ||
      !use_workspace(options.workspace, workspace_bytes(num_seqs, num_heads, max_context_len))) {
    return CUINFER_STATUS_BAD_PARAM;
  }
  for (int64_t seq = 0; seq < num_seqs; ++seq) {
    const int length = seq_lens[seq];
    if (length < 1 || length > std::min(max_context_len, table_width * block_size))
      return CUINFER_STATUS_BAD_PARAM;
    const int first = options.window_left < 0 ? 0 : std::max(0, length - 1 - options.window_left);
    for (int head = 0; head < num_heads; ++head) {
      std::vector<Head> keys, values;
      for (int key = length - 1; key >= first; --key) {
        const int64_t at =
            int64_t{block_table[seq * table_width + key / block_size]} * block_stride +
            head / (num_heads / num_kv_heads) * head_stride + key % block_size * head_dim;
        keys.emplace_back(type, k_cache, at);
        values.emplace_back(type, v_cache, at);
        if (card::range_of(keys.back().bits).base != card::range_of(k_cache).base)
          return CUINFER_STATUS_BAD_PARAM;
      }
      attend({type, out, (seq * num_heads + head) * head_dim},
             {type, q, seq * q_stride + head * head_dim}, keys, values, head_dim,
             options.alibi_slopes ? options.alibi_slopes[head] : 0, options);
    }
  }
  return CUINFER_STATUS_SUCCESS;
}
