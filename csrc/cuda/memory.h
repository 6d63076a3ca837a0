// The CUDA library's memory functions.
#pragma once

#include "fd_ops/memory.h"

namespace fd::cuda {

const FdMemoryApi* memory_api();

// Queues one kernel for the whole of `params`. Throws Error.
void copy_blocks(const FdCopyParams& params);

// The same to or from the host, with an event for each stage. Returns whether it was started.
bool copy_in_stages(const FdCopyParams& params, const FdCopyStages& stages);

}  // namespace fd::cuda
