#include "instance.h"

#include <cstring>
#include <cxxabi.h>
#include <dlfcn.h>
#include <fstream>
#include <utility>

#include "lockstep.h"

thread_local Instance* running;

namespace {

std::string kernel_name(const void* function) {
  const char* mangled = nullptr;
  if (cudaFuncGetName(&mangled, function) || !mangled) return "a kernel";
  const std::unique_ptr<char, decltype(&free)> plain(abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr), free);
  std::string name = plain ? plain.get() : mangled;
  for (const std::string noise : {"void ", "(anonymous namespace)::"})
    if (const size_t at = name.find(noise); at != name.npos) name.erase(at, noise.size());
  return name.substr(0, name.find_first_of("<("));
}

}  // namespace

Instance::Instance(Rank& owner, const Layout& layout, const std::string& path, size_t memory_limit, bool traced)
    : owner(owner), layout(layout), graph(layout.graph && !traced), recorder(traced ? new Recorder : nullptr),
      streams_{owner.stream}, memory_left_(memory_limit) {
  rank = owner.rank, ranks = owner.ranks, sms = owner.sms;
  local_rank = owner.local_rank, local_ranks = owner.local_ranks, gin = owner.gin, multimem = owner.multimem;
  peer_atomics = owner.peer_atomics;
  comm = layout.comm, stream = owner.stream;
  view.dims = layout.largest_dims;
  for (const TensorMemory& memory : layout.tensors) view.bytes.push_back(memory.places[0]->bytes);

  // A copy for each rank keeps the kernel's globals private, as in separate processes.
  const std::string copy = cat(path, ".", rank);
  // Not copy_file: it sets the copy's mode afterwards, which the sandbox ignores.
  if (!(std::ofstream(copy) << std::ifstream(path).rdbuf()).flush()) fail(kMachine, cat("Cannot write ", copy, ": ", strerror(errno)));
  enter("the loading of the kernel", [&] { library_ = dlopen(copy.c_str(), RTLD_NOW | RTLD_LOCAL); });
  std::remove(copy.c_str());
  if (!library_) fail("compile error", cat("The kernel does not link: ", dlerror()));
  if (!dlsym(library_, "cuco_create")) breach("has no CUCO_KERNEL(Kernel)");
  meet_siblings();
  CHECK(cudaFree(nullptr));  // loads the modules now: doing so while a peer's kernel spins can deadlock
  meet_siblings();
}

void Instance::construct(uint64_t wait_limit_ns) {
  watchdog = {const_cast<cuco_ray::Stall*>(&owner.status->stall), wait_limit_ns};
  const auto create = reinterpret_cast<void* (*)(Context&)>(dlsym(library_, "cuco_create"));
  constructing_ = true;
  enter("the constructor", [&] { objects.push_back(create(*this)); });
  constructing_ = false;
  owner.doing = "the wait for work that the constructor left running";
  drain();
}

Instance::~Instance() {
  const auto destroy = reinterpret_cast<void (*)(void*)>(dlsym(library_, "cuco_destroy"));
  drop_graphs();
  for (void* object : objects) enter("the destructor", [&] { destroy(object); });
  owner.doing = "the wait for work that the destructor left running";
  drain();
  enter("the unloading of the kernel", [&] { dlclose(library_); });
  for (; !reclaim.empty(); reclaim.pop_back()) reclaim.back()();
  for (void* left : memory) cudaFree(left);
  for (cudaEvent_t event : events) cudaEventDestroy(event);
  scratches.clear();
  owner.idle_streams.insert(owner.idle_streams.end(), streams_.begin() + 1, streams_.end());
  cudaGetLastError();  // what the kernel left unread is not the next one's
}

void Instance::drain() {
  meet_siblings();
  for (cudaStream_t own : streams_) CHECK(cudaStreamSynchronize(own));
  CHECK(cudaDeviceSynchronize());
  order.host_waits_for_all();
  meet_siblings();
}

void Instance::enter(const char* what, const std::function<void()>& code) {
  running = this, owner.doing = what;
  try {
    code();
  } catch (const std::exception& error) {
    check(cudaPeekAtLastError(), what);
    fail("crash", cat("On rank ", rank, ", ", what, " threw: ", error.what()));
  }
  running = nullptr;
}

void Instance::enter_step(const char* what, const char* symbol, void* object) {
  const auto function = reinterpret_cast<void (*)(void*, Context&)>(dlsym(library_, symbol));
  in_step = true;
  order.begin_step();
  enter(what, [&] { function(object, *this); });
  if (const int side = order.unjoined())
    breach(cat("leaves work on side stream ", side, " that ctx.stream does not wait for. Record an event after that "
               "work, and make ctx.stream wait for it"));
  if (stream != owner.stream) breach("changes ctx.stream");
  in_step = false;
}

void Instance::prepare() {
  for (void* object : objects) enter_step("prepare()", "cuco_prepare", object);
  prepared_at = view.weights_place;
}

