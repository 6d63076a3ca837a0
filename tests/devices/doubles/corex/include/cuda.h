#pragma once

#include <cstddef>

enum CUresult { CUDA_SUCCESS, CUDA_ERROR_NOT_FOUND = 500 };
using CUdeviceptr = unsigned long long;

[[gnu::visibility("default")]] CUresult cuMemGetAddressRange(CUdeviceptr* base, size_t* bytes,
                                                             CUdeviceptr address);
