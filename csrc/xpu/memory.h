// The XPU library's memory functions.
#pragma once

#include "fd_ops/memory.h"

namespace fd::xpu {

const FdMemoryApi* memory_api();

}  // namespace fd::xpu