void Instance::capture() {
  if (graphs.contains(view)) return;
  cudaGraph_t captured;
  CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
  capturing_ = true;
  enter_step("step()", "cuco_step", objects[view.object]);
  capturing_ = false;
  check(cudaStreamEndCapture(stream, &captured), "Capturing the step in a CUDA graph");
  CHECK(cudaGraphInstantiate(&graphs[view], captured));
  CHECK(cudaGraphDestroy(captured));
  CHECK(cudaGraphUpload(graphs[view], stream));
  ++owner.captures;
}

void Instance::drop_graphs() {
  for (auto& [key, made] : graphs) CHECK(cudaGraphExecDestroy(made));
  graphs.clear();
}

double Instance::step(bool in_lockstep) {
  in_lockstep_ = in_lockstep;
  if (in_lockstep) lockstep.begin_step(), meet_siblings();
  waited_ = {};
  const auto start = Clock::now();
  if (graph) CHECK(cudaGraphLaunch(graphs.at(view), stream));
  else enter_step("step()", "cuco_step", objects[view.object]);
  const std::chrono::duration<double, std::micro> spent = Clock::now() - start - waited_;
  if (in_lockstep) lockstep.end_step(), meet_siblings();
  in_lockstep_ = false;
  return spent.count();
}

// Only a build with profiling.cuh has probes.
std::string Instance::timeline() {
  const auto probes = reinterpret_cast<const char* (*)(uint64_t, cudaStream_t)>(dlsym(library_, "cuco_probes"));
  const uint64_t before = owner.status->stamps[0], after = owner.status->stamps[1];
  std::string found = "[]";
  if (probes) enter("the reading of the probes", [&] { found = probes(before, stream); });
  meet_siblings();
  return cat("{\"marks\":", recorder->json(), ",\"stamps_ns\":", after - before, ",\"probes\":", found, "}");
}

Regions Instance::scratch_guards() const {
  Regions regions{};
  for (const auto& buffer : scratches) regions.at[regions.count++] = {.data = buffer->data, .bytes = buffer->bytes, .fill = -1};
  return regions;
}

cuco_ray::Tensor Instance::tensor(const char* name) {
  std::vector<std::string> names;
  for (size_t i = 0; i < layout.tensors.size(); ++i) {
    if (layout.tensors[i].name != name) continue;
    const Buffer& buffer = layout.tensors[i].at(layout.tensors[i].constant ? view.weights_place : view.place);
    return {buffer.data, view.bytes[i], buffer.window};
  }
  for (const TensorMemory& memory : layout.tensors) names.push_back(memory.name);
  breach(cat("asks for the tensor \"", name, "\"; there are ", join(names, ", ")));
}

int64_t Instance::dim(const char* name) {
  for (size_t i = 0; i < layout.dim_names.size(); ++i)
    if (layout.dim_names[i] == name) return view.dims[i];
  breach(cat("asks for the dimension \"", name, "\"; there are ", join(layout.dim_names, ", ")));
}

bool Instance::has_role(const char* role) {
  if (!layout.roles.contains(role)) breach(cat("asks for the role \"", role, "\", which workload.yaml does not have"));
  return layout.roles.at(role);
}

cuco_ray::Tensor Instance::scratch(size_t bytes) {
  charge("ctx.scratch", bytes);
  if (!constructing_) breach("calls ctx.scratch, which is for the constructor only");
  if (scratches.size() == kMaxRegions) breach(cat("calls ctx.scratch more than ", kMaxRegions, " times"));
  owner.scratch_bytes = bytes;
  meet_siblings();
  for (auto& peer : siblings)
    if (peer->scratch_bytes != bytes) breach(cat("asks ctx.scratch for ", bytes, " bytes, and rank ", peer->rank, " for ",
                                                 peer->scratch_bytes, ". The size must be the same on every rank"));
  const Buffer& buffer = *scratches.emplace_back(std::make_unique<Buffer>(bytes, comm, stream));
  begin_step(owner.lane(), scratch_guards());
  CHECK(cudaStreamSynchronize(stream));
  meet_siblings();
  return {buffer.data, bytes, buffer.window};
}

cudaStream_t Instance::side_stream() {
  if (streams_.size() == StreamOrder::kStreams)
    breach(cat("makes more than ", StreamOrder::kStreams - 1, " streams. Make them once, in the constructor"));
  return streams_.emplace_back(owner.take_stream());
}

void Instance::breach(const std::string& what) const {
  fail("contract", cat("On rank ", rank, ", ", owner.doing.load(), " ", what, "."));
}

void Instance::require_setup(const char* call) const {
  if (in_step)
    breach(cat("calls ", call, ". A step never allocates or frees, stays off the default stream, and waits only for "
               "its own streams"));
}

void Instance::charge(const char* call, size_t bytes) {
  require_setup(call);
  if (bytes > memory_left_)
    breach(cat("asks ", call, " for ", bytes, " bytes, with ", memory_left_, " left under the limit judge.scratch_gib"));
  memory_left_ -= bytes;
}

