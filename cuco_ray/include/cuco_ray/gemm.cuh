// A persistent tensor-core matrix product that hands each finished tile to an epilogue.
// It is about as fast as cuBLAS (wgmma and TMA on Hopper), so do not write your own tile loop. The epilogue runs on three
// spare warps while the next tile is multiplied: stores to peers, signals and waits made there are hidden, as long as
// they take less than a tile's time. Splitting cuBLAS into chunks, with copies beside them, gains nothing.
//
// Declare the kernel as the example does. Every thread calls run(), and block-wide code may come before and after it.
// In the epilogue, `tile` is both the data and a group for the channel. The threads differ from tile to tile (the whole
// block runs its last epilogue), so carry no values between tiles, and never use __syncthreads() or ncclCoopCta() in a
// hook. Shared memory is busy: one pass over a tile with several destinations beats several passes. Index with int64_t.
// Call nothing that is not inlined, such as printf: it slows the tensor cores.
//
// Example: c = the previous rank's a times its b transposed.
//   #include <cuco_ray/channel.cuh>
//   #include <cuco_ray/gemm.cuh>
//
//   CUCO_DIRECTIVE(lsa, warp, fused, peer, 16384);
//   CUCO_KNOB(band, 8, 2, 4, 8, 16);
//   using cuco_ray::bf16;
//   using Channel = cuco_ray::Channel<Directive>;
//   using Gemm = cuco_ray::Gemm<128, 0>;
//
//   __global__ void __launch_bounds__(Gemm::threads, 1)
//   pass_product(const __grid_constant__ Gemm gemm, const __grid_constant__ Channel channel, cuco_ray::Buffer<bf16> c) {
//     auto round = channel.begin();
//     const int next = (channel.rank + 1) % channel.ranks;
//     gemm.run([&](const cuco_ray::GemmTile& tile) {
//       round.await(tile, next);  // free after the first time
//       tile.store(c.on(next), gemm.n());
//     });
//     round.close(ncclCoopCta());
//   }
//
//   struct Kernel {
//     Channel channel;
//     cuco_ray::Buffer<bf16> c;
//
//     explicit Kernel(cuco_ray::Context& ctx) : channel(ctx), c(ctx, "c") {}
//
//     void step(cuco_ray::Context& ctx) {
//       const int64_t m = ctx.dim("m"), n = ctx.dim("n"), k = ctx.dim("k");
//       const Gemm gemm(ctx, {ctx.tensor("a").as<bf16>(), ctx.tensor("b").as<bf16>(), m, n, k},
//                       {.band = band, .pace = 70});
//       gemm.launch(pass_product, ctx.stream, channel, c);
//     }
//   };
//   CUCO_KERNEL(Kernel)
#pragma once
#include <algorithm>
#include <climits>
#include <stdexcept>
#include <string>
#include <type_traits>

#include <cuco_ray/context.cuh>
#include <cuco_ray/gemm_hopper.cuh>
#include <cuco_ray/gemm_portable.cuh>

namespace cuco_ray {

// `best` is wgmma and TMA on Hopper, and elsewhere `portable`: mma.sync and cp.async.
enum class GemmPath { best, portable };

namespace detail {

template <class Loop, class Finish> struct Finished {
  const Loop& loop;
  Finish finish;

  template <class Epilogue> __device__ __forceinline__ void run(Epilogue epilogue) const {
    const int rows = loop.tiling.share_rows;
    run(loop.tiling.shares, [&](int share) { return GemmGroup{share * rows, rows}; }, [](const GemmPlace&) {}, epilogue);
  }
  template <class GroupAt, class Ready, class Epilogue, class Background = Idle>
  __device__ __forceinline__ void run(int groups, GroupAt group_at, Ready ready, Epilogue epilogue, Background background = {}) const {
    loop.run(TileWalk<GroupAt>(loop.tiling, loop.cluster(), groups, group_at), ready, finish, epilogue, background);
  }
};

}  // namespace detail

// TileM is 128, or 64 for few rows or a short k. With Cluster = 2, pairs of blocks on Hopper share their loads of b;
// 0 chooses for each launch.
template <int TileM = 128, int Cluster = 1, Activation Act = Activation::none, GemmPath Path = GemmPath::best,
          class Format = GemmFormat<>>
class Gemm {
 public:
  using In = typename Format::In;
  using Out = typename Format::Out;
  using Tile = GemmTileOf<Out>;

