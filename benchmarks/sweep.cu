// Times many kernels in one process, on ranks that share a GPU, and compares each with a reference kernel.
// sweep.py writes its script. Usage: sweep RANKS SMS SCRIPT LOCK SECONDS
#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <filesystem>
#include <fstream>
#include <map>
#include <string>
#include <sys/file.h>
#include <thread>
#include <unistd.h>
#include <vector>

#include <cuco_ray/context.cuh>

#define OK(call) \
  if (int code = int(call)) fprintf(stderr, "%s failed with %d, %s\n", #call, code, stall->what), fflush(stdout), _exit(2)
#define DRIVER(name, ...) OK(reinterpret_cast<decltype(&name)>(dlsym(dlopen("libcuda.so.1", RTLD_NOW), #name))(__VA_ARGS__))

constexpr int max_ranks = 8;
cuco_ray::Stall no_stall, *stall = &no_stall;
int ranks;

#include "sweep_nccl.cuh"

// Keeps its threads awake: one that has just woken launches slowly.
void meet() {
  static std::atomic<uint64_t> arrivals;
  for (const uint64_t all = (arrivals++ / ranks + 1) * ranks; arrivals < all;) std::this_thread::yield();
}

// Near enough to normal, from the sum of four bytes of a hash; with a negative scale, above 0. Integers are below it.
template <class T> __global__ void fill(T* data, int64_t count, uint64_t seed, float scale) {
  for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    uint64_t bits = (i + seed) * 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 31) * 0xbf58476d1ce4e5b9;
    const float value = scale * (int(__dp4a(uint32_t(bits >> 32), 0x01010101u, 0u)) - 510) / 148;
    if constexpr (std::is_integral_v<T>) data[i] = scale ? (bits >> 32) % uint32_t(scale) : 0;
    else data[i] = T(scale < 0 ? fabsf(value) - scale / 8 : value);
  }
}

template <class T> __device__ bool is_poison(T value) {
  uint64_t bits = ~uint64_t{0};
  memcpy(&bits, &value, sizeof value);
  return !~bits;
}

// The largest difference, and the reference's largest value. A NaN counts as infinitely wrong, unless it is the poison
// and both have left it, as in a root's output on other ranks.
template <class T> __global__ void compare(const T* data, const T* reference, int64_t count, float* largest) {
  float difference = 0, value = 0;
  for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    if (is_poison(data[i]) && is_poison(reference[i])) continue;
    const float here = fabsf(float(data[i]) - float(reference[i]));
    difference = fmaxf(difference, here == here ? here : 1e30f), value = fmaxf(value, fabsf(float(reference[i])));
  }
  for (int i = 0; i < 2; ++i) {
    const int bits = __reduce_max_sync(~0u, __float_as_int(i ? value : difference));
    if (threadIdx.x % 32 == 0) atomicMax(reinterpret_cast<int*>(largest + i), bits);
  }
}

__global__ void flush(const uint4* zeros, int64_t count) {
  for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
    if (zeros[i].x) __trap();
}

// Lets all ranks go together, once the hosts have enqueued the step.
__global__ void gate(volatile unsigned* enqueued, unsigned* arrivals, unsigned number, int ranks) {
  while (*enqueued < number) {}
  atomicAdd(arrivals, 1);
  while (*static_cast<volatile unsigned*>(arrivals) < number * ranks) {}
}

template <class Action> void with_type(const std::string& type, Action action) {
  if (type == "bfloat16") action(__nv_bfloat16());
  else if (type == "float16") action(__half());
  else if (type == "float32") action(float());
  else if (type == "float64") action(double());
  else if (type == "int64") action(int64_t());
  else if (type == "int32") action(int32_t());
  else if (type == "int16") action(int16_t());
  else if (type == "int8") action(int8_t());
  else if (type == "uint8" || type == "bool") action(uint8_t());
  else action(__nv_fp8_e4m3());
}

