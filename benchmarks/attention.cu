// attention.cuh behind a C function, for attention.py.
#include <cuco_ray/attention.cuh>

using namespace cuco_ray;

// Attention asks a context only for its SMs.
struct SmsOnly : Context {
  Tensor tensor(const char*) override { return {}; }
  int64_t dim(const char*) override { return 0; }
  bool has_role(const char*) override { return false; }
  Tensor scratch(size_t) override { return {}; }
  cudaStream_t side_stream() override { return nullptr; }
};

extern "C" void attention(int causal, int portable, int sms, cudaStream_t stream, const bf16* q, const bf16* k, const bf16* v,
                          bf16* out, int heads, int kv_heads, int queries, int keys, int dim) {
  SmsOnly ctx;
  ctx.sms = sms;
  const AttentionArgs args{.q = q, .k = k, .v = v, .out = out, .heads = heads, .queries = queries, .keys = keys, .kv_heads = kv_heads};
  if (causal && portable) attend<AttentionMask::causal, AttentionPath::portable>(ctx, stream, dim, args);
  else if (causal) attend<AttentionMask::causal>(ctx, stream, dim, args);
  else if (portable) attend<AttentionPath::portable>(ctx, stream, dim, args);
  else attend(ctx, stream, dim, args);
}
