// The ops as Paddle custom ops. Saved models hold their names, inputs, outputs and attributes.
// fd_ops/paddle_ops/build.py compiles this file against the installed Paddle.
#include <cstring>

#include "paddle/call.h"

namespace fd::shim {
namespace {

using Shape = std::vector<int64_t>;
using MaybeShape = paddle::optional<Shape>;
using MaybeDataType = paddle::optional<DataType>;
using core::Result;

constexpr int64_t kSignatureSize = std::tuple_size_v<core::PlanSignature>;
constexpr size_t kNumIntegers = 6;

// What the attention ops start with. Paddle wants it spelled out in the kernel and in both
// inference functions, each time with other types.
#define FD_INPUTS(Required, Optional)                                                           \
  const Required &q, const Required &k_cache, const Optional &v_cache, const Optional &k_scale, \
      const Optional &v_scale, const Required &block_table, const Required &seq_lens,           \
      const Optional &cu_seqlens_q, const Optional &alibi_slopes, const Optional &tree_mask
#define FD_INPUT_NAMES                                                                          \
  "q", "k_cache", paddle::Optional("v_cache"), paddle::Optional("k_scale"),                     \
      paddle::Optional("v_scale"), "block_table", "seq_lens", paddle::Optional("cu_seqlens_q"), \
      paddle::Optional("alibi_slopes"), paddle::Optional("tree_mask")
#define FD_ATTENTION_ARGS                                                               \
  core::AttentionArgs {                                                                 \
    describe("q", q), describe_cache(k_cache, v_cache, k_scale, v_scale),               \
        describe("block_table", block_table), describe("seq_lens", seq_lens),           \
        describe("cu_seqlens_q", cu_seqlens_q), describe("alibi_slopes", alibi_slopes), \
        describe("tree_mask", tree_mask), unpack(reals, integers)                       \
  }
// Paddle spends a third of a microsecond on each attribute of each call, so the options travel as
// two: {scale, softcap} and {causal, window_left, window_right, use_sqrt_alibi, v_head_dim,
// deterministic}.
#define FD_OPTIONS const std::vector<float>&reals, const std::vector<int>&integers
#define FD_OPTION_NAMES "reals: std::vector<float>", "integers: std::vector<int>"

core::AttentionOptions unpack(FD_OPTIONS) {
  require(reals.size() == 2 && integers.size() == kNumIntegers,
          "the op was saved with options that this release of fd-ops does not know");
  return {reals[0],    reals[1],         integers[0] != 0, integers[1],
          integers[2], integers[3] != 0, integers[4],      integers[5] != 0};
}

core::CacheArgs describe_cache(const Tensor& k_cache, const MaybeTensor& v_cache,
                               const MaybeTensor& k_scale, const MaybeTensor& v_scale) {
  return {describe("k_cache", k_cache), describe("v_cache", v_cache), describe("k_scale", k_scale),
          describe("v_scale", v_scale)};
}

// The host memory of a plan's signature.
void* signature_data(const MaybeTensor& signature) {
  require(signature && signature->is_cpu() && signature->dtype() == DataType::FLOAT64 &&
              signature->numel() == kSignatureSize,
          "plan must hold the signature that plan_attention gave it, on the CPU");
  return const_cast<void*>(signature->data());
}

void write_cache(const Tensor& k, const MaybeTensor& v, const Tensor& k_cache,
                 const MaybeTensor& v_cache, const MaybeTensor& k_scale, const MaybeTensor& v_scale,
                 const Tensor& slots, const MaybeTensor& q, const MaybeTensor& positions,
                 const MaybeTensor& cos_sin, bool interleaved) {
  // Paddle drops optional inputs that have no elements, so an empty batch would fail the checks.
  if (k.numel() == 0 && slots.defined() && slots.numel() == 0) return;
  with_paddle_errors([&] {
    Call call(k_cache);
    core::write_cache(
        {describe("k", k), describe("v", v), describe_cache(k_cache, v_cache, k_scale, v_scale),
         describe("slots", slots), describe("q", q), describe("positions", positions),
         describe("cos_sin", cos_sin), interleaved},
        call)
        .run();
  });
}

std::vector<Tensor> plan_attention(FD_INPUTS(Tensor, MaybeTensor), const MaybeTensor& buffer,
                                   const MaybeTensor& signature, FD_OPTIONS) {
  return with_paddle_errors([&]() -> std::vector<Tensor> {
    Call call(k_cache);
    const Tensor fresh = paddle::experimental::empty({buffer ? 0 : kSignatureSize},
                                                     DataType::FLOAT64, phi::CPUPlace());
    void* target = signature_data(buffer ? signature : fresh);
    core::Plan plan{describe("plan", buffer)};
    core::plan_attention(FD_ATTENTION_ARGS, plan, call).run();
    std::memcpy(target, &plan.signature, sizeof(plan.signature));
    return {call.result(Result::kPlan, DataType::UINT8), fresh};
  });
}

std::vector<Shape> plan_shapes(FD_INPUTS(Shape, MaybeShape), const MaybeShape& buffer,
                               const MaybeShape& signature, FD_OPTIONS) {
  return {{buffer ? 0 : -1}, {buffer ? 0 : kSignatureSize}};
}

std::vector<DataType> plan_dtypes(FD_INPUTS(DataType, MaybeDataType), const MaybeDataType& buffer,
                                  const MaybeDataType& signature) {
  return {DataType::UINT8, DataType::FLOAT64};
}

void attend(const core::AttentionArgs& args, const MaybeTensor& buffer,
            const MaybeTensor& signature, const core::Tensor& out, bool return_lse, Call& call) {
  core::Plan plan{describe("plan", buffer)};
  if (buffer) std::memcpy(&plan.signature, signature_data(signature), sizeof(plan.signature));
  core::attention(args, plan, out, return_lse, call).run();
}

std::vector<Tensor> attention(FD_INPUTS(Tensor, MaybeTensor), const MaybeTensor& buffer,
                              const MaybeTensor& signature, const MaybeTensor& out, FD_OPTIONS,
                              bool return_lse) {
  return with_paddle_errors([&]() -> std::vector<Tensor> {
    Call call(k_cache);
    attend(FD_ATTENTION_ARGS, buffer, signature, describe("out", out), return_lse, call);
    return {call.result(Result::kOut, q.dtype()), call.result(Result::kLse, DataType::FLOAT32)};
  });
}

std::vector<Tensor> eager_attention(FD_INPUTS(Tensor, MaybeTensor), const MaybeTensor& buffer,
                                    const MaybeTensor& signature, FD_OPTIONS) {
  return with_paddle_errors([&]() -> std::vector<Tensor> {
    Call call(k_cache);
    attend(FD_ATTENTION_ARGS, buffer, signature, {}, false, call);
    return {call.result(Result::kOut, q.dtype())};
  });
}

// An exception during inference aborts the process, so a wrong rank is left for the kernel to
// refuse.
Shape out_shape(const Shape& q, const std::vector<int>& integers) {
  if (q.size() != 3 || integers.size() != kNumIntegers) return {-1, -1, -1};
  const int v_head_dim = integers[4];
  return {q[0], q[1], v_head_dim > 0 ? v_head_dim : q[2]};
}

std::vector<Shape> attention_shapes(FD_INPUTS(Shape, MaybeShape), const MaybeShape& buffer,
                                    const MaybeShape& signature, const MaybeShape& out, FD_OPTIONS,
                                    bool return_lse) {
  const Shape shape = out_shape(q, integers);
  return {out ? Shape{0} : shape, return_lse ? Shape{shape[0], shape[1]} : Shape{0}};
}

std::vector<DataType> attention_dtypes(FD_INPUTS(DataType, MaybeDataType),
                                       const MaybeDataType& buffer, const MaybeDataType& signature,
                                       const MaybeDataType& out) {
  return {q, DataType::FLOAT32};
}

std::vector<Shape> eager_shape(FD_INPUTS(Shape, MaybeShape), const MaybeShape&, const MaybeShape&,
                               FD_OPTIONS) {
  return {out_shape(q, integers)};
}

std::vector<Tensor> paged_attn(FD_INPUTS(Tensor, MaybeTensor), const MaybeTensor& k,
                               const MaybeTensor& v, FD_OPTIONS, int64_t num_kv_heads,
                               int64_t block_size, int64_t max_context_len,
                               bool enable_cuda_graph) {
  return with_paddle_errors([&]() -> std::vector<Tensor> {
    Call call(k_cache);
    core::paged_attn({FD_ATTENTION_ARGS, describe("k", k), describe("v", v), num_kv_heads,
                      block_size, max_context_len, enable_cuda_graph},
                     call)
        .run();
    return {call.result(Result::kOut, q.dtype())};
  });
}

std::vector<Shape> paged_shape(FD_INPUTS(Shape, MaybeShape), const MaybeShape&, const MaybeShape&) {
  return {q};
}

std::vector<DataType> dtype_of_q(FD_INPUTS(DataType, MaybeDataType), const MaybeDataType&,
                                 const MaybeDataType&) {
  return {q};
}

}  // namespace
}  // namespace fd::shim

