#include "common/error.h"
#include "core/cache.h"
#include "core/ops.h"
#include "core/overlap.h"

namespace fd::core {
namespace {

// The first layer has been checked, so the others need only be like it.
void require_like(const Tensor& tensor, const Tensor& first) {
  if (!first) return;
  const Axis blocks{"num_blocks", first.shape[0]}, heads{"num_kv_heads", first.shape[1]};
  const Axis tokens{"block_size", first.shape[2]};
  first.rank == 3 ? require_shape(tensor, {blocks, heads, tokens})
                  : require_shape(tensor, {blocks, heads, tokens, {"head_dim", first.shape[3]}});
  require_same_dtype(tensor, first);
  require_place(first, {&tensor});
}

// Rows move as bytes, so the caller names no format. Of the integer formats, only rows of 16 bytes
// would not pass for int8.
CacheArgs with_some_format(CacheArgs layer) {
  if (layer.k.dtype != FD_INT8) return layer;
  const auto is_short = [](const Tensor& rows) { return rows.rank == 4 && rows.shape[3] == 16; };
  const FdCacheFormat packed = is_short(layer.k) ? FD_FORMAT_INT4 : FD_FORMAT_K8V4;
  layer.format = 1 + (layer.v && is_short(layer.v) ? packed : FD_FORMAT_INT8);
  return layer;
}

std::vector<FdCache> checked_layers(const std::vector<CacheArgs>& layers) {
  const CacheArgs first = with_some_format(layers.front());
  // Nothing is computed, so any model dtype that the scales could have will do.
  if (first.k_scale) require_dtype(first.k_scale, {FD_BFLOAT16, FD_FLOAT16, FD_FLOAT32});
  FdCache cache = checked_cache(first, first.k_scale ? first.k_scale.dtype : FD_FLOAT32);
  std::vector<FdCache> caches;
  for (const CacheArgs& layer : layers) {
    for (const auto part : kCacheParts) require_like(layer.*part, first.*part);
    locate(layer, cache);
    caches.push_back(cache);
  }
  return caches;
}

// A tensor that is listed twice would be moved twice.
void require_all_separate(const MoveTokensArgs& args) {
  std::vector<const Tensor*> tensors;
  for (const CacheArgs& layer : args.layers) {
    for (const auto part : kCacheParts) {
      if (layer.*part) tensors.push_back(&(layer.*part));
    }
  }
  for (const Tensor* tensor : tensors) {
    require_separate({tensor}, {&args.source_slots, &args.target_slots});
  }
  if (const auto pair = find_overlap(tensors)) require_separate({pair->first}, {pair->second});
}

}  // namespace

Launch move_tokens(const MoveTokensArgs& args, Caller& caller) {
  Launch launch;
  launch.moved_layers = checked_layers(args.layers);
  FdMoveTokensParams& params = launch.move;
  params.num_layers = args.layers.size();
  params.source_slots = checked_vector(args.source_slots, {"num_moves"}, {FD_INT32, FD_INT64});
  params.num_moves = args.source_slots.shape[0];
  params.slots_dtype = args.source_slots.dtype;
  params.target_slots =
      checked_vector(args.target_slots, {"num_moves", params.num_moves}, {FD_INT32, FD_INT64});
  require_same_dtype(args.target_slots, args.source_slots);
  const Tensor& k_cache = args.layers.front().k;
  require_place(k_cache, {&args.source_slots, &args.target_slots});
  require_all_separate(args);

  params.queue = open_queue(k_cache.place, caller, launch);
  require(launch.device->api().move_tokens != nullptr, "k_caches are on ", k_cache.place,
          ", which has no move_tokens");
  return launch;
}

}  // namespace fd::core
