#include "cuda/fault.cuh"

namespace fd::cuda {
namespace {

__device__ Fault first_fault;

[[noreturn]] void report(const Fault& f) {
  const auto refuse = [](const auto&... parts) { fail(FD_INVALID_ARGUMENT, parts...); };
  const auto refuse_slot = [&](const char* name) {
    refuse(name, "[", f.index, "] must be -1 or a slot below ", f.limit, ", got ", f.value);
  };
  switch (f.kind) {
    case FaultKind::kSlot:
      refuse_slot("slots");
    case FaultKind::kSourceSlot:
      refuse_slot("source_slots");
    case FaultKind::kTargetSlot:
      refuse_slot("target_slots");
    case FaultKind::kPosition:
      refuse("positions[", f.index, "] must be a row of cos_sin, from 0 to ", f.limit - 1, ", got ",
             f.value);
    case FaultKind::kSeqLen:
      refuse("seq_lens[", f.index, "] must be from 0 to the ", f.limit,
             " tokens that a row of block_table holds, got ", f.value);
    case FaultKind::kBlockId:
      refuse("block_table[", f.index, "] must hold block ids from 0 to ", f.limit - 1, ", got ",
             f.value);
    case FaultKind::kQueryOffsets:
      refuse("cu_seqlens_q must rise from 0 to at most the ", f.limit, " tokens of q, got ",
             f.value, " at index ", f.index);
    case FaultKind::kTreeSize:
      refuse("tree_mask describes at most ", f.limit, " new tokens of a sequence, but sequence ",
             f.index, " has ", f.value);
    case FaultKind::kForeignPlan:
      refuse("plan was not made by plan_attention for these shapes, options and kernels");
    case FaultKind::kStalePlan:
      refuse("plan is stale: seq_lens, cu_seqlens_q or block_table changed at index ", f.index,
             "; refresh it with plan_attention(..., plan=plan)");
    case FaultKind::kNone:
      break;
  }
  fail(FD_DEVICE_ERROR, "the device's error flag holds the unknown code ",
       static_cast<int>(f.kind));
}

}  // namespace

Fault* fault_flag() {
  void* flag = nullptr;
  check(cudaGetSymbolAddress(&flag, first_fault), "find the error flag");
  return static_cast<Fault*>(flag);
}

void check_errors(const FdQueue& queue) {
  const DeviceGuard guard(queue.device_id);
  Fault* flag = fault_flag();
  const cudaStream_t stream = stream_of(queue);
  Fault fault;
  check(cudaMemcpyAsync(&fault, flag, sizeof fault, cudaMemcpyDeviceToHost, stream),
        "read the error flag");
  check(cudaStreamSynchronize(stream), "finish the queued work");
  if (fault.kind == FaultKind::kNone) return;
  check(cudaMemsetAsync(flag, 0, sizeof fault, stream), "clear the error flag");
  check(cudaStreamSynchronize(stream), "clear the error flag");
  report(fault);
}

}  // namespace fd::cuda
