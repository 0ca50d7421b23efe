// A bfloat16 tensor-core matrix product, a[m, k] times b[n, k] transposed, that hands each finished tile to an epilogue.
//
//   using Gemm = cuco_ray::Gemm<>;
//
//   __global__ void __launch_bounds__(Gemm::threads, 1)
//   product(const __grid_constant__ Gemm gemm, cuco_ray::bf16* c) {
//     gemm.run([&](const cuco_ray::GemmTile& tile) { tile.store(c, gemm.n()); });
//   }
//
//   Gemm(ctx, {a, b, m, n, k}).launch(product, ctx.stream, c);      // in step(); any m; n and k multiples of 8
//
// Every thread calls run(), and block-wide code may come before and after it. The epilogue runs on a few spare warps
// while the next tile is multiplied, so it is the place to store to peers, signal and wait. In it, `tile` is both
// the data and the group of threads:
//
//   tile.row, tile.col, tile.rows, tile.cols        where it lies, cut at the edges
//   tile.store(matrix, stride)                      writes it to its place in a row-major matrix
//   tile.add(matrix, stride)                        adds it there, atomically
//   tile.for_each([&](int row, int col, cuco_ray::Bf16x8 v) { ... })       or eight columns at a time
//   tile.completes_rows(counters)                   true once all tiles of these rows are done
//   round.await(tile, peers), round.signal(tile, peer, slot), tile.sync(), tile.leader()
//
// Shared memory is busy, so read a tile once: loop over the peers inside for_each.
// Never call __syncthreads() or use ncclCoopCta() in a hook. The threads differ from tile to tile, so do not carry
// values between tiles in variables. No printf or other real call in the kernel: it slows the tensor cores.
#pragma once
#include <algorithm>
#include <climits>
#include <stdexcept>
#include <string>
#include <type_traits>

#include <cuco_ray/context.cuh>
#ifdef CUCO_SIM
#include <cuco_ray/gemm_sim.cuh>
#else
#include <cuco_ray/gemm_hopper.cuh>
#include <cuco_ray/gemm_portable.cuh>
#endif

namespace cuco_ray {

// `best` is wgmma and TMA on Hopper, and elsewhere `portable`: mma.sync and cp.async.
enum class GemmPath { best, portable };

// TileM is 128, or 64 for few rows or a short k. With Cluster = 2, pairs of blocks on Hopper share their loads of b.
template <int TileM = 128, int Cluster = 1, Activation Act = Activation::none, GemmPath Path = GemmPath::best>
class Gemm {
  static_assert(TileM == 64 || TileM == 128, "a tile has 64 or 128 rows");
  static_assert(Cluster == 1 || Cluster == 2, "a cluster has 1 or 2 blocks");
#ifdef CUCO_SIM
  using Loop = detail::SimulatedLoop<TileM, Act>;
#else
  using Loop = std::conditional_t<ptx::hopper && Path == GemmPath::best, detail::HopperLoop<TileM, Cluster, Act>,
                                  detail::PortableLoop<TileM, Act>>;
#endif

 public:
  static constexpr int threads = Loop::threads;

  // Cheap, so build it in step(), where sizes and addresses are current.
  Gemm(const Context& ctx, const GemmProblem& problem, GemmTuning tuning = {})
      : loop_(checked(problem), checked(tuning), blocks_for(ctx)), blocks_(blocks_for(ctx)) {}

  __host__ __device__ int m() const { return loop_.tiling.m; }
  __host__ __device__ int n() const { return loop_.tiling.n; }

  // Above every tile.index in a group of this size, whatever the tuning: the number of slots for a signal per tile.
  static constexpr int max_tiles(int64_t rows, int64_t n) {
    return int(detail::ceil_div<int64_t>(rows, TileM) * detail::ceil_div<int64_t>(n, Act == Activation::none ? 32 : 16));
  }

  // Starts kernel(*this, arguments...) with a block on each of the rank's SMs, all resident at once. The loop takes
  // the dynamic shared memory, and the kernel may declare 2 KiB of its own.
  template <class... Parameters, class... Arguments>
  void launch(void (*kernel)(Gemm, Parameters...), cudaStream_t stream, Arguments... arguments) const {
#ifdef CUCO_SIM
    kernel<<<blocks_, threads, 0, stream>>>(*this, arguments...);
#else
    cudaLaunchAttribute cluster{.id = cudaLaunchAttributeClusterDimension, .val = {.clusterDim = {Loop::cluster, 1, 1}}};
    const cudaLaunchConfig_t config{dim3(blocks_), dim3(threads), Loop::shared_bytes, stream, &cluster, Loop::cluster > 1};
    cudaError_t error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, Loop::shared_bytes);
    if (!error) error = cudaLaunchKernelEx(&config, kernel, *this, arguments...);
    if (error) throw std::runtime_error(std::string("Gemm::launch failed: ") + cudaGetErrorString(error));
#endif
  }

  template <class Epilogue> __device__ __forceinline__ void run(Epilogue epilogue) const {
    run(1, [&](int) { return GemmGroup{0, m()}; }, [](const GemmPlace&) {}, epilogue);
  }

  // Groups of rows in a chosen order, each with its own matrix of b and a size that only the device need know.
  //   group_at(g) -> GemmGroup     Any thread may ask, in order of g. It may wait for a peer, but not for a hook.
  //   ready(const GemmPlace&)      One thread, before the tile's rows of a are read: wait for them here.
  //   background(const GemmCrew&)  Does a slice of other work and says whether more is left. On Hopper it runs
  //                                between epilogues, and elsewhere to its end before the first tile.
  template <class GroupAt, class Ready, class Epilogue, class Background>
  __device__ __forceinline__ void run(int groups, GroupAt group_at, Ready ready, Epilogue epilogue, Background background) const {
    loop_.run(detail::TileWalk<Loop::cluster, GroupAt>(loop_.tiling, groups, group_at), ready, epilogue, background);
  }
  template <class GroupAt, class Ready, class Epilogue>
  __device__ __forceinline__ void run(int groups, GroupAt group_at, Ready ready, Epilogue epilogue) const {
    run(groups, group_at, ready, epilogue, [](const GemmCrew&) { return false; });
  }

 private:
  static int blocks_for(const Context& ctx) { return ctx.sms < Loop::cluster ? Loop::cluster : ctx.sms - ctx.sms % Loop::cluster; }

  static const GemmProblem& checked(const GemmProblem& p) {
    if (p.m < 0 || p.n <= 0 || p.k <= 0 || p.n % 8 || p.k % 8 || p.matrices <= 0)
      throw std::invalid_argument("Gemm needs n and k to be positive multiples of 8, but m, n and k are " +
                                  std::to_string(p.m) + ", " + std::to_string(p.n) + " and " + std::to_string(p.k) + ": pad them");
    if (p.m > INT_MAX / 2 || p.matrices * p.n > INT_MAX / 4 || p.k > INT_MAX / 2)
      throw std::invalid_argument("Gemm takes under 2^30 rows of a, 2^29 rows of b and 2^30 columns: split the product");
    if (uintptr_t(p.a) % 16 || uintptr_t(p.b) % 16) throw std::invalid_argument("Gemm needs a and b on 16-byte boundaries");
    return p;
  }

  static GemmTuning checked(GemmTuning tuning) {
    tuning.band = std::clamp(tuning.band, 1, 64);
    tuning.pace = std::clamp(tuning.pace, 0, 100);
    return tuning;
  }

  Loop loop_;
  int blocks_;
};

}  // namespace cuco_ray
