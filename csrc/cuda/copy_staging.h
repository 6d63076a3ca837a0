// Carries a table that is too large for a kernel's parameters to the device, without waiting.
#pragma once

#include <algorithm>
#include <cstring>
#include <list>
#include <mutex>

#include "cuda/runtime.h"

namespace fd::cuda {

// The buffers are reused and live as long as the process: freeing one would wait for the device.
class TableStaging {
 public:
  // Calls launch(table on the device). The table stays valid for what `launch` puts on the queue.
  template <typename Launch>
  void with_table(const FdQueue& queue, const void* table, size_t bytes, Launch&& launch) {
    const cudaStream_t stream = stream_of(queue);
    cudaStreamCaptureStatus capture;
    check(cudaStreamIsCapturing(stream, &capture), "inspect the stream");
    require(capture == cudaStreamCaptureStatusNone,
            "a copy of this many blocks cannot be captured in a CUDA graph");

    const std::lock_guard lock(mutex_);
    const Buffer& buffer = take(queue.device_id, bytes);
    std::memcpy(buffer.host, table, bytes);
    check(cudaMemcpyAsync(buffer.device, buffer.host, bytes, cudaMemcpyHostToDevice, stream),
          "upload the block ids");
    launch(static_cast<const char*>(buffer.device));
    check(cudaEventRecord(buffer.idle, stream), "record an event");
  }

 private:
  static constexpr size_t kSmallestBuffer = 64 << 10;

  struct Buffer {
    int device_id;
    size_t bytes;
    void* host;
    void* device;
    cudaEvent_t idle;
  };

  const Buffer& take(int device_id, size_t bytes) {
    const auto usable = std::find_if(buffers_.begin(), buffers_.end(), [&](const Buffer& buffer) {
      return buffer.device_id == device_id && buffer.bytes >= bytes &&
             cudaEventQuery(buffer.idle) == cudaSuccess;
    });
    if (usable == buffers_.end()) {
      buffers_.push_back(allocate(device_id, bytes));
    } else {
      buffers_.splice(buffers_.end(), buffers_, usable);
    }
    return buffers_.back();
  }

  static Buffer allocate(int device_id, size_t bytes) {
    Buffer buffer{device_id, kSmallestBuffer, nullptr, nullptr, nullptr};
    while (buffer.bytes < bytes) buffer.bytes *= 2;
    try {
      check(cudaMallocHost(&buffer.host, buffer.bytes), "allocate pinned memory for block ids");
      check(cudaMalloc(&buffer.device, buffer.bytes), "allocate memory for block ids");
      check(cudaEventCreateWithFlags(&buffer.idle, cudaEventDisableTiming), "create an event");
    } catch (const Error&) {
      cudaFreeHost(buffer.host);
      cudaFree(buffer.device);
      throw;
    }
    return buffer;
  }

  std::mutex mutex_;
  std::list<Buffer> buffers_;  // least recently used first
};

}  // namespace fd::cuda
