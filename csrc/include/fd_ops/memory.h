/* Host memory, streams, events, scattered block copies and sharing between processes. */
#ifndef FD_OPS_MEMORY_H_
#define FD_OPS_MEMORY_H_

#include "fd_ops/types.h"

typedef enum FdRoute {
  FD_DEVICE_TO_HOST = 0, /* host memory comes from host_alloc */
  FD_HOST_TO_DEVICE = 1,
  FD_DEVICE_TO_DEVICE = 2, /* either end may come from ipc_open */
} FdRoute;

/* A block is sizes[0] x sizes[1] runs of contiguous bytes, which each side lays out in its own way.
 * A block that is laid out alike on both sides, without gaps, is one run. */
typedef struct FdCopyShape {
  int64_t run_bytes;
  int64_t sizes[2];
  int64_t src_strides[2];
  int64_t dst_strides[2];
} FdCopyShape;

/* Two arrays of blocks. Block i starts i strides into its array. All strides are bytes, and none is
 * negative. No array overlaps itself. On the way to or from the host, a block in host memory is
 * contiguous: its runs follow each other in order. */
typedef struct FdCopyTensor {
  const void* src;
  void* dst;
  int64_t src_stride;
  int64_t dst_stride;
  FdCopyShape shape;
} FdCopyTensor;

/* In every tensor, block src_ids[i] goes to block dst_ids[i]. The caller has checked that the ids
 * are in range, and that no block is written twice, or both read and written. */
typedef struct FdCopyGroup {
  const FdCopyTensor* tensors;
  const int32_t* src_ids;
  const int32_t* dst_ids;
  int32_t num_tensors;
  int32_t num_ids;
} FdCopyGroup;

/* The groups and their arrays are ordinary host memory, and are not used after the call returns. */
typedef struct FdCopyParams {
  FdQueue queue;
  FdRoute route;
  const FdCopyGroup* groups;
  int32_t num_groups;
} FdCopyParams;

/* Cuts a copy into runs of tensors, such as layers, whose ends can be waited for. */
typedef struct FdCopyStages {
  /* How many tensors, counted through all the groups, each stage and those before it have. The last
   * is the total. */
  const int32_t* ends;
  int32_t count;
  void* watcher; /* a second stream, which follows the copy */
  void** events; /* receives `count` new ones, each complete with its stage and those before it */
} FdCopyStages;

#define FD_IPC_HANDLE_BYTES 64

/* Names a whole allocation to other processes. */
typedef struct FdIpcHandle {
  char bytes[FD_IPC_HANDLE_BYTES];
} FdIpcHandle;

/* A function that the device lacks is null. */
typedef struct FdMemoryApi {
  /* Makes the device current in this thread. */
  FdStatus (*set_device)(int32_t device_id);

  /* Memory that copy_blocks can reach from every device. `flags` are cudaHostAlloc's. */
  FdStatus (*host_alloc)(int32_t device_id, int64_t bytes, uint32_t flags, void** address);
  FdStatus (*host_free)(int32_t device_id, void* address, int64_t bytes);

  /* One launch, whatever the number of groups, tensors and blocks. */
  FdStatus (*copy_blocks)(const FdCopyParams* params);

  /* The same to or from the host, with an event for each stage. It does nothing, and says
   * so in `started`, if the driver or the queue's state does not allow that. */
  FdStatus (*copy_in_stages)(const FdCopyParams* params, const FdCopyStages* stages,
                             int32_t* started);

  /* Waits for the queue. Null where every call returns with its work done. */
  FdStatus (*synchronize)(FdQueue queue);

  /* Streams and events come together or not at all. A stream does not wait for the default one,
   * and either may be destroyed while its work is pending. */
  FdStatus (*stream_create)(int32_t device_id, void** stream);
  FdStatus (*stream_destroy)(FdQueue queue);
  /* Makes an event that completes with everything queued so far. */
  FdStatus (*event_record)(FdQueue queue, void** event);
  FdStatus (*event_destroy)(int32_t device_id, void* event);
  /* Holds back what is queued from now on, and not the caller. */
  FdStatus (*event_wait)(FdQueue queue, void* event);
  FdStatus (*event_query)(int32_t device_id, void* event, int32_t* done);
  FdStatus (*event_synchronize)(int32_t device_id, void* event);

  /* Zeroed memory that ipc_export accepts, as the POSIX shared memory object `name`. Null where
   * the frameworks' own memory can be exported. */
  FdStatus (*shared_alloc)(const char* name, int64_t bytes, void** address);
  FdStatus (*shared_free)(void* address);

  /* Names the allocation around `address`, and says how far into it `address` is. */
  FdStatus (*ipc_export)(int32_t device_id, const void* address, FdIpcHandle* handle,
                         int64_t* offset);
  /* Maps another process's allocation. `bytes` is its size, or -1 if the device cannot tell. */
  FdStatus (*ipc_open)(int32_t device_id, const FdIpcHandle* handle, void** base, int64_t* bytes);
  FdStatus (*ipc_close)(int32_t device_id, void* base, int64_t bytes);

  /* The address at which the host, and so a network card, sees device memory. */
  FdStatus (*peer_address)(int32_t device_id, const void* address, void** peer);
} FdMemoryApi;

#endif /* FD_OPS_MEMORY_H_ */
