// Decodes opcodes. Which words an instruction may have is settled when it is translated.
#include <cstdarg>

#include "ptx.h"

namespace sim {
namespace {

using cuco_sim::Type;

constexpr Kind kKinds[] = {{"pred", 'u', 1},
                           {"b8", 'u', 8},
                           {"b16", 'u', 16},
                           {"b32", 'u', 32},
                           {"b64", 'u', 64},
                           {"b128", 'u', 64},  // as a vector of two
                           {"u8", 'u', 8},
                           {"u16", 'u', 16},
                           {"u32", 'u', 32},
                           {"u64", 'u', 64},
                           {"s8", 's', 8},
                           {"s16", 's', 16},
                           {"s32", 's', 32},
                           {"s64", 's', 64},
                           {"u16x2", 'u', 16, 2},
                           {"s16x2", 's', 16, 2},
                           {"f32", 'f', 32},
                           {"tf32", 'f', 32},
                           {"f64", 'f', 64, 1, Type::f64},
                           {"f16", 'f', 16, 1, Type::f16},
                           {"f16x2", 'f', 16, 2, Type::f16},
                           {"bf16", 'f', 16, 1, Type::bf16},
                           {"bf16x2", 'f', 16, 2, Type::bf16},
                           {"e4m3", 'f', 8, 1, Type::e4m3},
                           {"e4m3x2", 'f', 8, 2, Type::e4m3},
                           {"e5m2", 'f', 8, 1, Type::e5m2},
                           {"e5m2x2", 'f', 8, 2, Type::e5m2}};

void read_ordering(Form& form) {
  const std::pair<const char*, cuda::memory_order> orders[] = {
      {"relaxed", cuda::relaxed}, {"volatile", cuda::relaxed}, {"acquire", cuda::acquire},
      {"release", cuda::release}, {"acq_rel", cuda::acq_rel},  {"sc", cuda::seq_cst}};
  for (const auto& [word, order] : orders)
    if (form.has(word)) form.order = order, form.strong = true;
  // A cluster counts as its GPU.
  if (form.has("sys") || form.has("volatile")) form.scope = cuda::thread_scope_system;
  if (form.has("cta")) form.scope = cuda::thread_scope_block;
}

Form decode(const char* opcode) {
  Form form{opcode};
  for (std::string_view rest = opcode; !rest.empty();) {
    const std::string_view word = form.words.emplace_back(rest.substr(0, rest.find('.')));
    rest.remove_prefix(std::min(rest.size(), word.size() + 1));
    for (const Kind& kind : kKinds)
      if (kind.name == word) form.kinds.push_back(&kind);
    if (!form.calculation) form.calculation = find_calculation(word);
    if (word.size() == 2 && (word[0] == 'v' || word[0] == 'x')) form.vector = word[1] - '0';
    if (word.size() == 2 && word[1] == 'd' && isdigit(word[0])) form.dimensions = word[0] - '0';
    sscanf(word.data(), "m%dn%dk%d", &form.m, &form.n, &form.k);
    form.to_global |= word == "global" && !form.shared;
    form.shared |= word.starts_with("shared");
  }
  if (form.has("b128")) form.vector = 2;
  const std::string_view roundings[] = {"rni", "rzi", "rmi", "rpi"};
  for (int i = 0; i < 4; ++i) {
    form.integral |= form.has(roundings[i]);
    if (form.has(roundings[i]) || form.has(roundings[i].substr(0, 2))) form.rounding = Rounding(i);
  }
  form.ftz = form.has("ftz"), form.sat = form.has("sat"), form.relu = form.has("relu");
  form.finite = form.has("satfinite"), form.wide = form.has("wide"), form.high = form.has("hi");
  form.in_cluster = form.has("shared::cluster");
  form.shortcut = find_shortcut(opcode);
  read_ordering(form);
  return form;
}

}  // namespace

const Kind& Form::kind(size_t index) const {
  if (index >= kinds.size()) malformed(*this);
  return *kinds[index];
}

const Form& form_of(const char* opcode) {
  static std::unordered_map<const char*, Form> forms;
  static const Form* recent[1024];
  const Form*& form = recent[size_t(opcode) * 0x9E3779B97F4A7C15 >> 54];
  work += 20;
  if (form && form->opcode == opcode) return *form;
  const auto found = forms.find(opcode);
  return *(form = found != forms.end() ? &found->second : &forms.emplace(opcode, decode(opcode)).first->second);
}

const Form& form_of(const Call& call) {
  if (!self->block) fail("crash", "host code runs the PTX instruction %s", call.opcode);
  return form_of(call.opcode);
}

void malformed(const Form& form) {
  fail("unsupported", "%s with these types and operands. Write it in plain CUDA C++", form.opcode);
}

void check_alignment(const Form& form, const void* address, size_t bytes) {
  if (size_t(address) % bytes && is_device_memory(address))
    fail("crash", "%s needs %zu-byte alignment, and is given a misaligned address: %s", form.opcode, bytes,
         describe(address).c_str());
}

}  // namespace sim

uint64_t cuco_sim::ptx::run(void instruction(Call), const char* opcode, int count, ...) noexcept {
  ENTER();
  uint64_t values[count + 1];
  va_list given;
  va_start(given, count);
  for (int i = 0; i < count; ++i) values[i] = va_arg(given, uint64_t);
  va_end(given);
  values[count] = 0;
  instruction({opcode, values, count});
  return values[0];
}
