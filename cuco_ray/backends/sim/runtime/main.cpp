// The judge's side of the contract: each rank's host builds the kernel, then feeds it the plan's steps.
// It runs in a folder with plan.txt, inputs.bin and a rankN.so for each rank, and writes report.json and outputs.bin.
#include <dlfcn.h>
#include <fcntl.h>
#include <fstream>
#include <sys/mman.h>
#include <sysexits.h>
#include <unistd.h>

#include <cuco_ray/context.cuh>

#include "trace.h"
#include "wire.h"

namespace sim {
namespace {

const char* inputs;
double step_starts;
bool tired;         // the optional steps are over
int64_t steps_run;  // by rank 0

// Once everything has stopped, all that went before is in order, and its history can go.
void come_to_rest(bool ageing = false) {
  self->site = 0;
  meet_hosts("the judge's barrier between steps", [&] {
    wait_until("all streams", [] {
      for (const Rank& rank : ranks)
        for (const Stream* stream : rank.streams)
          if (stream->completed < stream->issued) return false;
      return true;
    });
    yield();
    horizon = ++now, owners = {self->key};
    forget_flags();
    for (Rank& rank : ranks) {
      rank.host->clock = nullptr;
      for (Stream* stream : rank.streams) {
        stream->actor->clock = stream->landed = stream->early_clock = nullptr;
        stream->history.clear();
      }
    }
    step_starts = self->time, tired |= work > mode.optional_work;
    if (ageing) tired |= !grow_older(steps_run);
    watching = false;
  });
}

// Equal outputs are written once, so a long run over a few inputs stays small.
void save_output(const Cue& step, size_t tensor, std::string_view data) {
  static std::map<std::tuple<int64_t, int, size_t>, std::pair<std::string, long>> saved;
  auto [entry, fresh] = saved.try_emplace({step.feed, self->rank->index, tensor});
  auto& [last, offset] = entry->second;
  if (fresh || last != data) {
    last = data;
    offset = ftell(outputs);
    fwrite(data.data(), 1, data.size(), outputs);
    work += 20 * data.size();
  }
  report.outputs.push_back({step.number, self->rank->index, int64_t(tensor), offset});
}

struct Place {
  Allocation* memory[2];  // an ordinary tensor moves between two
  ncclWindow_t window;
};

struct Harness;

struct Instance final : cuco_ray::Context {
  Harness& harness;
  void* kernel = nullptr;
  // By dims and the tensors' addresses
  std::map<std::pair<decltype(Feed::dims), std::vector<const char*>>, std::vector<std::function<void()>>> graphs;

  explicit Instance(Harness& harness);
  cuco_ray::Tensor tensor(const char* name) override;
  int64_t dim(const char* name) override;
  bool has_role(const char* role) override;
  cuco_ray::Tensor scratch(size_t bytes) override;
  cudaStream_t side_stream() override {
    ENTER();
    return sim::side_stream();
  }
};

struct Harness {
  Rank& rank = *self->rank;
  void* library = load_library(rank);
  std::vector<Place> places;
  std::deque<Instance> instances;
  const Feed* current = nullptr;  // none in the constructor
  using Sides = std::array<bool, 2>;  // where the ordinary tensors are: those of a step, and the constant ones
  Sides sides{};

  Allocation& memory_of(size_t tensor, Sides at) { return *places[tensor].memory[at[plan.tensors[tensor].constant]]; }

  template <class Result, class... Args> Result call(const char* name, Args... args) {
    const auto function = reinterpret_cast<Result (*)(Args...)>(dlsym(library, name));
    if (!function) finish("contract", "the file has no CUCO_KERNEL(Kernel).");
    try {
      return function(args...);
    } catch (const std::exception& error) {
      report.refused = true;
      finish("crash", format("rank %d throws an exception: %s", rank.index, error.what()));
    }
  }

  void make_tensors() {
    for (const TensorLayout& spec : plan.tensors) {
      Place& place = places.emplace_back();
      for (int i = 0; i < 2; ++i) {
        const Space space = spec.ordinary ? Space::device : Space::symmetric;
        place.memory[i] = i && !spec.ordinary ? place.memory[0] : allocate(rank, space, spec.capacity, spec.name);
        place.memory[i]->tensor = true;
        if (!mode.scouting) memset(place.memory[i]->data, 0xFF, spec.capacity);
      }
      const bool has_window = !spec.ordinary && (machine.gin || machine.team_size == machine.ranks);
      place.window = has_window ? window_of(place.memory[0]->data, spec.capacity) : nullptr;
    }
  }

