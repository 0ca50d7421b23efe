// PTX instructions as the runtime sees them: an opcode is decoded once, into a form.
#pragma once
#include <string_view>

#include <cuco_sim/ptx.h>

#include "world.h"

namespace sim {

// A type of PTX. A packed one has two lanes of `bits` each.
struct Kind {
  std::string_view name;
  char family;  // 'u' (also bits and predicates), 's' or 'f'
  int bits, lanes = 1;
  cuco_sim::Type type = cuco_sim::Type::f32;  // of a float

  int bytes() const { return bits * lanes / 8; }
  uint64_t extended(uint64_t word) const;  // one lane, to 64 bits
  double number(uint64_t word) const;      // of one lane
};

struct Calculation;
using Shortcut = uint64_t (*)(uint64_t a, uint64_t b);
enum class Rounding { nearest, zero, down, up };

struct Form {
  const char* opcode;
  std::vector<std::string_view> words;
  std::vector<const Kind*> kinds;
  const Calculation* calculation = nullptr;  // its own, or that of an atomic or a reduction
  Shortcut shortcut = nullptr;
  int vector = 1, dimensions = 0, m = 0, n = 0, k = 0;
  Rounding rounding = Rounding::nearest;
  bool integral = false, ftz = false, sat = false, relu = false, finite = false, wide = false, high = false;
  bool strong = false, shared = false, in_cluster = false, to_global = false;  // the last: its first space is global
  cuda::memory_order order = cuda::memory_order_relaxed;
  cuda::thread_scope scope = cuda::thread_scope_device;

  bool has(std::string_view word) const { return std::find(words.begin(), words.end(), word) != words.end(); }
  const Kind& kind(size_t index = 0) const;
  size_t bytes() const { return vector * kind().bytes(); }
};

// forms.cpp
const Form& form_of(const char* opcode);
const Form& form_of(const cuco_sim::ptx::Call& call);  // it must come from a GPU thread
[[noreturn]] void malformed(const Form& form);
void check_alignment(const Form& form, const void* address, size_t bytes);

// arithmetic.cpp
const Calculation* find_calculation(std::string_view name);
Shortcut find_shortcut(std::string_view opcode);
uint64_t calculate(const Form& form, const Kind& kind, uint64_t a, uint64_t b, uint64_t c = 0, uint64_t d = 0);
uint64_t rounded(const Kind& kind, double value, Rounding rounding = Rounding::nearest);

// shared.cpp
// PTX names shared memory by 32 bits: the block's rank in its cluster, then 24 bits that are alike in all blocks.
struct Shared {
  Block* block;
  char* data;
  uint32_t offset;
};
Shared find_shared(uint64_t address, bool in_cluster = true);  // of 32 bits, or generic
char* shared_variable(Block& block, size_t variable);
constexpr size_t kDynamicShared = ~size_t{0};

// clusters.cpp
int cluster_rank(const Block& block);
Block* resident_member(unsigned rank);  // of the running thread's cluster
Block& cluster_member(unsigned rank);
void check_cluster(const cuco_sim::Launch& how);
void enter_cluster(Block& block);
void leave_cluster();  // as a thread ends

// barriers.cpp
int vote_at_barrier(int id, int threads, int vote);  // returns the sum of the votes

// windows.cpp
// With no bytes, each member's access is charged on its own.
void each_multimem(const void* address, size_t bytes, const std::function<void(char*)>& visit);

}  // namespace sim

using cuco_sim::ptx::Call;