int Instance::stream_index(const char* call, cudaStream_t used) const {
  const auto found = std::find(streams_.begin(), streams_.end(), used);
  if (found != streams_.end()) return found - streams_.begin();
  if (in_step) breach(cat("puts ", call, " on the default stream. Use ctx.stream or one from ctx.side_stream()"));
  return -1;
}

void Instance::enqueue(const char* call, cudaStream_t used) {
  const int index = stream_index(call, used);
  if (!in_step) return;
  if (enqueued_names.size() < 8) enqueued_names.insert(call);
  const bool grouped = open_groups_ && std::string_view(call).starts_with("nccl");
  if ((!grouped || grouped_streams_.insert(index).second) && recording) recorder->begin_call(index, used, call);
  if (!order.enqueue(index))
    breach(cat("puts ", call, " on side stream ", index, ", which does not wait for ctx.stream, so it could run before "
               "the step. Record an event on ctx.stream first, and make the side stream wait for it"));
}

void Instance::launch(const void* function, dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t used) {
  if (!in_step) return;
  if (!launches.contains(function)) {
    const int threads = block.x * block.y * block.z;
    cudaFuncAttributes attributes{};
    int resident = 0;
    cudaFuncGetAttributes(&attributes, function);
    cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, function, threads, shared_bytes);
    const std::string name = kernel_name(function);
    cudaGetLastError();
    launches[function] = {name, cat("{\"name\":", json_string(name), ",\"blocks\":", size_t(grid.x) * grid.y * grid.z,
                                    ",\"threads\":", threads, ",\"registers\":", attributes.numRegs,
                                    ",\"local_bytes\":", attributes.localSizeBytes,
                                    ",\"shared_bytes\":", attributes.sharedSizeBytes + shared_bytes,
                                    ",\"blocks_per_sm\":", resident, "}")};
  }
  enqueue(launches[function].name.c_str(), used);
  if (recording) recorder->name_grid(size_t(grid.x) * grid.y * grid.z, block.x * block.y * block.z, stream_index("", used));
}

void Instance::end_call(int index, cudaStream_t used, bool waits) {
  if (recording && index >= 0 && !open_groups_) recorder->end_call(index, used, waits);
}

void Instance::before_nccl_call(std::string_view call) {
  open_groups_ += (call == "ncclGroupStart") - (call == "ncclGroupEnd");
  if (open_groups_) return;
  // A group's work reaches its streams only now, after any event that was recorded inside it.
  for (const int index : std::exchange(grouped_streams_, {})) order.enqueue(index);
  before_waiting_kernel();
  launch_transfers();
}

// Peers may still be connecting inside the same call, which a module's loading would hold up.
void Instance::after_nccl_call() {
  if (!open_groups_) before_waiting_kernel();
}

bool Instance::divert(cudaStream_t used, const std::function<void()>& add) {
  sends |= in_step;
  if (!in_step || layout.form != Form::direct_sends) return false;
  if (transfers_.count && used != transfer_stream_) fail("call failed", "A group of direct sends has several streams.");
  transfer_stream_ = used;
  add();
  if (!open_groups_) launch_transfers(), after_nccl_call();
  return true;
}

void Instance::add_transfer(bool sending, const void* data, size_t bytes, int peer) {
  if (transfers_.count == kMaxTransfers) fail("call failed", "A group has too many direct sends.");
  Inbox* const inboxes = reinterpret_cast<Inbox*>(siblings.at(sending ? peer : rank)->inboxes->data);
  transfers_.at[transfers_.count++] = {inboxes + (sending ? rank : peer), (char*)data, bytes, peer, sending};
}

void Instance::launch_transfers() {
  if (transfers_.count) transfer({transfer_stream_, sms}, transfers_);
  transfers_.count = 0;
}

void Instance::before_waiting_kernel() {
  if (!in_lockstep_) return;
  const auto start = Clock::now();
  lockstep.before_launch();
  waited_ += Clock::now() - start;
}

cudaError_t Instance::wait_for_gpu(const char* call, const std::function<cudaError_t()>& wait) {
  if (capturing_) breach(cat("calls ", call, ", but this workload captures its step in a CUDA graph"));
  if (!in_step) return wait();
  const auto start = Clock::now();
  owner.turn = {};
  owner.status->opened = owner.enqueued + 1;  // the GPU must not wait for the rest of this step
  reads_back = true;
  if (in_lockstep_) lockstep.begin_gpu_wait();
  const cudaError_t code = (InCall(call), wait());
  if (in_lockstep_) lockstep.end_gpu_wait();
  waited_ += Clock::now() - start;
  if (code != cudaErrorNotReady) check(code, call);
  return code;
}

std::string load_kernel(Rank& rank, const request::Load& request) {
  const Layout& layout = rank.layouts.at(request.layout);
  rank.instances[request.instance] = std::make_unique<Instance>(rank, layout, request.path, request.memory_limit, request.traced);
  return "null";
}

std::string construct_kernel(Rank& rank, const request::Construct& request) {
  rank.instances.at(request.instance)->construct(request.wait_limit_ns);
  return "null";
}

std::string unload_kernel(Rank& rank, const request::Unload& request) {
  rank.instances.erase(request.instance);
  return "null";
}