struct Shared {
  unsigned *enqueued, *arrivals;
  uint4* zeros;
  size_t zero_bytes;
  std::atomic<int> first_steps;
  float times[max_ranks], errors[max_ranks];
} shared;

struct Rank : cuco_ray::Context {
  struct Array {
    cuco_ray::Tensor tensor;
    size_t capacity, count;
    void* reference;
    std::string type;
    bool output, updated, used;
  };
  struct Instance {
    void* kernel;
    void (*step)(void*, cuco_ray::Context&);
  };
  CUgreenCtx slice;
  std::map<std::string, Array> arrays;
  std::map<std::string, int64_t> dims;
  std::map<std::string, Instance> instances;
  std::map<std::string, void*> libraries;
  std::multimap<size_t, cuco_ray::Tensor> taken, spare;  // scratch, by size
  cudaEvent_t start, stop;
  float* largest;
  unsigned gates = 0;
  int runs = 0;

  cuco_ray::Tensor tensor(const char* name) override { return arrays.at(name).tensor; }
  int64_t dim(const char* name) override { return dims[name]; }
  bool has_role(const char*) override { return true; }
  // Windows are slow to make, so those of instances that are gone serve again.
  cuco_ray::Tensor scratch(size_t bytes) override {
    const auto found = spare.lower_bound(bytes);
    const bool fits = found != spare.end() && found->first <= 2 * bytes + (2 << 20);
    const cuco_ray::Tensor t = fits ? found->second : window(std::max<size_t>(bytes, 2 << 20));
    if (fits) spare.erase(found);
    taken.emplace(t.bytes, t);
    OK(cudaMemsetAsync(t.data, 0, t.bytes, stream));
    OK(cudaStreamSynchronize(stream));
    return {t.data, bytes, t.window};
  }
  void restart() { instances.clear(), spare.merge(taken); }
  cuco_ray::Tensor window(size_t bytes) {
    cuco_ray::Tensor t{nullptr, bytes, nullptr};
    const size_t padded = (bytes + 4095) / 4096 * 4096;
    OK(ncclMemAlloc(&t.data, padded));
    OK(cudaMemsetAsync(t.data, 0, padded, stream));
    OK(cudaStreamSynchronize(stream));
    OK(ncclCommWindowRegister(comm, t.data, padded, &t.window, NCCL_WIN_COLL_SYMMETRIC));
    return t;
  }
  cudaStream_t side_stream() override {
    CUstream created;
    DRIVER(cuGreenCtxStreamCreate, &created, slice, CU_STREAM_NON_BLOCKING, 0);
    return created;
  }
  void settle() {
    OK(cudaStreamSynchronize(stream));
    meet();
  }

  // An array keeps its memory, and kernels their instances, while it fits.
  void declare(std::istream& script) {
    std::string name, type;
    size_t count;
    float scale;
    bool ordinary, updated;
    script >> name >> type >> count >> scale >> ordinary >> updated;
    Array& array = arrays[name];
    with_type(type, [&]<class T>(T) {
      const size_t bytes = count * sizeof(T);
      if (bytes > array.capacity || ordinary != !array.tensor.window) {
        array = {{}, bytes}, restart();
        if (!ordinary) array.tensor = window(bytes);
        else OK(cudaMalloc(&array.tensor.data, bytes));
      }
      array.tensor.bytes = bytes, array.count = count, array.type = type, array.output = scale == 0;
      array.updated = updated, array.used = true;
      if ((array.output || updated) && !array.reference) OK(cudaMalloc(&array.reference, array.capacity));
      fill<<<4 * sms, 512, 0, stream>>>(array.tensor.as<T>(), count, std::hash<std::string>()(name) + (uint64_t(rank) << 40), scale);
    });
    settle();
  }

