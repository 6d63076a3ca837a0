// The CPU library's memory functions.
#pragma once

#include "fd_ops/memory.h"

namespace fd::cpu {

const FdMemoryApi* memory_api();

}  // namespace fd::cpu
