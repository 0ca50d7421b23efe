#include "rank.h"

#include <algorithm>
#include <barrier>
#include <cstring>
#include <dlfcn.h>
#include <nccl_device.h>
#include <span>

#include "instance.h"

std::vector<std::unique_ptr<Rank>> siblings;

namespace {

constexpr int kSpareSms = 16;  // on a shared GPU, for the loopback transport

std::unique_ptr<std::barrier<>> barrier;
bool shared_gpu;
CUdevResource spare_sms;

// Looked up at run time, so that the runner builds where there is no driver. Global, for kernels' tensor maps.
void* driver_function(const char* name) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_GLOBAL);
  void* function = driver ? dlsym(driver, name) : nullptr;
  if (!function) fail(kMachine, cat("The NVIDIA driver lacks ", name, "; it must support CUDA 12.5 or later."));
  return function;
}
#define DRIVER(name, ...) check(reinterpret_cast<decltype(&name)>(driver_function(#name))(__VA_ARGS__), #name)

int attribute(cudaDeviceAttr which, int device) {
  int value;
  CHECK(cudaDeviceGetAttribute(&value, which, device));
  return value;
}

CUgreenCtx green_context(CUdevResource sms, int device) {
  CUdevResourceDesc description;
  CUgreenCtx context;
  DRIVER(cuDevResourceGenerateDesc, &description, &sms, 1);
  DRIVER(cuGreenCtxCreate, &context, description, device, CU_GREEN_CTX_DEFAULT_STREAM);
  return context;
}

cudaStream_t new_stream(CUgreenCtx context) {
  cudaStream_t stream;
  if (context) DRIVER(cuGreenCtxStreamCreate, &stream, context, CU_STREAM_NON_BLOCKING, 0);
  else CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return stream;
}

std::vector<CUdevResource> split(int device, unsigned parts, int budget) {
  const int total = attribute(cudaDevAttrMultiProcessorCount, device);
  const int grain = attribute(cudaDevAttrComputeCapabilityMajor, device) >= 9 ? 8 : 4;
  const int share = parts > 1 ? (total - kSpareSms) / parts : total;
  const int sms = std::min(budget ? budget : share, share) / grain * grain;
  if (!sms) fail(kMachine, cat("A rank needs at least ", grain, " of this GPU's ", total, " SMs."));
  CUdevResource all;
  std::vector<CUdevResource> slices(parts);
  DRIVER(cuDeviceGetDevResource, device, &all, CU_DEV_RESOURCE_TYPE_SM);
  DRIVER(cuDevSmResourceSplitByCount, slices.data(), &parts, &all, &spare_sms, 0, sms);
  if (parts < slices.size()) fail(kMachine, cat("The GPU cannot be split into ", slices.size(), " x ", sms, " SMs."));
  return slices;
}

}  // namespace

extern "C" cudaStream_t cuco_spare_stream() {
  static const CUgreenCtx context = green_context(spare_sms, 0);
  return new_stream(context);
}

Buffer::Buffer(size_t bytes, ncclComm_t comm, cudaStream_t stream) : bytes(bytes), comm_(comm) {
  void* start;
  const size_t padded = (bytes + 2 * kGuardBytes + 4095) / 4096 * 4096;
  if (comm) CHECK(ncclMemAlloc(&start, padded));
  else CHECK(cudaMalloc(&start, padded));
  CHECK(cudaMemsetAsync(start, 0, padded, stream));
  CHECK(cudaStreamSynchronize(stream));
  data = static_cast<char*>(start) + kGuardBytes;
  if (comm) CHECK(ncclCommWindowRegister(comm, data, padded - kGuardBytes, &window, NCCL_WIN_COLL_SYMMETRIC));
}

Buffer::~Buffer() {
  if (window) CHECK(ncclCommWindowDeregister(comm_, window));
  if (comm_) CHECK(ncclMemFree(data - kGuardBytes));
  else CHECK(cudaFree(data - kGuardBytes));
}

Rank::~Rank() = default;

cudaStream_t Rank::take_stream() {
  if (idle_streams.empty()) return new_stream(slice);
  const cudaStream_t taken = idle_streams.back();
  idle_streams.pop_back();
  return taken;
}

void Rank::align(unsigned step) {
  gate(lane(), meeting, status, step);
  if (!meeting.peers) CHECK(ncclAllReduce(counters->data, counters->data, 1, ncclInt32, ncclMax, gate_comm, stream));
}

void meet_siblings() { barrier->arrive_and_wait(); }

bool sharing_threads() { return shared_gpu && siblings.size() > 1; }

void make_ranks(const request::Start& request) {
  const int ranks = request.ranks, count = request.count, budget = request.sms;
  shared_gpu = request.shared_gpu;
  barrier = std::make_unique<std::barrier<>>(count);
  std::vector<CUdevResource> slices;
  for (int i = 0; i < count; ++i) {
    Rank& rank = *siblings.emplace_back(std::make_unique<Rank>());
    rank.rank = request.first + i, rank.ranks = ranks, rank.device = shared_gpu ? 0 : request.device + i;
    CHECK(cudaSetDevice(rank.device));
    for (int peer = 0; peer < request.gpus && !shared_gpu; ++peer) {
      int native = 1;
      if (peer != rank.device) CHECK(cudaDeviceGetP2PAttribute(&native, cudaDevP2PAttrNativeAtomicSupported, rank.device, peer));
      rank.peer_atomics &= native;
    }
    rank.sms = attribute(cudaDevAttrMultiProcessorCount, rank.device);
    if (!shared_gpu && (!budget || budget >= rank.sms)) continue;
    if (!shared_gpu || slices.empty()) slices = split(rank.device, shared_gpu ? ranks : 1, budget);
    const CUdevResource own = slices[shared_gpu ? rank.rank : 0];
    rank.sms = own.sm.smCount;
    rank.slice = green_context(own, rank.device);
  }
}

