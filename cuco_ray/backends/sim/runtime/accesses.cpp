// PTX's loads, stores, atomics and fences, also through multimem addresses.
#include "ptx.h"

extern "C" void __tsan_volatile_write16(void* at);

namespace sim {
namespace {

constexpr size_t kWidest = 32;

char* address_of(const Form& form, uint64_t address) {
  char* data = form.shared ? find_shared(address, form.in_cluster).data : reinterpret_cast<char*>(address);
  check_alignment(form, data, form.bytes());
  return data;
}

// A vector's elements, as they lie in memory.
struct Packed {
  alignas(16) char bytes[kWidest];

  Packed() = default;
  Packed(const Form& form, const uint64_t* values) {
    for (int i = 0, size = form.kind().bytes(); i < form.vector; ++i) memcpy(bytes + i * size, values + i, size);
  }
  uint64_t element(const Kind& kind, int index) const {
    uint64_t word = 0;
    memcpy(&word, bytes + index * kind.bytes(), kind.bytes());
    return kind.family == 's' && kind.lanes == 1 ? kind.extended(word) : word;
  }
};

const Form& checked(const Call& call, int vectors, int others = 1) {
  const Form& form = form_of(call);
  if (call.count != vectors * form.vector + others || form.bytes() > (form.strong ? 16 : kWidest)) malformed(form);
  return form;
}

// A strong access of 16 bytes is not torn, as on every GPU so far.
void read(const Form& form, const char* at, Packed& into) {
  if (form.strong)
    cuco_sim::atomic_load(at, form.bytes(), form.order, form.scope);
  else
    access(at, form.bytes(), form.has("cg") || form.has("cv") ? kUncached : kRead);
  memcpy(into.bytes, at, form.bytes());
}

void write(const Form& form, char* at, const Packed& value) {
  const size_t bytes = form.bytes();
  uint64_t word;
  memcpy(&word, value.bytes, sizeof word);
  if (form.strong && bytes <= sizeof word) return cuco_sim::atomic_store(at, bytes, word, form.order, form.scope);
  if (form.strong) {
    release(form.order, form.scope);
    __tsan_volatile_write16(at);
  } else {
    access(at, bytes, kWrite);
  }
  memcpy(at, value.bytes, bytes);
}

// Each element is atomic on its own. `results` gets what was there.
void update(const Form& form, char* at, const uint64_t* operands, uint64_t* results) {
  struct Change {
    const Form& form;
    uint64_t operand;
  };
  const cuco_sim::Update apply = [](uint64_t old, uint64_t pointer) {
    const Change& change = *reinterpret_cast<const Change*>(pointer);
    return calculate(change.form, change.form.kind(), old, change.operand);
  };
  for (int i = 0, size = form.kind().bytes(); i < form.vector; ++i) {
    const Change change{form, operands[i]};
    const uint64_t old = cuco_sim::atomic_update(at + i * size, size, apply, size_t(&change), form.kind().family != 'f',
                                                 form.order, form.scope);
    if (results) results[i] = old;
  }
}

// Floats through a multimem address are data, of which there is much. Integers may be flags.
bool is_data(const Form& form) { return !form.strong || (form.kind().family == 'f' && form.order == cuda::relaxed); }

}  // namespace
}  // namespace sim

void cuco_sim::ptx::load(Call call) {
  ENTER();
  const Form& form = checked(call, 1);
  Packed value;
  read(form, address_of(form, call.values[form.vector]), value);
  for (int i = 0; i < form.vector; ++i) call.values[i] = value.element(form.kind(), i);
}

void cuco_sim::ptx::store(Call call) {
  ENTER();
  const Form& form = checked(call, 1);
  write(form, address_of(form, call.values[0]), Packed(form, call.values + 1));
}

// atom has results before its address, and red has none.
void cuco_sim::ptx::atomic(Call call) {
  ENTER();
  const bool returns = call.opcode[0] == 'a', swaps = form_of(call).has("cas");
  const Form& form = checked(call, 1 + returns + swaps);
  const uint64_t* operands = call.values + returns * form.vector + 1;
  char* at = address_of(form, operands[-1]);
  if (!swaps) return update(form, at, operands, returns ? call.values : nullptr);
  const Kind& kind = form.kind();
  call.values[0] = atomic_swap_if(at, kind.bytes(), kind.extended(operands[0]), operands[1], form.order, form.scope);
}

// The switch adds narrow floats in their own precision, unless it is told .acc::f32.
void cuco_sim::ptx::multimem_reduce(Call call) {
  ENTER();
  const Form& form = checked(call, 1);
  const Kind& kind = form.kind();
  const void* address = reinterpret_cast<const void*>(call.values[form.vector]);
  Packed each[max_ranks];
  int members = 0;
  each_multimem(address, is_data(form) ? form.bytes() : 0, [&](char* at) {
    check_alignment(form, at, form.bytes());
    if (!is_data(form)) return read(form, at, each[members++]);
    access(at, form.bytes(), form.strong ? kStrong : kUncached);
    memcpy(each[members++].bytes, at, form.bytes());
  });
  for (int i = 0; i < form.vector; ++i) {
    uint64_t total = each[0].element(kind, i);
    if (!form.has("acc::f32")) {
      for (int member = 1; member < members; ++member)
        total = sim::calculate(form, kind, total, each[member].element(kind, i));
    } else {
      total = 0;
      for (int shift = 0; shift < kind.lanes * kind.bits; shift += kind.bits) {
        float sum = 0;
        for (int member = 0; member < members; ++member) sum += kind.number(each[member].element(kind, i) >> shift);
        total |= rounded(kind, sum) << shift;
      }
    }
    call.values[i] = total;
  }
}

void cuco_sim::ptx::multimem_put(Call call) {
  ENTER();
  const Form& form = checked(call, 1);
  const Packed value(form, call.values + 1);
  const bool data = is_data(form) && !form.calculation;
  each_multimem(reinterpret_cast<const void*>(call.values[0]), data ? form.bytes() : 0, [&](char* at) {
    check_alignment(form, at, form.bytes());
    if (form.calculation) {
      Form reduction = form;  // which is a strong one of system scope unless it says otherwise
      if (!form.strong) reduction.scope = cuda::thread_scope_system;
      return update(reduction, at, call.values + 1, nullptr);
    }
    if (!data) return write(form, at, value);
    access(at, form.bytes(), form.strong ? kStrong | kWrite : kWrite);
    memcpy(at, value.bytes, form.bytes());
    progress();
  });
}

void cuco_sim::ptx::thread_fence(Call call) {
  ENTER();
  const Form& form = form_of(call);
  fence(form.strong ? form.order : cuda::memory_order_acq_rel, form.scope);
}