 private:
  static_assert(TileM == 64 || TileM == 128, "a tile has 64 or 128 rows");
  static_assert(Cluster >= 0 && Cluster <= 2, "a cluster has 1 or 2 blocks, and 0 chooses");
  static_assert(std::is_same_v<In, bf16> || std::is_same_v<In, fp16> || std::is_same_v<In, fp8>, "operands are bf16, fp16 or fp8");
  static_assert(std::is_same_v<Out, bf16> || std::is_same_v<Out, fp16> || std::is_same_v<Out, float>, "tiles are bf16, fp16 or float");
  static_assert(sizeof(In) == 2 || !Format::b_by_k, "the tensor cores take fp8 only in the nt layout");
  static_assert(Act == Activation::none || (sizeof(In) == 2 && sizeof(Out) == 2 && !Format::b_by_k),
                "swiglu needs 16-bit operands and tiles, in the nt layout");
  using Loop = std::conditional_t<ptx::hopper && Path == GemmPath::best, detail::HopperLoop<TileM, Cluster, Act, Format>,
                                  detail::PortableLoop<TileM, Act, Format>>;

 public:
  static constexpr int threads = Loop::threads, tile_m = TileM;

  // Cheap, so build it in step(), where sizes and addresses are current.
  Gemm(const Context& ctx, const GemmProblemOf<In>& problem, GemmTuning tuning = {})
      : loop_(checked(problem), checked(tuning), ctx.sms), blocks_(std::max(ctx.sms / loop_.cluster(), 1) * loop_.cluster()) {}

  __host__ __device__ int m() const { return loop_.tiling.m; }
  __host__ __device__ int n() const { return loop_.tiling.n; }
  __host__ __device__ int k() const { return loop_.tiling.k; }
  __host__ __device__ int tile_n() const { return loop_.tiling.cols; }
  __host__ __device__ int cluster() const { return loop_.cluster(); }

  // Share s of the rows, counted round the ring: s may be any number from 0.
  __host__ __device__ GemmGroup share(int s) const { return {s % loop_.tiling.shares * loop_.tiling.share_rows, loop_.tiling.share_rows}; }

  // Above every tile.index in a group of this size, whatever the tuning: the number of slots for a signal per tile.
  __host__ __device__ static constexpr int max_tiles(int64_t rows, int64_t n) {
    return int(detail::ceil_div<int64_t>(rows, TileM) * detail::ceil_div<int64_t>(n, Act == Activation::none ? 32 : 16)) * sizeof(Out) / 2;
  }

  // Starts kernel(*this, arguments...) with a block on each of the rank's SMs, all resident at once. The loop takes
  // the dynamic shared memory, and the kernel may declare 2 KiB of its own.
  template <class... Parameters, class... Arguments>
  void launch(void (*kernel)(Gemm, Parameters...), cudaStream_t stream, Arguments... arguments) const {
    cudaLaunchAttribute cluster{.id = cudaLaunchAttributeClusterDimension, .val = {.clusterDim = {unsigned(loop_.cluster()), 1, 1}}};
    const cudaLaunchConfig_t config{dim3(blocks_), dim3(threads), Loop::shared_bytes, stream, &cluster, loop_.cluster() > 1};
    cudaError_t error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, Loop::shared_bytes);
    if (!error) error = cudaLaunchKernelEx(&config, kernel, *this, arguments...);
    if (error) throw std::runtime_error(std::string("Gemm::launch failed: ") + cudaGetErrorString(error));
  }