  // A copy for each rank keeps the kernel's statics private.
  Instance& instance(const std::string& path) {
    if (!libraries[path]) {
      const std::string copy = path + "." + std::to_string(getpid()) + "." + std::to_string(rank);
      std::filesystem::copy_file(path, copy);
      libraries[path] = dlopen(copy.c_str(), RTLD_NOW | RTLD_LOCAL);
      std::filesystem::remove(copy);
      OK(!libraries[path] && fputs(dlerror(), stderr) >= 0);
    }
    if (!instances.contains(path)) {
      const auto create = reinterpret_cast<void* (*)(cuco_ray::Context&)>(dlsym(libraries[path], "cuco_create"));
      instances[path] = {create(*this), reinterpret_cast<decltype(Instance::step)>(dlsym(libraries[path], "cuco_step"))};
    }
    settle();
    return instances[path];
  }

  void poison() {
    for (auto& [name, array] : arrays)
      if (array.used && array.output) OK(cudaMemsetAsync(array.tensor.data, 0xff, array.tensor.bytes, stream));
  }

  // Keeps the outputs as the reference, or returns their largest difference from it over its largest value.
  float inspect(bool keep) {
    OK(cudaMemsetAsync(largest, 0, 2 * sizeof(float), stream));
    for (auto& [name, array] : arrays) {
      if (!array.used || !(array.output || array.updated)) continue;
      if (keep) OK(cudaMemcpyAsync(array.reference, array.tensor.data, array.tensor.bytes, cudaMemcpyDeviceToDevice, stream));
      with_type(array.type, [&]<class T>(T) {
        compare<<<4 * sms, 512, 0, stream>>>(array.tensor.as<T>(), static_cast<T*>(array.reference), array.count, largest);
      });
    }
    float found[2];
    OK(cudaMemcpyAsync(found, largest, sizeof found, cudaMemcpyDeviceToHost, stream));
    settle();
    return std::min(found[0] / std::max(found[1], 1e-20f), 1e30f);
  }

  // A step without its host NCCL calls, so that cuBLAS loads its modules while no kernel waits for a peer.
  void warm(std::istream& script) {
    std::string path;
    script >> path;
    const Instance& kernel = instance(path);
    dry = true;
    kernel.step(kernel.kernel, *this);
    dry = false;
    settle();
  }

  void run(std::istream& script) {
    std::string label, path;
    bool reference;
    int samples;
    script >> label >> path >> reference >> samples;
    const Instance& kernel = instance(path);
    direct.on = dims["direct_sends"], direct.rank = rank, direct.lane.sms = sms;

    // cuBLAS may load a module at a new size, which waits for every kernel on the GPU. So rank 0 goes first.
    ++runs;
    const auto patience = std::chrono::steady_clock::now() + std::chrono::milliseconds(500);
    while (rank && shared.first_steps < runs && std::chrono::steady_clock::now() < patience) std::this_thread::yield();
    poison();
    kernel.step(kernel.kernel, *this);
    if (rank == 0) ++shared.first_steps;
    settle();
    float error = inspect(reference);

    std::vector<float> times;
    for (int sample = 0; sample < samples; ++sample) {
      if (sample == samples - 1) poison();
      flush<<<4 * sms, 512, 0, stream>>>(shared.zeros + rank * (shared.zero_bytes / 16 / ranks), shared.zero_bytes / 16 / ranks);
      gate<<<1, 1, 0, stream>>>(shared.enqueued, shared.arrivals, ++gates, ranks);
      OK(cudaEventRecord(start, stream));
      kernel.step(kernel.kernel, *this);
      OK(cudaEventRecord(stop, stream));
      meet();
      *static_cast<volatile unsigned*>(shared.enqueued) = gates;
      OK(cudaStreamSynchronize(stream));
      OK(cudaEventElapsedTime(&shared.times[rank], start, stop));
      meet();
      times.push_back(1000 * *std::max_element(shared.times, shared.times + ranks));
      std::this_thread::sleep_for(std::chrono::microseconds(3 * int(times.back())));  // or the card slows to its power limit
      meet();
    }
    const bool drifts = std::ranges::any_of(arrays, [](const auto& each) { return each.second.used && each.second.updated; });
    shared.errors[rank] = drifts ? error : std::max(error, inspect(false));
    meet();
    std::sort(times.begin(), times.end());
    if (rank == 0) printf("%s %.2f %.2g\n", label.c_str(), times[samples / 2], *std::max_element(shared.errors, shared.errors + ranks));
    fflush(stdout);
  }

