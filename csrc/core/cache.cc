#include "core/cache.h"

#include <algorithm>
#include <iterator>

#include "common/error.h"
#include "common/formats.h"

namespace fd::core {
namespace {

constexpr char kPackedNote[] = " (its cache_format holds two values in each byte)";

bool is_head_dim(int32_t dim) { return dim == 512 || (dim >= 32 && dim <= 256 && dim % 8 == 0); }

int32_t values_in_row(const Tensor& tensor, int bits) {
  return tensor.shape[3] * size_of(tensor.dtype) * 8 / bits;
}

// Rows of integers are whole units of 16 bytes.
void check_rotated_rows(const Tensor& tensor, const FormatInfo& format, int bits) {
  require(tensor.shape[3] % 16 == 0, tensor.name, " must have a head_dim that is a multiple of ",
          128 / bits, " for cache_format ", format.name, ", got ", values_in_row(tensor, bits));
}

void check_geometry(const FdCache& cache, const char* name, bool has_values) {
  require(cache.num_blocks > 0 && cache.num_kv_heads > 0, name,
          " must have at least one block and one KV head, got num_blocks=", cache.num_blocks,
          " and num_kv_heads=", cache.num_kv_heads);
  const int32_t size = cache.block_size;
  require(size >= 16 && size <= 256 && size % 16 == 0, name,
          " must have a block_size that is a multiple of 16 up to 256, got ", size);
  const int32_t dim = cache.head_dim;
  require(is_head_dim(dim) || dim == kMlaHeadDim,
          "k_cache must have a head_dim that is a multiple of 8 from 32 to 256, or 512, or 576 for "
          "MLA, got ",
          dim, kFormats[cache.format].bits == 4 ? kPackedNote : "");
  require(has_values || dim == kMlaHeadDim || (dim == kIndexHeadDim && cache.num_kv_heads == 1),
          "v_cache may be None only for MLA, whose head_dim is 576, or for an indexer's one head "
          "of 128, got num_kv_heads=",
          cache.num_kv_heads, " and head_dim=", dim);
  require(!has_values || dim != kMlaHeadDim, "v_cache must be None for MLA (head_dim 576)");
}

int32_t checked_v_head_dim(const CacheArgs& args, const FdCache& cache) {
  if (!args.v) return std::min(cache.head_dim, kMlaValueDim);
  require_shape(args.v, {{"num_blocks", cache.num_blocks},
                         {"num_kv_heads", cache.num_kv_heads},
                         {"block_size", cache.block_size},
                         {"v_head_dim"}});
  require_same_dtype(args.v, args.k);
  const FormatInfo& format = kFormats[cache.format];
  if (format.rotated) check_rotated_rows(args.v, format, format.v_bits);
  const int32_t dim = values_in_row(args.v, format.v_bits);
  require(
      is_head_dim(dim) && dim <= cache.head_dim,
      "v_cache must have a head_dim that is a multiple of 8 from 32 to 256, or 512, and at most "
      "k_cache's ",
      cache.head_dim, ", got ", dim, format.v_bits == 4 ? kPackedNote : "");
  return dim;
}

FdCacheFormat checked_format(const Tensor& k, int32_t named) {
  const int32_t count = std::size(kFormats);
  require(named >= 0 && named <= count,
          "cache_format must be one that this release knows, got number ", named);
  require(named || k.dtype != FD_INT8, "cache_format is required because ", k.name,
          " has dtype int8, which may hold int8, k8v4 or int4");
  const int32_t first = named ? named - 1 : 0, end = named ? named : count;
  for (int32_t i = first; i < end; ++i) {
    if (k.dtype == kFormats[i].dtype || k.dtype == kFormats[i].alias) return FdCacheFormat(i);
  }
  std::vector<FdDtype> allowed;
  for (int32_t i = first; i < end; ++i) {
    for (const FdDtype dtype : {kFormats[i].dtype, kFormats[i].alias}) {
      if (!std::count(allowed.begin(), allowed.end(), dtype)) allowed.push_back(dtype);
    }
  }
  refuse_dtype(k, allowed, named ? std::string(" for cache_format ") + kFormats[first].name : "");
}

FdPaged checked_paged(const Tensor& tensor) {
  if (!tensor) return {};
  require_paged(tensor);
  const int64_t size = size_of(tensor.dtype), *strides = tensor.strides;
  return {tensor.data, strides[0] * size, strides[1] * size, strides[2] * size};
}

void check_scales(const CacheArgs& args, const FdCache& cache, FdDtype model_dtype) {
  const FormatInfo& format = kFormats[cache.format];
  if (!args.v) require_presence(args.v_scale, false, "v_cache is None");
  for (const Tensor* scale : {&args.k_scale, args.v ? &args.v_scale : &args.k_scale}) {
    require(scale->present == format.scaled, scale->name,
            format.scaled ? " is required" : " must be None", " because ", args.k.name,
            " has the format ", format.name);
  }
  if (!format.scaled) return;
  for (const Tensor* scale : {&args.k_scale, &args.v_scale}) {
    if (!*scale) continue;
    require_shape(*scale, {{"num_blocks", cache.num_blocks},
                           {"num_kv_heads", cache.num_kv_heads},
                           {"block_size", cache.block_size}});
  }
  if (model_dtype == FD_FLOAT32) require_dtype(args.k_scale, {FD_FLOAT32});
  require_dtype(args.k_scale, {model_dtype, FD_FLOAT32});
  if (args.v_scale) require_same_dtype(args.v_scale, args.k_scale);
}

}  // namespace

FdCache checked_cache(const CacheArgs& args, const Tensor& activations) {
  require_shape(activations, {{"num_tokens"}, {"heads"}, {"head_dim"}});
  require_dtype(activations, {FD_BFLOAT16, FD_FLOAT16, FD_FLOAT32});
  return checked_cache(args, activations.dtype);
}

FdCache checked_cache(const CacheArgs& args, FdDtype model_dtype) {
  require_shape(args.k, {{"num_blocks"}, {"num_kv_heads"}, {"block_size"}, {"head_dim"}});
  FdCache cache{};
  cache.format = checked_format(args.k, args.format);
  cache.scale_dtype = args.k_scale ? args.k_scale.dtype : model_dtype;
  cache.num_blocks = args.k.shape[0];
  cache.num_kv_heads = args.k.shape[1];
  cache.block_size = args.k.shape[2];
  const FormatInfo& format = kFormats[cache.format];
  cache.head_dim = values_in_row(args.k, format.bits);

  if (format.rotated) {
    check_rotated_rows(args.k, format, format.bits);
    require(args.v || (cache.format == FD_FORMAT_INT8 && cache.head_dim == kMlaHeadDim),
            "v_cache is required for cache_format ", format.name,
            ": of the integer formats, only int8 does without, and only for MLA");
  }
  check_geometry(cache, args.k.name, args.v.present);
  cache.v_head_dim = checked_v_head_dim(args, cache);
  check_scales(args, cache, model_dtype);
  require_place(args.k, {&args.k, &args.v, &args.k_scale, &args.v_scale});
  locate(args, cache);
  return cache;
}

void locate(const CacheArgs& args, FdCache& cache) {
  cache.k = checked_paged(args.k);
  cache.v = checked_paged(args.v);
  cache.k_scale = checked_paged(args.k_scale);
  cache.v_scale = checked_paged(args.v_scale);
}

FdHeads checked_heads(const Tensor& tensor, const Tensor& like, Axis tokens, Axis heads, Axis dim) {
  require_shape(tensor, {tokens, heads, dim});
  require_same_dtype(tensor, like);
  require_contiguous_rows(tensor);
  require(tensor.shape[1] > 0, tensor.name, " must have at least one head, got 0");
  require(tensor.shape[0] * tensor.shape[1] <= INT32_MAX, tensor.name, " must have num_tokens * ",
          heads.name, " below 2^31, got ", tensor.shape[0], " * ", tensor.shape[1]);
  return {tensor.data, tensor.strides[0], tensor.strides[1]};
}

void* checked_vector(const Tensor& tensor, Axis length, std::initializer_list<FdDtype> dtypes) {
  require_shape(tensor, {length});
  require_dtype(tensor, dtypes);
  require_contiguous(tensor);
  return tensor.data;
}

FdQueue open_queue(Place place, Caller& caller, Launch& launch) {
  Device& device = Device::get(place.kind);
  device.note_use(place.index);
  launch.device = &device;
  return {place.index, caller.current_stream(place)};
}

FdWriteCacheParams checked_new_tokens(const Tensor& k, const Tensor& v, const CacheArgs& cache) {
  FdWriteCacheParams params{};
  params.cache = checked_cache(cache, k);
  params.dtype = k.dtype;
  params.num_tokens = k.shape[0];
  const Axis heads{"num_kv_heads", params.cache.num_kv_heads};
  const Axis dim{"head_dim", params.cache.head_dim}, v_dim{"v_head_dim", params.cache.v_head_dim};
  params.k = checked_heads(k, k, {"num_tokens"}, heads, dim);
  require_presence(v, cache.v.present, cache.v ? "v_cache is given" : "v_cache is None");
  if (v) params.v = checked_heads(v, k, {"num_tokens", params.num_tokens}, heads, v_dim);
  require_place(cache.k, {&k, &v});
  return params;
}

}  // namespace fd::core
