// One iteration of preconditioned conjugate gradients. Dot products are fused into the passes, and stay on the device.
#include <cuco_ray/kernel.cuh>

#include <algorithm>
#include <stdexcept>

constexpr int kThreads = 256, kWarps = kThreads / 32;
struct Scalars { double pq, rz, rho; };  // each sum is cleared by a pass that does not use it

__device__ double warp_sum(double x) {
  for (int offset = 16; offset; offset /= 2) x += __shfl_xor_sync(0xffffffff, x, offset);
  return x;
}

__device__ void block_add(double* total, double x) {
  __shared__ double partial[kWarps];
  x = warp_sum(x);
  if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = x;
  __syncthreads();
  if (threadIdx.x < 32) {
    x = warp_sum(threadIdx.x < kWarps ? partial[threadIdx.x] : 0.0);
    if (threadIdx.x == 0) atomicAdd(total, x);
  }
}

// q = A p, and p . q. Sizes count pairs of cells.
__global__ void apply(const double2* __restrict__ diag, const double2* __restrict__ p, const double2* __restrict__ halo,
                      double2* __restrict__ q, Scalars* s, int width, int plane, int n) {
  if (blockIdx.x == 0 && threadIdx.x == 0) s->rz = 0;
  const double2 zero = make_double2(0, 0);
  double dot = 0;
  for (int i = blockIdx.x * kThreads + threadIdx.x; i < n; i += gridDim.x * kThreads) {
    const int at = i % plane, col = at % width;
    const double2 c = p[i], d = diag[i];
    const double2 below = i >= plane ? p[i - plane] : halo[at];
    const double2 above = i + plane < n ? p[i + plane] : halo[plane + at];
    const double2 south = at >= width ? p[i - width] : zero, north = at + width < plane ? p[i + width] : zero;
    const double west = col > 0 ? p[i - 1].y : 0.0, east = col + 1 < width ? p[i + 1].x : 0.0;
    const double2 v = make_double2(d.x * c.x - (below.x + above.x + south.x + north.x + west + c.y),
                                   d.y * c.y - (below.y + above.y + south.y + north.y + c.x + east));
    q[i] = v;
    dot += c.x * v.x + c.y * v.y;
  }
  block_add(&s->pq, dot);
}

// r -= alpha q, and r . (r / diag). x waits for the next pass, which reads p anyway.
__global__ void residual(const double2* __restrict__ diag, const double2* __restrict__ q, double2* __restrict__ r,
                         const double* rho, Scalars* s, double* alpha_out, int n) {
  const double pq = s->pq, alpha = pq > 0 ? *rho / pq : 0.0;
  if (blockIdx.x == 0 && threadIdx.x == 0) s->rho = *rho, *alpha_out = alpha;
  double dot = 0;
  for (int i = blockIdx.x * kThreads + threadIdx.x; i < n; i += gridDim.x * kThreads) {
    const double2 d = diag[i], v = q[i], old = r[i];
    const double2 next = make_double2(old.x - alpha * v.x, old.y - alpha * v.y);
    r[i] = next;
    dot += next.x * (next.x / d.x) + next.y * (next.y / d.y);
  }
  block_add(&s->rz, dot);
}

// x += alpha p, and p = r / diag + beta p.
__global__ void advance(const double2* __restrict__ diag, const double2* __restrict__ r, double2* __restrict__ x,
                        double2* __restrict__ p, double* rho, Scalars* s, const double* alpha_in, int n) {
  const double alpha = *alpha_in, rz = s->rz, beta = s->rho > 0 ? rz / s->rho : 0.0;
  if (blockIdx.x == 0 && threadIdx.x == 0) *rho = rz, s->pq = 0;
  for (int i = blockIdx.x * kThreads + threadIdx.x; i < n; i += gridDim.x * kThreads) {
    const double2 d = diag[i], v = r[i], c = p[i], old = x[i];
    x[i] = make_double2(old.x + alpha * c.x, old.y + alpha * c.y);
    p[i] = make_double2(v.x / d.x + beta * c.x, v.y / d.y + beta * c.y);
  }
}

struct Kernel {
  double2 *q, *halo;  // the halo is the plane below and then the plane above, and stays zero at the grid's ends
  Scalars* s;
  double* alpha;

  explicit Kernel(cuco_ray::Context& ctx) {
    if (ctx.dim("nx") % 2) throw std::runtime_error("nx must be even");
    const size_t plane_bytes = ctx.dim("ny") * ctx.dim("nx") * sizeof(double);
    cudaMalloc(&q, ctx.dim("nz") * plane_bytes);
    cudaMalloc(&halo, 2 * plane_bytes);
    cudaMalloc(&s, sizeof(Scalars));
    cudaMalloc(&alpha, sizeof(double));
    cudaMemset(halo, 0, 2 * plane_bytes);
    cudaMemset(s, 0, sizeof(Scalars));
    cudaDeviceSynchronize();
  }

  ~Kernel() {
    cudaFree(q);
    cudaFree(halo);
    cudaFree(s);
    cudaFree(alpha);
  }

  void step(cuco_ray::Context& ctx) {
    const int width = ctx.dim("nx") / 2, plane = ctx.dim("ny") * width, n = ctx.dim("nz") * plane;
    const int blocks = std::min<int>((n + kThreads - 1) / kThreads, 24 * ctx.sms);
    auto* diag = reinterpret_cast<const double2*>(ctx.tensor("diag").as<const double>());
    auto* x = reinterpret_cast<double2*>(ctx.tensor("x").as<double>());
    auto* r = reinterpret_cast<double2*>(ctx.tensor("r").as<double>());
    auto* p = reinterpret_cast<double2*>(ctx.tensor("p").as<double>());
    double* rho = ctx.tensor("rho").as<double>();

    ncclGroupStart();
    if (ctx.rank > 0) {
      ncclSend(p, 2 * plane, ncclDouble, ctx.rank - 1, ctx.comm, ctx.stream);
      ncclRecv(halo, 2 * plane, ncclDouble, ctx.rank - 1, ctx.comm, ctx.stream);
    }
    if (ctx.rank + 1 < ctx.ranks) {
      ncclSend(p + n - plane, 2 * plane, ncclDouble, ctx.rank + 1, ctx.comm, ctx.stream);
      ncclRecv(halo + plane, 2 * plane, ncclDouble, ctx.rank + 1, ctx.comm, ctx.stream);
    }
    ncclGroupEnd();
    apply<<<blocks, kThreads, 0, ctx.stream>>>(diag, p, halo, q, s, width, plane, n);
    ncclAllReduce(&s->pq, &s->pq, 1, ncclDouble, ncclSum, ctx.comm, ctx.stream);
    residual<<<blocks, kThreads, 0, ctx.stream>>>(diag, q, r, rho, s, alpha, n);
    ncclAllReduce(&s->rz, &s->rz, 1, ncclDouble, ncclSum, ctx.comm, ctx.stream);
    advance<<<blocks, kThreads, 0, ctx.stream>>>(diag, r, x, p, rho, s, alpha, n);
  }
};
CUCO_KERNEL(Kernel)