std::string join_communicator(Rank& rank, const request::Join& request) {
  const std::string hex = request.nccl_id;
  ncclUniqueId id;
  for (size_t i = 0; i < sizeof id; ++i) id.internal[i] = char(std::stoi(hex.substr(2 * i, 2), nullptr, 16));
  rank.stream = rank.take_stream(), rank.hog_stream = rank.take_stream(), rank.peek_stream = rank.take_stream();
  CHECK(ncclCommInitRank(&rank.comm, rank.ranks, id, rank.rank));

  ncclCommProperties_t properties = NCCL_COMM_PROPERTIES_INITIALIZER;
  CHECK(ncclCommQueryProperties(rank.comm, &properties));
  rank.device_api = properties.deviceApiSupport, rank.multimem = properties.multimemSupport;
  rank.gin = properties.ginType != NCCL_GIN_TYPE_NONE;
  const ncclTeam_t lsa = rank.device_api ? ncclTeamLsa(rank.comm) : ncclTeam_t{1, 0, 1};
  rank.local_rank = lsa.rank, rank.local_ranks = lsa.nRanks;

  void* status;
  CHECK(cudaHostAlloc(&status, sizeof(Status), cudaHostAllocMapped | cudaHostAllocPortable));
  rank.status = static_cast<Status*>(memset(status, 0, sizeof(Status)));
  const size_t l2 = attribute(cudaDevAttrL2CacheSize, rank.device);
  rank.zeros = std::make_unique<Buffer>(shared_gpu ? l2 : 2 * l2, nullptr, rank.stream);
  rank.passed = std::make_unique<Buffer>(2 * sizeof(unsigned), nullptr, rank.stream);
  const bool all_lsa = rank.device_api && rank.local_ranks == rank.ranks && rank.ranks <= kMaxPeers;
  rank.counters = std::make_unique<Buffer>(kMaxPeers * sizeof(unsigned), all_lsa ? rank.comm : nullptr, rank.stream);
  rank.meeting = {rank.rank, all_lsa || sharing_threads() ? rank.ranks : 0, {}};
  if (!rank.meeting.peers) CHECK(ncclCommSplit(rank.comm, 0, rank.rank, &rank.gate_comm, nullptr));
  if (sharing_threads()) rank.inboxes = std::make_unique<Buffer>(rank.ranks * sizeof(Inbox), nullptr, rank.stream);
  meet_siblings();
  for (int peer = 0; peer < rank.meeting.peers; ++peer) {
    void** counters = reinterpret_cast<void**>(&rank.meeting.counters[peer]);
    if (all_lsa) CHECK(ncclGetLsaDevicePointer(rank.counters->window, 0, peer, counters));
    else *counters = siblings[peer]->counters->data;
  }
  rank.align(0);  // NCCL connects on first use, which must not look like a hang later
  CHECK(cudaStreamSynchronize(rank.stream));

  return cat("{\"sms\":", rank.sms, ",\"device\":", rank.device, ",\"lsa_team_size\":", rank.device_api * rank.local_ranks,
             ",\"gin\":", rank.gin, ",\"multimem\":", rank.multimem, ",\"peer_atomics\":", rank.peer_atomics,
             ",\"l2_bytes\":", l2,
             ",\"shared_memory_bytes\":", attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, rank.device), "}");
}

std::string make_bank(Rank& rank, const request::MakeBank& request) {
  CHECK(cudaFree(rank.bank));
  CHECK(cudaMalloc(&rank.bank, request.bytes));
  cudaIpcMemHandle_t handle;
  CHECK(cudaIpcGetMemHandle(&handle, rank.bank));
  return json_hex(&handle, sizeof handle);
}

std::string make_layout(Rank& rank, const request::MakeLayout& request) {
  Layout& layout = rank.layouts[request.layout];
  const Form form = layout.form = Form(request.form);
  if (form == Form::copy_engines && !rank.copy_engine_comm) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.CTAPolicy = NCCL_CTA_POLICY_ZERO;
    CHECK(ncclCommSplit(rank.comm, 0, rank.rank, &rank.copy_engine_comm, &config));
  }
  layout.comm = form == Form::copy_engines ? rank.copy_engine_comm : rank.comm;
  layout.graph = request.graph;
  for (const request::Dim& dim : std::span(request.dims, request.dim_count)) {
    layout.dim_names.push_back(dim.name);
    layout.largest_dims.push_back(dim.largest);
  }
  for (const request::Role& role : std::span(request.roles, request.role_count)) layout.roles[role.name] = role.on[rank.rank];
  for (const request::TensorSpec& spec : std::span(request.tensors, request.tensor_count)) {
    TensorMemory& tensor = layout.tensors.emplace_back();
    tensor.name = spec.name;
    tensor.input = spec.input_on[rank.rank], tensor.output = spec.output_on[rank.rank], tensor.constant = spec.constant;
    const ncclComm_t comm = spec.ordinary || form == Form::plain ? nullptr : layout.comm;
    for (int places = spec.ordinary ? 2 : 1; places--;)
      tensor.places.push_back(std::make_unique<Buffer>(spec.bytes, comm, rank.stream));
  }
  return "null";
}

std::string drop_layout(Rank& rank, const request::DropLayout& request) {
  rank.layouts.erase(request.layout);
  return "null";
}
