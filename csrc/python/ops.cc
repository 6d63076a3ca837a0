// The ops on Python tensors. Their arguments come in the order of the Paddle ops' (csrc/paddle).
#include "core/ops.h"

#include <cstring>

#include "common/error.h"
#include "python/bindings.h"
#include "python/bridge.h"

namespace fd::python {
namespace {

// The tensors of one call, taken in order, and the results that it allocates.
class Call final : public core::Caller {
 public:
  Call(const Bridge& bridge, const py::tuple& tensors) : bridge_(bridge), tensors_(tensors) {}

  core::Tensor required(const char* name) { return bridge_.required(name, next()); }
  core::Tensor optional(const char* name) { return bridge_.optional(name, next()); }

  void* current_stream(core::Place place) override { return bridge_.current_stream(place); }

  void* allocate(core::Result which, std::initializer_list<int64_t> shape, FdDtype dtype) override {
    // The output has the dtype of q, the first tensor.
    const char* name = which == core::Result::kOut ? nullptr : core::name_of(dtype);
    result(which) = bridge_.allocate(tensors_[0], shape, name);
    const core::Tensor tensor = bridge_.required("the result", result(which));
    require(tensor.data || tensor.empty(), "q is of a kind whose new tensors have no memory");
    return tensor.data;
  }

  // None unless it was allocated.
  py::object& result(core::Result which) { return results_[static_cast<int>(which)]; }

  core::CacheArgs cache() {
    return {required("k_cache"), optional("v_cache"), optional("k_scale"), optional("v_scale")};
  }

  core::AttentionArgs attention_args(const py::tuple& options) {
    const py::tuple reals = options[0], integers = options[1];
    const auto integer = [&](size_t index) { return integers[index].cast<int64_t>(); };
    return {required("q"),
            cache(),
            required("block_table"),
            required("seq_lens"),
            optional("cu_seqlens_q"),
            optional("alibi_slopes"),
            optional("tree_mask"),
            {reals[0].cast<float>(), reals[1].cast<float>(), integer(0) != 0, integer(1),
             integer(2), integer(3) != 0, integer(4), integer(5) != 0}};
  }

 private:
  py::handle next() { return tensors_[taken_++]; }

  const Bridge& bridge_;
  const py::tuple& tensors_;
  size_t taken_ = 0;
  py::object results_[3] = {py::none(), py::none(), py::none()};
};

void run(const core::Launch& launch) {
  const py::gil_scoped_release unlocked;
  launch.run();
}

void write_cache(const Bridge& bridge, const py::tuple& tensors, bool interleaved) {
  Call call(bridge, tensors);
  run(core::write_cache(
      {call.required("k"), call.optional("v"), call.cache(), call.required("slots"),
       call.optional("q"), call.optional("positions"), call.optional("cos_sin"), interleaved},
      call));
}

// Returns the new buffer, or None, and the signature.
py::tuple plan_attention(const Bridge& bridge, const py::tuple& tensors, const py::tuple& options,
                         py::handle buffer) {
  Call call(bridge, tensors);
  const core::AttentionArgs args = call.attention_args(options);
  core::Plan plan{bridge.optional("plan", buffer)};
  run(core::plan_attention(args, plan, call));
  return py::make_tuple(
      call.result(core::Result::kPlan),
      py::bytearray(reinterpret_cast<const char*>(&plan.signature), sizeof(plan.signature)));
}

// Returns the new output, or None, and the LSE, or None.
py::tuple attention(const Bridge& bridge, const py::tuple& tensors, const py::tuple& options,
                    py::handle buffer, py::handle signature, py::handle out, bool return_lse) {
  Call call(bridge, tensors);
  const core::AttentionArgs args = call.attention_args(options);
  core::Plan plan{bridge.optional("plan", buffer)};
  if (plan.buffer) {
    require(PyByteArray_Check(signature.ptr()) &&
                PyByteArray_Size(signature.ptr()) == sizeof(plan.signature),
            "plan must hold the signature that plan_attention gave it");
    std::memcpy(&plan.signature, PyByteArray_AsString(signature.ptr()), sizeof(plan.signature));
  }
  run(core::attention(args, plan, bridge.optional("out", out), return_lse, call));
  return py::make_tuple(call.result(core::Result::kOut), call.result(core::Result::kLse));
}

py::object paged_attn(const Bridge& bridge, const py::tuple& tensors, const py::tuple& options,
                      int64_t num_kv_heads, int64_t block_size, int64_t max_context_len,
                      bool enable_cuda_graph) {
  Call call(bridge, tensors);
  run(core::paged_attn({call.attention_args(options), call.optional("k"), call.optional("v"),
                        num_kv_heads, block_size, max_context_len, enable_cuda_graph},
                       call));
  return call.result(core::Result::kOut);
}

}  // namespace

void bind_ops(py::module_& module) {
  module.def("write_cache", write_cache);
  module.def("plan_attention", plan_attention);
  module.def("attention", attention);
  module.def("paged_attn", paged_attn);
}

}  // namespace fd::python
