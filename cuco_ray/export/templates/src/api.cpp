// The C API: refuses what was not verified, and turns exceptions into return codes.
#include <cstring>
#include <memory>

#include "self_check.h"

using namespace exported;
using std::to_string;

namespace {

thread_local std::string last_error;

template <class Work> int guarded(Work work) {
  try {
    work();
    return 0;
  } catch (const std::exception& error) {
    last_error = error.what();
    return 1;
  }
}

template <class T> T* required(T* pointer, const char* name) {
  if (!pointer) throw std::invalid_argument(std::string(name) + " is NULL");
  return pointer;
}
#define REQUIRED(pointer) required(pointer, #pointer)

// The header's structs of dimensions and of tensors are arrays with named elements.
template <class Element> std::vector<Element> elements(const void* fields, size_t count) {
  std::vector<Element> all(count);
  if (fields && count) memcpy(all.data(), fields, count * sizeof(Element));
  return all;
}

Sizes sizes_of(const API(dims)* dims) { return elements<int64_t>(REQUIRED(dims), dimensions.size()); }
Buffers buffers_of(const API(tensors)* tensors) { return elements<Buffer>(tensors, tensor_kinds.size()); }

bool is_judged(const Sizes& dims, int ranks) {
  return std::ranges::any_of(judged_shapes, [&](const Shape& shape) { return shape.ranks == ranks && shape.holds(dims); });
}

}  // namespace

struct API(instance) {
  API(instance)(ncclComm_t comm, cudaStream_t stream, const Sizes& dims, const Buffers& given, const API(options)& options)
      : machine(comm), largest(dims), buffers(given), allow_unverified(options.allow_unverified) {
    machine.all_or_none([&] { check_arguments(options); });
    require_equal_dims();
    choose_parts();
    for (const Part& part : parts)
      if (part.shape && !options.skip_self_check) self_check(machine, *part.shape, options);
    for (Part& part : parts) {
      part.instance = std::make_unique<Instance>(winner, machine, stream, part.largest, buffers, options);
      stream = part.instance->stream;
    }
    if (std::ranges::none_of(tensor_kinds, &TensorKind::constant)) prepare(stream, buffers);
  }

  void prepare(cudaStream_t caller, const Buffers& given) {
    take(given);
    for (size_t i = 0; i < buffers.size(); ++i)
      if (tensor_kinds[i].constant) require_memory(i, tensor_bytes(i, largest, machine.ranks));
    for (Part& part : parts) {
      part.instance->buffers = buffers;
      part.instance->enqueue(caller, [&] { part.instance->prepare(); });
    }
    prepared = true;
  }

  void step(cudaStream_t caller, const Sizes& dims, const Buffers& given) {
    if (!prepared) throw std::logic_error("fill the constant inputs and call prepare before the first step");
    if (!has_room(dims))
      throw std::invalid_argument("an instance made for " + describe(largest, machine.ranks) + " cannot run " +
                                  describe(dims, machine.ranks));
    const auto part = std::ranges::find_if(parts, [&](const Part& part) { return part.shape && part.shape->holds(dims); });
    if (part == parts.end()) refuse_unverified("with " + describe(dims, machine.ranks));
    if (!verified_in_graphs) {
      cudaStreamCaptureStatus capture;
      CHECK(cudaStreamIsCapturing, caller, &capture);
      if (capture != cudaStreamCaptureStatusNone) refuse_unverified("in a CUDA graph (`graph: true` in workload.yaml)");
    }
    Instance& instance = *(part == parts.end() ? parts.back() : *part).instance;
    instance.resize(dims);
    take(given);
    for (size_t i = 0; i < buffers.size(); ++i) require_memory(i, instance.bytes(i));
    instance.buffers = buffers;
    instance.enqueue(caller, [&] { instance.step(); });
  }

  void close() {
    for (; !parts.empty(); parts.pop_back()) parts.back().instance->close();
  }

  const Machine machine;
  const Sizes largest;

 private:
  // A Kernel object was judged only at the sizes of the shape that it was constructed for. So that a step takes every
  // verified size, each shape has its own, unless it lies within another.
  struct Part {
    const Shape* shape;  // null: for sizes that were not judged
    Sizes largest;
    std::unique_ptr<Instance> instance;
  };

  void choose_parts() {
    for (const Shape& shape : judged_shapes) {
      const Sizes top = shape.largest_within(largest);
      if (shape.ranks != machine.ranks || !shape.holds(top) || !has_room(top)) continue;
      if (std::ranges::any_of(parts, [&](const Part& part) { return part.shape->contains(shape); })) continue;
      std::erase_if(parts, [&](const Part& part) { return shape.contains(*part.shape); });
      parts.push_back({&shape, top});
    }
    // The last part also runs the sizes that were not judged, so it must have room for all.
    std::ranges::sort(parts, {}, &Part::largest);
    if (parts.empty() || parts.back().largest != largest) parts.push_back({nullptr, largest});
  }