  void follow(const char* path) {
    std::ifstream script(path);
    for (std::string command, name; script >> command;) {
      if (command == "dim") script >> name, script >> dims[name];
      else if (command == "tensor") declare(script);
      else if (command == "run") run(script);
      else if (command == "warm") warm(script);
      else if (command == "restart") restart();
      else
        for (auto& [name, array] : arrays) array.used = false;
    }
  }
};

int main(int, char** argv) {
  // Several processes may start together, since that is slow. They then take turns.
  const int lock = open(argv[4], O_CREAT | O_RDWR, 0600);
  flock(lock, LOCK_SH);
  ranks = atoi(argv[1]);
  OK(cudaSetDevice(0));
  OK(cudaHostAlloc(&stall, sizeof *stall, cudaHostAllocMapped));
  OK(cudaHostAlloc(&shared.enqueued, sizeof(unsigned), cudaHostAllocMapped));
  *stall = {}, *shared.enqueued = 0;
  cudaDeviceProp device;
  OK(cudaGetDeviceProperties(&device, 0));
  shared.zero_bytes = 2 * size_t(device.l2CacheSize);
  OK(cudaMalloc(&shared.zeros, shared.zero_bytes + sizeof(unsigned)));
  OK(cudaMemset(shared.zeros, 0, shared.zero_bytes + sizeof(unsigned)));
  shared.arrivals = reinterpret_cast<unsigned*>(shared.zeros + shared.zero_bytes / 16);
  OK(cudaMalloc(&DirectSends::inboxes, ranks * ranks * sizeof(Inbox)));
  OK(cudaMemset(DirectSends::inboxes, 0, ranks * ranks * sizeof(Inbox)));
  CUdevResource all, slices[max_ranks];
  unsigned count = ranks;
  DRIVER(cuDeviceGetDevResource, 0, &all, CU_DEV_RESOURCE_TYPE_SM);
  DRIVER(cuDevSmResourceSplitByCount, slices, &count, &all, nullptr, 0, atoi(argv[2]));
  ncclUniqueId id;
  OK(ncclGetUniqueId(&id));
  printf("# %s\n", device.name);

  std::vector<std::jthread> threads;
  for (int rank = 0; rank < ranks; ++rank)
    threads.emplace_back([&, rank] {
      Rank r;
      r.rank = r.local_rank = rank, r.ranks = r.local_ranks = ranks, r.sms = slices[rank].sm.smCount;
      r.gin = r.multimem = false, r.watchdog = {stall, 2'000'000'000};
      OK(cudaSetDevice(0));
      CUdevResourceDesc description;
      DRIVER(cuDevResourceGenerateDesc, &description, &slices[rank], 1);
      DRIVER(cuGreenCtxCreate, &r.slice, description, 0, CU_GREEN_CTX_DEFAULT_STREAM);
      r.stream = r.side_stream();
      OK(cudaEventCreate(&r.start));
      OK(cudaEventCreate(&r.stop));
      OK(cudaMalloc(&r.largest, 2 * sizeof(float)));
      OK(ncclCommInitRank(&r.comm, ranks, id, rank));
      meet();
      if (rank == 0) flock(lock, LOCK_EX), alarm(atoi(argv[5]));
      meet();
      r.follow(argv[3]);
    });
  threads.clear();
  _exit(0);
}
