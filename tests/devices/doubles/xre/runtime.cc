#include <xpu/runtime.h>

#include <cstring>

#include "card.h"

namespace {

constexpr int kInvalid = -807;

int status(bool valid) { return valid ? XPU_SUCCESS : kInvalid; }

bool is_at(const void* address, uint64_t bytes, bool on_device) {
  return on_device ? card::holds(address, bytes) : address && !card::holds(address, 1);
}

}  // namespace

const char* xpu_strerror(int) { return "refused by the double"; }

int xpu_device_count(int* count) { return *count = card::kCount, status(!card::refuses(__func__)); }
int xpu_current_device(int* device) {
  return *device = card::current(), status(!card::refuses(__func__));
}

int xpu_set_device(int device) {
  if (card::refuses(__func__) || device < 0 || device >= card::kCount) return kInvalid;
  return card::current() = device, XPU_SUCCESS;
}

int xpu_wait(XPUStream) { return status(!card::refuses(__func__)); }

int xpu_memcpy(void* dst, const void* src, uint64_t bytes, XPUMemcpyKind kind) {
  if (card::refuses(__func__) || bytes == 0 || !is_at(dst, bytes, kind != XPU_DEVICE_TO_HOST) ||
      !is_at(src, bytes, kind != XPU_HOST_TO_DEVICE)) {
    return kInvalid;
  }
  return std::memcpy(dst, src, bytes), XPU_SUCCESS;
}

int xpu_ipc_get_memhandle(XPUIpcMemHandle* handle, void* address) {
  card::Handle exported;
  if (card::refuses(__func__) || !card::export_handle(address, &exported)) return kInvalid;
  return std::memcpy(handle, &exported, sizeof exported), XPU_SUCCESS;
}

int xpu_ipc_open_memhandle(void** address, XPUIpcMemHandle handle, unsigned flags) {
  card::Handle exported;
  std::memcpy(&exported, &handle, sizeof exported);
  return status(!card::refuses(__func__) && flags == 1 && (*address = card::open_handle(exported)));
}