  // Every thread calls it. epilogue(const Tile&) gets each finished tile.
  template <class Epilogue> __device__ __forceinline__ void run(Epilogue epilogue) const { with(detail::Unchanged()).run(epilogue); }

  // Groups of rows in a chosen order, each with its own matrix of b and a size that only the device need know.
  // Blocks take the tiles in turn, group after group, and each block runs its own in order.
  //   group_at(g) -> GemmGroup     One thread or several ask, in order of g. It may wait for a peer, but not for a hook.
  //   ready(const GemmPlace&)      One thread, before each tile's rows of a are read, and up to a tile ahead of the
  //                                product: wait for them here, as ncclCoopThread().
  //   background(const GemmCrew&)  Does a microsecond or two of other work and says whether more is left. On Hopper
  //                                the epilogue's warps call it whenever no tile waits, from the start and until it
  //                                returns false. Elsewhere it runs to its end before the first tile.
  template <class GroupAt, class Ready, class Epilogue, class Background = detail::Idle>
  __device__ __forceinline__ void run(int groups, GroupAt group_at, Ready ready, Epilogue epilogue, Background background = {}) const {
    with(detail::Unchanged()).run(groups, group_at, ready, epilogue, background);
  }

  // gemm.with(finish).run(...) puts finish(row, col, float sum) in the tile in place of each sum, before it is rounded:
  // a bias, an activation, GemmScales. It runs on the multiplying warps, after ready(), and more than once for
  // some places, so keep it short and free of side effects. It gets no place outside the result.
  template <class Finish> __device__ __forceinline__ auto with(Finish finish) const {
    return detail::Finished<Loop, Finish>{loop_, finish};
  }

 private:
  static const GemmProblemOf<In>& checked(const GemmProblemOf<In>& p) {
    const auto refuse = [&](const std::string& need, const char* cure) {
      throw std::invalid_argument("Gemm needs " + need + ", but m, n and k are " + std::to_string(p.m) + ", " +
                                  std::to_string(p.n) + " and " + std::to_string(p.k) + ": " + cure);
    };
    if (p.shares <= 0 || p.m % p.shares) refuse("m to be a multiple of its " + std::to_string(p.shares) + " shares", "pad it");
    if (p.m < 0 || p.n <= 0 || p.k <= 0 || p.matrices <= 0) refuse("positive n, k and matrices", "skip an empty product");
    if (Format::a_by_k ? p.n % 8 || p.m / p.shares % 8 : p.n % 8 || p.k % (16 / sizeof(In)))
      refuse(Format::a_by_k ? "n and each share of m to be multiples of 8" : "n and k to be multiples of 8 (k of 16 for fp8)", "pad them");
    if (p.m > INT_MAX / 2 || p.matrices * p.n > INT_MAX / 4 || p.k > INT_MAX / 2)
      refuse("m and k under 2^30, and matrices * n under 2^29", "split the product");
    uintptr_t addresses = uintptr_t(p.a) | uintptr_t(p.b);
    int sources = 0;
    for (int i = 0; i < p.max_sources; ++i)
      addresses |= uintptr_t(p.sources[i]), sources += p.sources[i] && unsigned(p.first_source + i) < unsigned(p.shares);
    if (addresses % 16) throw std::invalid_argument("Gemm needs a, b and the sources on 16-byte boundaries");
    if (!p.a && p.m && sources < p.shares) throw std::invalid_argument("Gemm needs a, or a source for every share");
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

// The same for other types and layouts: GemmOf<fp8>, GemmOf<bf16, GemmLayout::tn, float>.
template <class In, GemmLayout Layout = GemmLayout::nt, class Out = std::conditional_t<sizeof(In) == 2, In, bf16>,
          int TileM = 128, int Cluster = 0, GemmPath Path = GemmPath::best>
using GemmOf = Gemm<TileM, Cluster, Activation::none, Path, GemmFormat<In, Layout, Out>>;

}  // namespace cuco_ray
