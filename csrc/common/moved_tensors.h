// The tensors of a move_tokens call as plain bytes, for the devices that carry it out.
#pragma once

#include <array>
#include <vector>

#include "fd_ops/move_tokens.h"

namespace fd {

// Tensors [num_blocks, num_kv_heads, block_size] of rows that are all the same size.
struct MovedTensors {
  std::vector<void*> data;
  int row_bytes;
};

// The caches of all layers, then their scales, of which there may be none.
inline std::array<MovedTensors, 2> moved_tensors(const FdMoveTokensParams& params) {
  const auto bytes = [](FdDtype dtype) {
    return dtype == FD_FLOAT32 ? 4 : dtype == FD_UINT8 ? 1 : 2;
  };
  const FdCache& first = params.layers[0];
  MovedTensors caches{{}, first.head_dim * bytes(first.dtype)};
  MovedTensors scales{{}, bytes(first.scale_dtype)};
  for (int i = 0; i < params.num_layers; ++i) {
    const FdCache& layer = params.layers[i];
    for (void* data : {layer.k, layer.v}) {
      if (data) caches.data.push_back(data);
    }
    for (void* data : {layer.k_scale, layer.v_scale}) {
      if (data) scales.data.push_back(data);
    }
  }
  return {caches, scales};
}

}  // namespace fd
