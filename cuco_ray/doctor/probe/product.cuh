// This rank's product, the plain way, so that each probe differs from the baseline in one thing only.
#pragma once
#include <cuco_ray/kernel.cuh>
#include <cuda_bf16.h>

struct Product {
  const __nv_bfloat16 *a, *b;
  __nv_bfloat16 *c, *mine;
  int m, n, k;

  explicit Product(cuco_ray::Context& ctx)
      : a(ctx.tensor("a").as<__nv_bfloat16>()), b(ctx.tensor("b").as<__nv_bfloat16>()),
        c(ctx.tensor("c").as<__nv_bfloat16>()), m(ctx.dim("m")), n(ctx.dim("n")), k(ctx.dim("k")) {
    mine = c + ctx.rank * m * n;
  }

  __device__ __nv_bfloat16 at(int i) const {
    float sum = 0;
    for (int j = 0; j < k; ++j) sum += __bfloat162float(a[i / n * k + j]) * __bfloat162float(b[i % n * k + j]);
    return __float2bfloat16(sum);
  }

  void gather(cuco_ray::Context& ctx) const { ncclAllGather(mine, c, m * n, ncclBfloat16, ctx.comm, ctx.stream); }
};