  Instance& instance(size_t index) {
    if (index < instances.size()) return instances[index];
    come_to_rest();
    rank.phase = Phase::constructor, rank.side_streams = 0, current = nullptr, self->step = nullptr;
    for (size_t i = 0; i < places.size(); ++i) memory_of(i, sides).input = false;  // a constructor may write anywhere
    Instance& made = instances.emplace_back(*this);
    made.kernel = call<void*, cuco_ray::Context&>("cuco_create", made);
    cudaDeviceSynchronize();
    come_to_rest();
    return made;
  }

  void judge(Site action, std::function<void()> run) {
    self->site = action;
    push(*rank.main, {"the judge", std::move(run)});
  }

  void set_tensors(const Cue& step, bool constants) {
    const Feed& data = *current;
    judge(kFillsInput, [this, &step, &data, constants, sides = sides] {
      rank.main->ran_kernel = true;  // in a user's program, one makes the inputs
      for (size_t i = 0; i < places.size(); ++i) {
        const TensorLayout& spec = plan.tensors[i];
        const bool input = spec.input_on >> rank.index & 1, output = spec.output_on >> rank.index & 1;
        if (spec.constant != constants) continue;
        Allocation& memory = memory_of(i, sides);
        places[i].memory[!sides[constants]]->moved = true, memory.moved = false;
        if (mode.scouting || (!input && (!output || step.keep_outputs))) continue;
        self->site = input ? kFillsInput : kPoisonsOutput, memory.input = input && !output;
        access(memory.data, spec.capacity, kWrite);
        memset(memory.data, data.poison, spec.capacity);
        if (input) memcpy(memory.data, inputs + data.offsets[rank.index * places.size() + i], data.bytes[i]);
      }
    });
  }

  void take_outputs(const Cue& step) {
    const Feed& data = *current;
    judge(kTakesOutput, [this, &step, &data, sides = sides] {
      if (step.timed) {
        TRACE(keep_path());
        report.microseconds = std::max(report.microseconds, self->time - step_starts);
        delay = std::max(delay, 3 * (self->time - step_starts));
      }
      if (step.lagging == rank.index) pause(delay);
      for (size_t i = 0; i < places.size(); ++i) {
        if (mode.scouting || !(plan.tensors[i].output_on >> rank.index & 1)) continue;
        const std::string_view all(memory_of(i, sides).data, plan.tensors[i].capacity);
        access(all.data(), all.size(), kRead);
        if (const size_t beyond = all.find_first_not_of(char(data.poison), data.bytes[i]); beyond != all.npos)
          finish("out of bounds",
                 format("%s was written, but at this step's sizes the tensor has %zu bytes. Take sizes from "
                        "ctx.dim in each step.",
                        describe(&all[beyond]).c_str(), data.bytes[i]));
        save_output(step, i, all.substr(0, data.bytes[i]));
      }
    });
  }

  void within_contract(const std::function<void()>& enqueue) {
    rank.phase = Phase::step, rank.step_begins = ++rank.main->follows[rank.main];
    enqueue();
    check_joined();
  }

  void run_step(const Cue& step) {
    Instance& ctx = instance(step.instance);
    const auto enter = [&](const char* name) { call<void, void*, cuco_ray::Context&>(name, ctx.kernel, ctx); };
    self->step = &step, current = &plan.feeds[step.feed];
    steps_run += !rank.index, watching = step.ageing;
    sides[0] ^= !step.keep_outputs, sides[1] ^= step.new_weights;
    if (step.late == rank.index) judge(0, [] { pause(delay); });
    set_tensors(step, false);
    if (step.prepare) {
      set_tensors(step, true);
      within_contract([&] { enter("cuco_prepare"); });
    }
    if (step.timed) come_to_rest();
    if (step.timed && mode.tracing && !trace::step) trace::step = &step, trace::origin = step_starts;
    within_contract([&] {
      if (!machine.graph) return enter("cuco_step");
      std::vector<const char*> addresses;
      for (size_t i = 0; i < places.size(); ++i) addresses.push_back(memory_of(i, sides).data);
      auto [graph, fresh] = ctx.graphs.try_emplace({current->dims, addresses});
      if (fresh) {
        rank.capture = &graph->second;
        enter("cuco_step");
        rank.capture = nullptr;
      }
      pause(machine.host_launch);
      for (const auto& enqueue : graph->second) enqueue();
    });
    take_outputs(step);
    if (step.ageing) set_tensors(step, false);  // as the next step would at once, were it not for the rest
  }

