// Carries a table that cannot be a kernel's parameter to the device, without waiting.
#pragma once

#include <algorithm>
#include <cstring>
#include <list>
#include <map>
#include <mutex>
#include <vector>

#include "cuda/runtime.h"

namespace fd::cuda {

// The buffers are reused and live as long as the process: freeing one would wait for the device.
class TableStaging {
 public:
  static TableStaging& shared() {
    static TableStaging staging;
    return staging;
  }

  // Calls launch(table on the device). The table stays valid for what `launch` puts on the queue.
  template <typename Launch>
  void with_table(const FdQueue& queue, const std::vector<char>& table, Launch&& launch) {
    const cudaStream_t stream = stream_of(queue);
    require(!is_capturing(stream), "a copy of this many blocks cannot be captured in a CUDA graph");

    const size_t bytes = table.size();
    const std::lock_guard lock(mutex_);
    const Buffer& buffer = take(queue.device_id, bytes);
    std::memcpy(buffer.host, table.data(), bytes);
    // On a stream of its own, so that the upload is over by the time the queue gets to the launch.
    check(cudaMemcpyAsync(buffer.device, buffer.host, bytes, cudaMemcpyHostToDevice, buffer.upload),
          "upload the block ids");
    check(cudaEventRecord(buffer.idle, buffer.upload), "record an event");
    check(cudaStreamWaitEvent(stream, buffer.idle, 0), "make a stream wait");
    launch(static_cast<char*>(buffer.device));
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
    cudaStream_t upload;  // one for all the buffers of a device
  };

  const Buffer& take(int device_id, size_t bytes) {
    const auto usable = std::find_if(buffers_.begin(), buffers_.end(), [&](const Buffer& buffer) {
      return buffer.device_id == device_id && buffer.bytes >= bytes &&
             cudaEventQuery(buffer.idle) == cudaSuccess;
    });
    if (usable == buffers_.end()) {
      buffers_.push_back(allocate(device_id, bytes, upload_stream(device_id)));
    } else {
      buffers_.splice(buffers_.end(), buffers_, usable);
    }
    return buffers_.back();
  }

  cudaStream_t upload_stream(int device_id) {
    cudaStream_t& stream = upload_streams_[device_id];
    if (!stream)
      check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
    return stream;
  }

  static Buffer allocate(int device_id, size_t bytes, cudaStream_t upload) {
    Buffer buffer{device_id, kSmallestBuffer, nullptr, nullptr, nullptr, upload};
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
  std::map<int, cudaStream_t> upload_streams_;
  std::list<Buffer> buffers_;  // least recently used first
};

}  // namespace fd::cuda
