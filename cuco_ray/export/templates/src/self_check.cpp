#include "self_check.h"

#include <chrono>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <thread>

#include "compare.h"

asm(".pushsection .rodata\nsample_bytes: .incbin \"samples.bin\"\n.popsection");
extern "C" __attribute__((visibility("hidden"))) const unsigned char sample_bytes[];

namespace exported {
namespace {

using namespace std::chrono_literals;
using Outputs = std::vector<std::vector<unsigned char>>;  // by tensor; empty unless this rank's is checked

constexpr int rounds = 8;
constexpr auto patience = 120s;

// Steps of one program on a sample's inputs. There are two variants of those, so that a stale result shows.
struct Trial {
  Instance& instance;
  const Sample& sample;

  void prepare() {
    instance.resize(sample.dims);
    for (size_t i = 0; i < tensor_kinds.size(); ++i)
      if (tensor_kinds[i].constant) load(i, 0);
    instance.enqueue(instance.stream, [&] { instance.prepare(); });
  }

  void step(int variant) {
    for (size_t i = 0; i < tensor_kinds.size(); ++i) {
      if (!tensor_kinds[i].input) CHECK(cudaMemsetAsync, instance.buffers[i].data, 0xFF, instance.bytes(i), instance.stream);
      else if (!tensor_kinds[i].constant) load(i, variant);
    }
    instance.enqueue(instance.stream, [&] { instance.step(); });
  }

  Outputs outputs() {
    wait();
    Outputs all(tensor_kinds.size());
    for (size_t i = 0; i < all.size(); ++i) {
      const TensorKind& kind = tensor_kinds[i];
      if (!kind.output || (kind.role >= 0 && !roles[kind.role].has(instance.rank, instance.ranks))) continue;
      all[i].resize(instance.bytes(i));
      CHECK(cudaMemcpyAsync, all[i].data(), instance.buffers[i].data, all[i].size(), cudaMemcpyDeviceToHost, instance.stream);
    }
    wait();
    for (size_t i = 0; i < all.size(); ++i) {
      const int counter = tensor_kinds[i].valid_rows;
      if (counter < 0 || all[i].empty() || all[counter].empty()) continue;
      const double rows = tensor_kinds[i].extents(sample.dims, instance.ranks)[0];
      all[i].resize(all[i].size() / rows * min(rows, decode(all[counter].data(), tensor_kinds[counter].format)));
    }
    return all;
  }

  void load(size_t tensor, int variant) {
    const auto [offset, length] = sample.pieces[instance.rank][tensor];
    const size_t bytes = instance.bytes(tensor);
    char* const to = static_cast<char*>(instance.buffers[tensor].data);
    if (!length || !bytes) return;
    std::vector<unsigned char> piece(sample_bytes + offset, sample_bytes + offset + length);
    const Format format = tensor_kinds[tensor].format;
    // Integers stay as they are: they may be indices or counts.
    if (variant && format.exponent_bits) std::ranges::rotate(piece, piece.begin() + format.bytes);
    CHECK(cudaMemcpyAsync, to, piece.data(), min(length, bytes), cudaMemcpyHostToDevice, instance.stream);
    for (size_t filled = length; filled < bytes; filled *= 2)
      CHECK(cudaMemcpyAsync, to + filled, to, min(filled, bytes - filled), cudaMemcpyDeviceToDevice, instance.stream);
  }

  void wait() {
    const auto deadline = std::chrono::steady_clock::now() + patience;
    cudaError_t code;
    while ((code = cudaStreamQuery(instance.stream)) == cudaErrorNotReady) {
      if (std::chrono::steady_clock::now() > deadline) throw Hang("a step of the self-check hangs on this machine");
      std::this_thread::sleep_for(200us);
    }
    instance.report_stall();
    check(code, "a step of the self-check");
  }
};

// This rank's first finding. It goes on after one, since its peers do.
std::string try_sample(Instance& tested, Instance& trusted, const Sample& sample) {
  Trial reference{trusted, sample}, trial{tested, sample};
  Outputs wanted[2], accepted[2];
  reference.prepare();
  for (const int variant : {0, 1}) reference.step(variant), wanted[variant] = reference.outputs();

  std::string finding;
  trial.prepare();
  for (int round = 0; round < rounds; ++round) {
    const int variant = round % 2;
    trial.step(1 - variant);
    if (round / 2 * (tested.ranks - 1) / (rounds / 2 - 1) == tested.rank) std::this_thread::sleep_for(5ms);  // a late rank
    trial.step(variant);
    Outputs got = trial.outputs();
    if (got == accepted[variant]) continue;
    for (size_t i = 0; i < got.size() && finding.empty(); ++i) {
      const TensorKind& kind = tensor_kinds[i];
      if (const std::string found = compare(got[i], wanted[variant][i], kind.format, kind.tolerance); !found.empty())
        finding = "in " + kind.name + " with " + describe(sample.dims, tested.ranks) + ", " + found;
    }
    accepted[variant] = std::move(got);
  }
  return finding;
}

// On the heap, so that a hang can leave it: freeing memory would wait for the device.
struct Bench {
  Cleanup memory;
  std::optional<Instance> trusted, tested;
};

std::string try_shape(const Machine& machine, const Shape& shape, API(options) options) {
  options.timeout_seconds = patience / 2s;
  const Sizes& largest = shape.samples.front().dims;
  auto bench = std::make_unique<Bench>();
  Buffers buffers;
  for (size_t i = 0; i < tensor_kinds.size(); ++i)
    buffers.push_back(machine.borrow(tensor_bytes(i, largest, machine.ranks), !tensor_kinds[i].ordinary, bench->memory));
  Instance& trusted = bench->trusted.emplace(baseline, machine, nullptr, largest, buffers, options);
  Instance& tested = bench->tested.emplace(winner, machine, trusted.stream, largest, buffers, options);
  std::string finding;
  try {
    for (const Sample& sample : shape.samples)
      if (const std::string found = try_sample(tested, trusted, sample); finding.empty()) finding = found;
  } catch (const Hang&) {
    bench.release();
    throw;
  }
  tested.close(), trusted.close();
  return finding;
}

}  // namespace

void self_check(const Machine& machine, const Shape& shape, const API(options)& options) {
  static std::mutex lock;
  static std::set<std::tuple<ncclComm_t, const Shape*, int>> passed;
  const std::tuple key{machine.comm, &shape, options.sms};
  std::unique_lock held(lock);  // ranks may be threads
  const bool known = passed.contains(key);
  held.unlock();
  if (!machine.largest_of_all({!known})[0]) return;

  const std::string finding = try_shape(machine, shape, options);
  if (const int64_t rank = machine.largest_of_all({finding.empty() ? -1 : machine.rank})[0]; rank >= 0)
    throw std::runtime_error("the kernel fails its self-check on this machine: " +
                             (finding.empty() ? "rank " + std::to_string(rank) + " gets other values than from the baseline" : finding));
  held.lock();
  passed.insert(key);
}

}  // namespace exported