using paddle::Optional;

PD_BUILD_OP(fd_ops_write_cache)
    .Inputs({"k", Optional("v"), "k_cache", Optional("v_cache"), Optional("k_scale"),
             Optional("v_scale"), "slots", Optional("q"), Optional("positions"),
             Optional("cos_sin")})
    .Attrs({"interleaved: bool"})
    .Outputs({"k_cache_out", Optional("v_cache_out"), Optional("k_scale_out"),
              Optional("v_scale_out"), Optional("q_out")})
    .SetInplaceMap({{"k_cache", "k_cache_out"},
                    {Optional("v_cache"), Optional("v_cache_out")},
                    {Optional("k_scale"), Optional("k_scale_out")},
                    {Optional("v_scale"), Optional("v_scale_out")},
                    {Optional("q"), Optional("q_out")}})
    .SetKernelFn(PD_KERNEL(fd::shim::write_cache));

PD_BUILD_OP(fd_ops_plan_attention)
    .Inputs({FD_INPUT_NAMES, Optional("buffer"), Optional("signature")})
    .Attrs({FD_OPTION_NAMES})
    .Outputs({"new_buffer", "new_signature", Optional("buffer_out"), Optional("signature_out")})
    .SetInplaceMap({{Optional("buffer"), Optional("buffer_out")},
                    {Optional("signature"), Optional("signature_out")}})
    .SetKernelFn(PD_KERNEL(fd::shim::plan_attention))
    .SetInferShapeFn(PD_INFER_SHAPE(fd::shim::plan_shapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(fd::shim::plan_dtypes));

// The buffer's scratch is written. Saying so keeps an executor from running two layers at once.
PD_BUILD_OP(fd_ops_attention)
    .Inputs({FD_INPUT_NAMES, Optional("buffer"), Optional("signature"), Optional("out")})
    .Attrs({FD_OPTION_NAMES, "return_lse: bool"})
    .Outputs({"new_out", "lse", Optional("buffer_out"), Optional("out_out")})
    .SetInplaceMap({{Optional("buffer"), Optional("buffer_out")},
                    {Optional("out"), Optional("out_out")}})
    .SetKernelFn(PD_KERNEL(fd::shim::attention))
    .SetInferShapeFn(PD_INFER_SHAPE(fd::shim::attention_shapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(fd::shim::attention_dtypes));

// The usual call of dynamic mode, where each output costs two microseconds, asked for or not.
PD_BUILD_OP(fd_ops_eager_attention)
    .Inputs({FD_INPUT_NAMES, Optional("buffer"), Optional("signature")})
    .Attrs({FD_OPTION_NAMES})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(fd::shim::eager_attention))
    .SetInferShapeFn(PD_INFER_SHAPE(fd::shim::eager_shape))
    .SetInferDtypeFn(PD_INFER_DTYPE(fd::shim::dtype_of_q));

PD_BUILD_OP(fd_ops_paged_attn)
    .Inputs({FD_INPUT_NAMES, Optional("k"), Optional("v")})
    .Attrs({FD_OPTION_NAMES, "num_kv_heads: int64_t", "block_size: int64_t",
            "max_context_len: int64_t", "enable_cuda_graph: bool"})
    .Outputs({"out", "k_cache_out", Optional("v_cache_out")})
    .SetInplaceMap({{"k_cache", "k_cache_out"}, {Optional("v_cache"), Optional("v_cache_out")}})
    .SetKernelFn(PD_KERNEL(fd::shim::paged_attn))
    .SetInferShapeFn(PD_INFER_SHAPE(fd::shim::paged_shape))
    .SetInferDtypeFn(PD_INFER_DTYPE(fd::shim::dtype_of_q));