  bool has_room(const Sizes& dims) const {
    for (size_t i = 0; i < dims.size(); ++i)
      if (dimensions[i].varies ? dims[i] > largest[i] : dims[i] != largest[i]) return false;
    return true;
  }

  void check_arguments(const API(options)& options) const {
    if (!doubt.empty()) refuse_unverified("(" + doubt + ")");
    if (const std::string where = machine.difference(); !where.empty()) refuse_unverified(where);
    if (!is_judged(largest, machine.ranks)) refuse_unverified("with " + describe(largest, machine.ranks));
    if (options.sms < 0 || options.sms > machine.sms)
      throw std::invalid_argument("options.sms must be at most " + to_string(machine.sms));
    for (size_t i = 0; i < buffers.size(); ++i)
      if (const size_t bytes = tensor_bytes(i, largest, machine.ranks); !tensor_kinds[i].ordinary) require_memory(i, bytes);
  }

  void require_equal_dims() const {
    Sizes both_signs{0};  // never empty
    for (const int64_t size : largest) both_signs.insert(both_signs.end(), {size, -size});
    if (machine.largest_of_all(both_signs) != both_signs)
      throw std::invalid_argument("the ranks give different dims; this one has " + describe(largest, machine.ranks));
  }

  void refuse_unverified(const std::string& what) const {
    if (!allow_unverified)
      throw std::invalid_argument("the kernel was not verified " + what +
                                  ". Evaluate and export it for this case, or set options.allow_unverified");
  }

  void take(const Buffers& given) {
    for (size_t i = 0; i < given.size(); ++i) {
      if (!given[i].data) continue;
      if (tensor_kinds[i].ordinary) buffers[i] = given[i];
      else if (given[i].data != buffers[i].data) throw std::invalid_argument(tensor_kinds[i].name + " is symmetric, and cannot move");
    }
  }

  void require_memory(size_t tensor, size_t bytes) const {
    const TensorKind& kind = tensor_kinds[tensor];
    const Buffer& buffer = buffers[tensor];
    if (const size_t given = buffer.data ? buffer.bytes : 0; given < bytes)
      throw std::invalid_argument(kind.name + " needs " + to_string(bytes) + " bytes, and has " + to_string(given));
    if (!kind.ordinary && !buffer.window && (machine.local_ranks == machine.ranks || machine.gin))
      throw std::invalid_argument(kind.name + " must be symmetric: get it from the library's alloc");
    if (reinterpret_cast<uintptr_t>(buffer.data) % verified_alignment)
      refuse_unverified("with " + kind.name + " aligned to less than " + to_string(verified_alignment) + " bytes");
  }

  Buffers buffers;
  const bool allow_unverified;
  std::vector<Part> parts;
  bool prepared = false;
};

const char* API(error)() { return last_error.c_str(); }

int API(is_verified)(const API(dims)* dims, int ranks) { return dims && doubt.empty() && is_judged(sizes_of(dims), ranks); }

int API(measure)(const API(dims)* dims, int ranks, API(tensors)* tensors) {
  return guarded([&] {
    Buffers buffers = buffers_of(REQUIRED(tensors));
    for (size_t i = 0; i < buffers.size(); ++i) buffers[i].bytes = tensor_bytes(i, sizes_of(dims), ranks);
    memcpy(tensors, buffers.data(), sizeof *tensors);
  });
}

int API(alloc)(ncclComm_t comm, Buffer* buffer) {
  return guarded([&] { Machine(REQUIRED(comm)).allocate(*REQUIRED(buffer)); });
}

int API(free)(ncclComm_t comm, Buffer* buffer) {
  return guarded([&] { Machine(REQUIRED(comm)).release(*REQUIRED(buffer)); });
}

int API(create)(API(instance)** instance, ncclComm_t comm, cudaStream_t stream, const API(dims)* dims,
                const API(tensors)* tensors, const API(options)* options) {
  return guarded([&] {
    *REQUIRED(instance) = nullptr;
    *instance = new API(instance)(REQUIRED(comm), stream, sizes_of(dims), buffers_of(REQUIRED(tensors)),
                                  options ? *options : API(options){});
  });
}

int API(prepare)(API(instance)* instance, cudaStream_t stream, const API(tensors)* tensors) {
  return guarded([&] { REQUIRED(instance)->prepare(stream, buffers_of(tensors)); });
}

int API(step)(API(instance)* instance, cudaStream_t stream, const API(dims)* dims, const API(tensors)* tensors) {
  return guarded([&] {
    REQUIRED(instance);
    instance->step(stream, dims ? sizes_of(dims) : instance->largest, buffers_of(tensors));
  });
}

int API(destroy)(API(instance)* instance) {
  return guarded([&] {
    if (instance) std::unique_ptr<API(instance)>(instance)->close();
  });
}
