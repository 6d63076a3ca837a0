// The CUDA library's memory functions.
#pragma once

#include "fd_ops/memory.h"

namespace fd::cuda {

const FdMemoryApi* memory_api();

// Queues one kernel for the whole of `params`. Throws Error.
void copy_blocks(const FdCopyParams& params);

}  // namespace fd::cuda