  void run() {
    make_tensors();
    for (const Cue& step : plan.steps) {
      if (step.aligned && !(step.optional && tired)) come_to_rest();
      if (step.optional && tired) {
        if (step.ageing && !rank.index)
          report.jumps.push_back({step.number + 1, (report.jumps.empty() ? 0 : report.jumps.back().skipped) - 1});
        continue;
      }
      run_step(step);
      if (step.ageing) come_to_rest(true);
    }
    report.launches = std::max<int64_t>(report.launches, rank.launches);
    come_to_rest();
    rank.phase = Phase::destructor, self->step = nullptr;
    for (Instance& made : instances) call<void>("cuco_destroy", made.kernel);
    come_to_rest();
  }
};

Instance::Instance(Harness& harness) : harness(harness) {
  static cuco_ray::Stall stall;
  rank = harness.rank.index, ranks = machine.ranks, sms = machine.sms;
  local_rank = rank - harness.rank.team_first();
  local_ranks = machine.team_size;
  gin = machine.gin, multimem = machine.multimem, peer_atomics = machine.peer_atomics;
  comm = reinterpret_cast<ncclComm_t>(this);
  stream = harness.rank.main;
  watchdog = {&stall, 2'000'000'000};
}

int64_t look_up_name(const std::map<std::string, int64_t>& table, const char* kind, const char* name) {
  if (const auto found = table.find(name); found != table.end()) return found->second;
  std::string known;
  for (const auto& entry : table) known += (known.empty() ? "" : ", ") + entry.first;
  fail("contract", "it asks for the %s \"%s\"; workload.yaml has %s", kind, name,
       known.empty() ? "none" : known.c_str());
}

cuco_ray::Tensor Instance::tensor(const char* name) {
  ENTER();
  static std::map<std::string, int64_t> indices;
  for (size_t i = indices.size(); i < plan.tensors.size(); ++i) indices[plan.tensors[i].name] = i;
  const size_t index = look_up_name(indices, "tensor", name);
  const size_t bytes = harness.current ? harness.current->bytes[index] : plan.tensors[index].capacity;
  return {harness.memory_of(index, harness.sides).data, bytes, harness.places[index].window};
}

int64_t Instance::dim(const char* name) {
  ENTER();
  return look_up_name(harness.current ? harness.current->dims : plan.largest_dims, "dimension", name);
}
bool Instance::has_role(const char* role) {
  ENTER();
  return look_up_name(plan.roles, "role", role) >> rank & 1;
}

cuco_ray::Tensor Instance::scratch(size_t bytes) {
  ENTER();
  char* data = allocate_together("ctx.scratch", bytes, format("the scratch (@%x@)", self->site))->data;
  return {data, bytes, machine.gin || machine.team_size == machine.ranks ? window_of(data, bytes) : nullptr};
}

void run_host() {
  (new Harness)->run();
  retire();
}

}  // namespace
}  // namespace sim

int main() {
  std::ifstream plan_file("plan.txt");
  read(plan_file, plan);
  outputs = fopen("outputs.bin", "wb");
  if (!plan_file || !outputs) {
    perror("simulator");
    return EX_IOERR;
  }
  const int file = open("inputs.bin", O_RDONLY);
  inputs = static_cast<const char*>(mmap(nullptr, lseek(file, 0, SEEK_END), PROT_READ, MAP_PRIVATE, file, 0));
  reserve_memory();
  catch_signals();
  for (int index = 0; index < machine.ranks; ++index) {
    Rank& rank = ranks.emplace_back(Rank{index});
    rank.sms.resize(machine.sms);
    rank.host = spawn(rank, Key(index) << 60, run_host, 8 << 20);
    rank.host->on_host = true;
    rank.main = make_stream(rank, "ctx.stream");
    rank.fallback = make_stream(rank, "the default stream");
    wake(rank.host, 0);
  }
  run_actors();
  trace::finish_traffic();
  finish();
}
