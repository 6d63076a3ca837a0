// The parts of the DLPack ABI (major version 1) that the module uses.
#pragma once

#include <cstdint>

namespace fd::dlpack {

constexpr int32_t kCpu = 1, kCuda = 2;                                       // device types
constexpr uint8_t kInt = 0, kUInt = 1, kFloat = 2, kBfloat = 4, kE4M3 = 10;  // type codes

struct Dtype {
  uint8_t code;
  uint8_t bits;
  uint16_t lanes;
};

struct Tensor {
  void* data;
  int32_t device_type;
  int32_t device_id;
  int32_t rank;
  Dtype dtype;
  int64_t* shape;
  int64_t* strides;
  uint64_t byte_offset;
};

// The contents of a "dltensor" capsule.
struct ManagedTensor {
  Tensor tensor;
  void* context;
  void (*deleter)(ManagedTensor*);
};

// The contents of a tensor type's `__dlpack_c_exchange_api__` capsule. The functions need the
// interpreter lock, and return nonzero with a Python exception set.
struct ExchangeApi {
  uint32_t major_version;
  uint32_t minor_version;
  const void* older_api;
  const void* owning_conversions[3];
  int (*borrow)(void* object, Tensor* tensor);  // may be null
  int (*current_stream)(int32_t device_type, int32_t device_id, void** stream);
};

}  // namespace fd::dlpack
