// The ops of the Iluvatar library. They throw fd::Error.
#pragma once

#include "fd_ops/attention.h"
#include "fd_ops/write_cache.h"

namespace fd::iluvatar {

void write_cache(const FdWriteCacheParams& params);

// A plan is scratch alone: the kernels find their work from the lengths themselves.
int64_t scratch_bytes(const FdAttentionParams& params);
void attention(const FdAttentionParams& params);

// The same through the vendor's decode kernel. Defined only where its header was found.
namespace ixinfer {
bool serves(const FdAttentionParams& params);
int64_t scratch_bytes(const FdAttentionParams& params);
void attention(const FdAttentionParams& params);
}  // namespace ixinfer

}  // namespace fd::iluvatar
