// The tensors of a move_tokens call as plain bytes, for the devices that carry it out.
#pragma once

#include <array>
#include <vector>

#include "common/formats.h"
#include "fd_ops/move_tokens.h"

namespace fd {

// Tensors whose rows are all the same size.
struct MovedTensors {
  std::vector<FdPaged> tensors;
  int row_bytes;
};

// The caches of all layers, then their scales, of which there may be none.
inline std::array<MovedTensors, 2> moved_tensors(const FdMoveTokensParams& params) {
  MovedTensors caches{{}, row_bytes(params.layers[0])};
  MovedTensors scales{{}, scale_bytes(params.layers[0])};
  for (int i = 0; i < params.num_layers; ++i) {
    const FdCache& layer = params.layers[i];
    for (const FdPaged& tensor : {layer.k, layer.v}) {
      if (tensor.data) caches.tensors.push_back(tensor);
    }
    for (const FdPaged& tensor : {layer.k_scale, layer.v_scale}) {
      if (tensor.data) scales.tensors.push_back(tensor);
    }
  }
  return {caches, scales};
}

}  // namespace fd
