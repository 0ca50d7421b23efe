// Runs a batch of steps back to back, each between the probes that set it up and inspect it.
#include <thread>

#include "instance.h"

namespace {

constexpr size_t kMaxGraphs = 256;
constexpr auto kTurnPatience = std::chrono::milliseconds(2);  // whoever has the turn may be waiting for this rank

struct Queued {
  int id;
  Instance* instance;
  bool timed, prepare, in_lockstep;
  Delay delay;
  bool victim;
  View view;
  Regions regions;
  cudaEvent_t start, stop;
  double host_us;
};

Queued read_step(Rank& rank, const request::StepOrder& order) {
  Queued step{};
  step.id = order.instance;
  step.instance = rank.instances.at(step.id).get();
  step.timed = order.timed, step.prepare = order.prepare;
  step.delay = Delay(order.delay);
  step.victim = order.victim == rank.rank;
  const Layout& layout = step.instance->layout;
  step.view.object = order.object;
  step.view.dims.assign(order.dims, order.dims + layout.dim_names.size());
  for (const TensorMemory& tensor : layout.tensors) {
    const auto [bytes, source, snapshot] = order.tensors[step.regions.count];
    const int place = tensor.constant ? order.weights_place : order.place;
    step.view.bytes.push_back(bytes);
    if (tensor.places.size() > 1) (tensor.constant ? step.view.weights_place : step.view.place) = place;
    const bool unchanged = tensor.input && !tensor.output;
    step.regions.at[step.regions.count++] = {
        .data = tensor.at(place).data,
        .bytes = size_t(bytes),
        .source = rank.bank + source,
        .snapshot = tensor.output && snapshot >= 0 ? rank.bank + snapshot : nullptr,
        .fill = tensor.input ? -1 : int(order.poison),
        .load = tensor.input && (step.prepare || !tensor.constant),
        .verify = unchanged,
        .scramble = unchanged && !tensor.constant,
    };
  }
  CHECK(cudaEventCreate(&step.start));
  CHECK(cudaEventCreate(&step.stop));
  return step;
}

// Capture allocates, which can wait for a peer's spinning kernel. So all graphs are made before any step runs.
void capture_graphs(Rank& rank, std::vector<Queued>& steps) {
  for (auto& [id, instance] : rank.instances)
    if (instance->graphs.size() > kMaxGraphs) instance->drop_graphs();
  for (Queued& step : steps) {
    if (!step.instance->graph) continue;
    step.instance->view = step.view;
    if (step.instance->prepared_at != step.view.weights_place) {  // a graph may hold what prepare() learnt
      begin_step(rank.lane(), step.regions);
      step.instance->prepare();
      CHECK(cudaStreamSynchronize(rank.stream));
      meet_siblings();
    }
    step.instance->capture();
  }
}

// All ranks come to the same answer.
bool may_meet_new_sizes(const Queued& step) {
  bool blas = false, reads_back = false;
  for (auto& rank : siblings) {
    const Instance& instance = *rank->instances.at(step.id);
    blas |= !instance.blas_streams.empty(), reads_back |= instance.reads_back;
  }
  return blas && !step.instance->graph && (reads_back || !step.instance->stepped_dims.contains(step.view.dims));
}

void enqueue(Rank& rank, Queued& step, uint64_t delay_ns) {
  const unsigned number = rank.enqueued + 1;
  const Lane lane = rank.lane();
  auto* passed = reinterpret_cast<unsigned*>(rank.passed->data);
  const auto here = [&](Delay kind) { return step.victim && step.delay == kind; };
  const bool hogged = here(Delay::slowed) || here(Delay::partly_slowed);

  if (step.delay == Delay::late_start) rank.align(number);
  if (here(Delay::late_start)) delay(lane, delay_ns);
  begin_step(lane, step.regions);
  step.instance->view = step.view;
  // prepare() may call NCCL, which it must not while a graph is under way.
  if (step.prepare && step.instance->graph) CHECK(cudaStreamSynchronize(rank.stream));
  if (step.prepare) step.instance->prepare();
  if (step.timed) flush_l2(lane, rank.zeros->data, rank.zeros->bytes);
  if (hogged) {
    CHECK(cudaEventRecord(step.start, rank.stream));
    CHECK(cudaStreamWaitEvent(rank.hog_stream, step.start));
    const int sms = here(Delay::slowed) ? rank.sms : rank.sms / 2;
    hog({rank.hog_stream, sms}, rank.zeros->data, passed, number, 4 * delay_ns);
    delay(lane, 20'000);  // so that the hog is in place first
  }
  if (step.timed || step.delay == Delay::slowed || step.delay == Delay::partly_slowed)
    rank.align(number);

  Recorder* const recorder = step.timed ? step.instance->recorder.get() : nullptr;
  if (recorder) stamp(lane, rank.status->stamps), recorder->begin_step(step.start);
  step.instance->recording = recorder;
  if (step.timed) CHECK(cudaEventRecord(step.start, rank.stream));
  step.host_us = step.instance->step(step.in_lockstep);
  step.instance->stepped_dims.insert(step.view.dims);
  if (step.timed) CHECK(cudaEventRecord(step.stop, rank.stream));
  step.instance->recording = false;
  if (recorder) stamp(lane, rank.status->stamps + 1), recorder->end_step(step.stop);

  if (here(Delay::late_end)) delay(lane, delay_ns);
  finish_step(lane, step.regions, rank.status, passed, number);
  CHECK(cudaGetLastError());
  rank.status->opened = rank.enqueued = number;
}

// A barrier that keeps its threads awake: one that has just woken takes several times as long to launch.
void meet_awake() {
  static std::atomic<uint64_t> arrivals;
  for (const uint64_t all = (arrivals++ / siblings.size() + 1) * siblings.size(); arrivals < all;) std::this_thread::yield();
}

// Host time should be what a process of its own would need. So the launch queue is empty, and no other rank's
// thread is in the driver.
void enqueue_in_turn(Rank& rank, Queued& step, uint64_t delay_ns) {
  static std::mutex turns;
  CHECK(cudaStreamSynchronize(rank.stream));
  meet_awake();
  for (const auto start = Clock::now(); !step.in_lockstep && Clock::now() - start < kTurnPatience;) {
    if ((rank.turn = std::unique_lock(turns, std::try_to_lock))) break;
    std::this_thread::yield();
  }
  enqueue(rank, step, delay_ns);
  rank.turn = {};
  meet_awake();
}

void report_damage(const Rank& rank, const std::string& what, int step) {
  const size_t byte = rank.status->damaged_byte;
  const std::string where = cat(what, " of rank ", rank.rank);
  switch (rank.status->damage) {
    case kInputChanged:
      fail("inputs changed", cat("The input ", where, " was changed near byte ", byte, ". Steps only read inputs."), step);
    case kBeforeStart:
      fail("out of bounds", cat("Something wrote ", byte + 1, " bytes before the start of ", where, "."), step);
    default:
      fail("out of bounds", cat("Something wrote past the end of ", where, ", at byte ", byte, " after it."), step);
  }
}

void inspect(Rank& rank) {
  if (rank.status->damage) {
    const int step = rank.status->damaged_step - rank.batch_start - 1;
    report_damage(rank, rank.batch[step]->layout.tensors[rank.status->damaged_region].name, step);
  }
  for (auto& [id, instance] : rank.instances) {
    if (instance->scratches.empty()) continue;
    finish_step(rank.lane(), instance->scratch_guards(), rank.status, (unsigned*)rank.passed->data, rank.enqueued);
    CHECK(cudaStreamSynchronize(rank.stream));
    if (rank.status->damage) report_damage(rank, cat("scratch ", int(rank.status->damaged_region)), -1);
  }
}

}  // namespace

std::string run_steps(Rank& rank, const request::Run& request) {
  const uint64_t delay_ns = request.delay_ns;
  std::vector<Queued> steps;
  for (int i = 0; i < request.count; ++i) steps.push_back(read_step(rank, request.steps[i]));
  capture_graphs(rank, steps);
  rank.batch_start = rank.enqueued.load();
  for (Queued& step : steps) {
    rank.batch.push_back(step.instance);
    step.in_lockstep = sharing_threads() && may_meet_new_sizes(step);
  }
  meet_siblings();

  for (Queued& step : steps) (step.timed ? enqueue_in_turn : enqueue)(rank, step, delay_ns);
  CHECK(cudaStreamSynchronize(rank.stream));
  CHECK(cudaStreamSynchronize(rank.hog_stream));
  meet_siblings();
  inspect(rank);
  meet_siblings();
  rank.batch.clear();

  const std::string timeline = steps.back().timed && steps.back().instance->recorder ? steps.back().instance->timeline() : "null";
  std::vector<std::string> device_us, host_us, kernels;
  for (Queued& step : steps) {
    float ms = 0;
    if (step.timed) CHECK(cudaEventElapsedTime(&ms, step.start, step.stop));
    device_us.push_back(cat(1000 * ms)), host_us.push_back(cat(step.host_us));
    CHECK(cudaEventDestroy(step.start));
    CHECK(cudaEventDestroy(step.stop));
  }
  for (auto& [function, launch] : steps.at(0).instance->launches) kernels.push_back(launch.json);
  return cat("{\"device_us\":[", join(device_us, ","), "],\"host_us\":[", join(host_us, ","), "],\"kernels\":[",
             join(kernels, ","), "],\"sends\":", steps[0].instance->sends, ",\"timeline\":", timeline, "}");
}
