#include "product.cuh"

#include <cuco_ray/blas.cuh>

struct Kernel {
  cuco_ray::Blas blas;

  explicit Kernel(cuco_ray::Context& ctx) : blas(ctx) {}

  void step(cuco_ray::Context& ctx) {
    const Product p(ctx);
    blas.linear(p.a, p.b, p.mine, p.m, p.n, p.k);
    p.gather(ctx);
  }
};
CUCO_KERNEL(Kernel)
