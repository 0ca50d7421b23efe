// The kernel's library. Each rank loads a copy of its own, so that ranks share no globals, as with a process each.
#include <cxxabi.h>
#include <dlfcn.h>
#include <elf.h>
#include <link.h>

#include "ptx.h"

namespace sim {
namespace {

struct Symbol {
  std::string name;
  size_t bytes;
};
std::map<size_t, Symbol> shared_variables, global_variables;  // by offset

constexpr size_t kDynamicCapacity = 256 << 10;
std::map<std::pair<int, size_t>, std::vector<Allocation*>> spare_shared;  // by rank and variable

std::string short_name(const char* mangled) {
  const std::unique_ptr<char, void (*)(void*)> readable(abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr), free);
  const std::string name = readable ? readable.get() : mangled;
  return name.substr(name.rfind(':') + 1);
}

void read_symbols(const char* path) {
  std::string image;
  FILE* file = fopen(path, "rb");
  for (char chunk[1 << 16]; const size_t bytes = fread(chunk, 1, sizeof chunk, file);) image.append(chunk, bytes);
  fclose(file);
  const auto& header = *reinterpret_cast<const Elf64_Ehdr*>(image.data());
  const auto* segments = reinterpret_cast<const Elf64_Phdr*>(&image[header.e_phoff]);
  for (int i = 0; i < header.e_phnum; ++i) {
    if (segments[i].p_type == PT_LOAD) library_bytes = segments[i].p_vaddr + segments[i].p_memsz;
    if (segments[i].p_type == PT_LOAD && segments[i].p_flags & PF_W && !writable_begin)
      writable_begin = segments[i].p_vaddr / 16 * 16;
  }
  const auto* sections = reinterpret_cast<const Elf64_Shdr*>(&image[header.e_shoff]);
  for (int i = 0; i < header.e_shnum; ++i) {
    if (sections[i].sh_type != SHT_SYMTAB) continue;
    const auto* symbols = reinterpret_cast<const Elf64_Sym*>(&image[sections[i].sh_offset]);
    for (size_t j = 0; j < sections[i].sh_size / sizeof *symbols; ++j) {
      const int type = ELF64_ST_TYPE(symbols[j].st_info);
      if ((type != STT_TLS && type != STT_OBJECT) || !symbols[j].st_size) continue;
      const char* name = &image[sections[sections[i].sh_link].sh_offset + symbols[j].st_name];
      (type == STT_TLS ? shared_variables : global_variables)[symbols[j].st_value] = {short_name(name),
                                                                                      symbols[j].st_size};
    }
  }
}

// Offset 0 asks for the start of all thread_local data. g++ finds the guards of constructors that way, and here each
// guard says that its constructor has run: CUDA runs none for __shared__ variables.
char* guards() {
  static Allocation* by_rank[max_ranks];
  Allocation*& memory = by_rank[self->rank->index];
  if (!memory) {
    const auto& [offset, last] = *shared_variables.rbegin();
    memory = allocate(*self->rank, Space::shared, offset + last.bytes, "a __shared__ variable");
    memset(memory->data, 0xFF, memory->bytes);
  }
  return memory->data;
}

size_t variable_at(size_t offset) {
  const auto found = shared_variables.find(offset);
  if (found == shared_variables.end()) fail("unsupported", "this form of __shared__ variable. Declare a plain array");
  return found->second.bytes % cuco_sim::dynamic_shared_length ? offset : kDynamicShared;
}

void check_static_size(const Block& block) {
  size_t bytes = 0;
  for (const auto& [variable, memory] : block.shared) bytes += variable == kDynamicShared ? 0 : memory->bytes;
  const cuco_sim::Launch& how = block.grid->how;
  if (bytes > how.static_shared_limit)
    fail("crash",
         "it has %zu bytes or more of __shared__ variables and %zu of dynamic shared memory. Their sum may be 48 KiB, "
         "or 227 KiB with cudaFuncAttributeMaxDynamicSharedMemorySize",
         bytes, how.shared_bytes);
}

}  // namespace

// Each __shared__ variable is an allocation of its own, so an index beyond one is caught.
char* shared_variable(Block& block, size_t variable) {
  for (const auto& [other, memory] : block.shared)
    if (other == variable) return memory->data;

  const bool dynamic = variable == kDynamicShared;
  std::vector<Allocation*>& spare = spare_shared[{self->rank->index, variable}];
  if (spare.empty() && dynamic)
    spare.push_back(allocate(*self->rank, Space::shared, kDynamicCapacity, "dynamic shared memory"));
  if (spare.empty()) {
    const Symbol& symbol = shared_variables[variable];
    spare.push_back(allocate(*self->rank, Space::shared, symbol.bytes, "__shared__ " + symbol.name));
  }
  Allocation* memory = spare.back();
  spare.pop_back();
  memory->born = now, memory->freed = false;
  if (dynamic) memory->bytes = block.grid->how.shared_bytes;
  memset(memory->data, 0xFF, memory->bytes);  // it starts with whatever the last block left
  block.shared.emplace_back(variable, memory);
  check_static_size(block);
  return memory->data;
}

void* load_library(Rank& rank) {
  const std::string path = format("./rank%d.so", rank.index);
  if (!library_bytes) read_symbols(path.c_str());
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) {
    const char* error = dlerror();
    if (strstr(error, "undefined symbol")) finish("unsupported", error);
    finish("setup", format("it cannot load a kernel: %s. Set TMPDIR to a folder where programs may run.", error));
  }
  link_map* map;
  dlinfo(library, RTLD_DI_LINKMAP, &map);
  rank.library = reinterpret_cast<char*>(map->l_addr);
  rank.globals = allocate(rank, Space::globals, library_bytes - writable_begin + 16, "a __device__ variable");
  return library;
}

void free_shared(Block& block) {
  for (const auto& [variable, memory] : block.shared) {
    memory->freed = true;  // another block of the cluster may still have a pointer to it
    spare_shared[{memory->rank, variable}].push_back(memory);
  }
}

std::string global_at(size_t offset) {
  auto found = global_variables.upper_bound(offset);
  if (found == global_variables.begin()) return "a __device__ variable";
  --found;
  return format("byte %zu of %s", offset - found->first, found->second.name.c_str());
}

}  // namespace sim

struct TlsIndex {
  size_t module, offset;
};
extern "C" void* __tls_get_addr(TlsIndex*);

// __shared__ stands for thread_local, and this is how g++ asks for the address of such a variable.
extern "C" void* __wrap___tls_get_addr(TlsIndex* index) {
  if (!self->block) return __tls_get_addr(index);
  if (!index->offset) return guards();
  for (const auto& [variable, memory] : self->block->shared)
    if (variable == index->offset) return memory->data;
  ENTER();
  return shared_variable(*self->block, variable_at(index->offset));
}

extern "C" clock_t __wrap_clock() {
  ENTER();
  if (!self->block) fail("contract", "it calls clock, but a kernel reads no host clock");
  return 2 * cuco_sim::nanoseconds();
}
