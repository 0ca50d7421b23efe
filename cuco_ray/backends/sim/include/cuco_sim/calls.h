// What a kernel's code asks of the simulator's runtime. The stand-ins and the twins of header parts build on it.
#pragma once
#include <cstddef>
#include <cstdint>

#include "cuda_api.h"
#include "nccl_api.h"

namespace cuda {
enum memory_order {
  memory_order_relaxed,
  memory_order_consume,
  memory_order_acquire,
  memory_order_release,
  memory_order_acq_rel,
  memory_order_seq_cst,
  relaxed = 0,
  consume,
  acquire,
  release,
  acq_rel,
  seq_cst
};
enum thread_scope { thread_scope_system, thread_scope_device, thread_scope_block, thread_scope_thread = 10 };
}  // namespace cuda

namespace cuco_sim {

constexpr int max_ranks = 8;
// `extern __shared__ T name[]` is rewritten to an array of this length, by which the runtime knows it.
constexpr size_t dynamic_shared_length = 262147;

[[noreturn]] void unsupported(const char* construct);

// Names the calling thread's wait in the report of a hang, until it is called with null. -1 stands for no peer.
void waiting_for(const char* what, int peer = -1, int counter = 0, uint64_t expected = 0);
void sleep(double microseconds);
uint64_t nanoseconds();

// Barriers and warps
int sync_block(int vote, int line = 0);  // returns the sum of the votes. A warp's lanes must come from one line
void barrier_sync(int id, int threads);
void barrier_arrive(int id, int threads);
unsigned warp_gather(unsigned mask, uint64_t value, uint64_t* lanes);  // returns the lanes that took part
unsigned active_lanes();
void cluster_arrive(bool releases);
unsigned* grid_counter();
__attribute__((const)) int lane();

// Atomics. Values travel as their bits.
using Update = uint64_t (*)(uint64_t old, uint64_t operand);
void fence(cuda::memory_order order, cuda::thread_scope scope);
uint64_t atomic_load(const volatile void* at, int bytes, cuda::memory_order, cuda::thread_scope);
void atomic_store(volatile void* at, int bytes, uint64_t value, cuda::memory_order, cuda::thread_scope);
uint64_t atomic_swap_if(volatile void* at, int bytes, uint64_t expected, uint64_t value, cuda::memory_order,
                        cuda::thread_scope);
uint64_t atomic_update(volatile void* at, int bytes, Update, uint64_t operand, bool integer, cuda::memory_order,
                       cuda::thread_scope);
void uncached_load(void* to, const void* from, size_t bytes);

// Copies to shared memory that land when the thread waits for their batch, and not before.
void copy_later(void* to, const void* from, size_t bytes, size_t zeros);
void commit_copies();
void finish_copies(size_t batches_left);  // of those committed

// Numbers and matrices
enum class Type { f64, f32, f16, bf16, e4m3, e5m2, i8, u8, i32, u32, i64, u64 };
__attribute__((const)) float widen(Type type, unsigned bits);
__attribute__((const)) unsigned narrow(Type type, double value);  // to nearest even; fp8 saturates

struct Matrix {
  const void* data;
  Type type;
  ptrdiff_t row_stride, col_stride;  // in elements
};
void mma(int m, int n, int k, Matrix a, Matrix b, Matrix c, bool accumulate);
void charge_tensor(double flops);

// One lane's part of a wmma product: D = A B + C.
struct Fragments {
  int m, n, k;
  Type input, c_type, d_type;
  const void *a, *b, *c;
  void* d;
};
void warp_mma(const Fragments& mine);
void check_tile(const void* data, size_t stride_bytes);  // of a wmma load or store
// The row-major index, in a tile of `cols` columns, of a lane's i-th element. Accumulators have the GPU's layout.
constexpr int fragment_index(int lane, int i, int rows, int cols, bool accumulator) {
  if (accumulator && rows == 16 && cols == 16)
    return (lane / 4 + (i & 2) * 4) * 16 + lane % 4 * 2 + (i & 1) + (i & 4) * 2;
  return lane * (rows * cols / 32) + i;
}

// Launches. Every thread calls run(closure); the runtime calls drop(closure) when no launch needs it any more.
struct Launch {
  dim3 grid, block;
  size_t shared_bytes = 0;
  cudaStream_t stream = nullptr;
  bool cooperative = false;
  bool early = false;  // it may start before the stream's last kernel has ended
  dim3 cluster;
  size_t static_shared_limit = 0;  // the runtime's own
};
void wait_for_last_kernel();
// rewrite.py adds the calls of these two.
void check_launch_bounds(int threads, int blocks = 0, int cluster_blocks = 0);
void declare_cluster(unsigned x, unsigned y = 1, unsigned z = 1);
// Finds how to launch a kernel of which only the address is left, or with `launcher`, notes that.
using Launcher = cudaError_t (*)(const Launch&, const void* kernel, void** arguments);
Launcher launcher_of(const void* kernel, Launcher launcher = nullptr);
cudaError_t launch(const Launch&, const void* kernel, void* closure, size_t bytes, void (*run)(void*),
                   void (*drop)(void*));

// A library's work as one operation of the stream. It takes the time of moving `bytes` through the GPU's memory.
void enqueue_work(const char* what, cudaStream_t, double bytes, void* closure, void (*run)(void*), void (*drop)(void*));

// NCCL's device API
__attribute__((pure)) char* window_pointer(ncclWindow_t window, size_t offset, int lsa_rank);
__attribute__((pure)) char* local_pointer(ncclWindow_t window, size_t offset);
__attribute__((pure)) char* peer_pointer(ncclWindow_t window, size_t offset, int world_rank);
__attribute__((pure)) char* multimem_pointer(ncclWindow_t window, size_t offset, ncclMultimemHandle handle);
__attribute__((const)) int world_rank();
int multimem_read(const void* at, void* each, size_t bytes);
void multimem_write(void* at, const void* value, size_t bytes);
void multimem_increase(void* at, int bytes, uint64_t value, cuda::memory_order order);

struct Place {
  ncclWindow_t window = nullptr;
  size_t offset = 0;
};
struct Transfer {
  int context, peer;  // the peer's world rank
  Place to, from;     // with no source window, `value` is sent
  size_t bytes = 0;
  uint64_t value = 0;
  bool get = false;
  Place signal, counter;
  uint64_t increment = 0;
  bool strong = false, release = false;
};
void gin_post(const Transfer& transfer);
void gin_flush(int context, cuda::memory_order order);
void wait_at_least(const uint64_t* signal, uint64_t least, int bits, cuda::memory_order order);

}  // namespace cuco_sim

// CUDA's intrinsics for shared addresses and clusters
__attribute__((const)) size_t __cvta_generic_to_shared(const void* pointer);
void* __cvta_shared_to_generic(size_t address);
unsigned __isShared(const void* pointer);
void* __cluster_map_shared_rank(const void* pointer, unsigned rank);
dim3 __clusterDim();
unsigned __clusterRelativeBlockRank();
void __cluster_barrier_wait();
