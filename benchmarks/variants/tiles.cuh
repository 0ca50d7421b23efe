// The seeds' tile loop with no peers and their tuning, for timing only.
#pragma once
#include <cuco_ray/gemm.cuh>
#include <cuco_ray/kernel.cuh>

using cuco_ray::bf16;
using Gemm = cuco_ray::Gemm<128, 0>;

__global__ void __launch_bounds__(Gemm::threads, 1) product(const __grid_constant__ Gemm gemm, bf16* c) {
  gemm.run([&](const cuco_ray::GemmTile& tile) { tile.store(c, gemm.n()); });
}

inline void multiply(cuco_ray::Context& ctx, const cuco_ray::GemmProblem& problem, bf16* c) {
  Gemm(ctx, problem, {.split = true}).launch(product, ctx.stream, c);
}
