// The native half of the Python package. It is not linked with PyTorch, so one build fits every version.
#include "shortcut.h"

#include <cstring>
#include <memory>
#include <optional>

#include "self_check.h"

using namespace exported;

namespace {

constexpr size_t most_tensors = std::max<size_t>(sizeof(API(tensors)) / sizeof(Buffer), 1);

// A communicator, and the stream that its steps run on.
struct Link {
  Machine machine;
  cudaStream_t stream;
  bool for_default_stream;

  // A blocking stream is ordered with the default stream by CUDA itself, which is cheaper than events.
  cudaStream_t stream_for(cudaStream_t caller) const { return !caller && for_default_stream ? stream : caller; }
};

// An instance with its symmetric tensors.
struct Engine {
  const Link& link;
  Cleanup memory;
  std::optional<Instance> instance;
  Sizes dims;
};

struct OnDevice {
  explicit OnDevice(int wanted) : wanted(wanted) {
    CHECK(cudaGetDevice, &before);
    if (before != wanted) CHECK(cudaSetDevice, wanted);
  }
  ~OnDevice() {
    if (before != wanted) cudaSetDevice(before);
  }
  int wanted, before;
};

// Runs `work` without the GIL. False if it threw; a Python exception is set then.
template <class Work> bool released(Work work) {
  if (PyErr_Occurred()) return false;
  PyObject* kind = nullptr;
  std::string reason;
  PyThreadState* const state = PyEval_SaveThread();
  try {
    work();
  } catch (const Hang& error) {
    kind = PyExc_TimeoutError, reason = error.what();
  } catch (const std::exception& error) {
    kind = PyExc_RuntimeError, reason = error.what();
  }
  PyEval_RestoreThread(state);
  if (kind) PyErr_SetString(kind, reason.c_str());
  return !kind;
}

template <class T> T* address(PyObject* number) { return static_cast<T*>(PyLong_AsVoidPtr(number)); }

void read_sizes(PyObject* tuple, Sizes& sizes) {
  sizes.resize(dimensions.size());
  for (size_t i = 0; i < sizes.size(); ++i) sizes[i] = PyLong_AsLongLong(PyTuple_GetItem(tuple, i));
}

bool overlap(const void* a, size_t a_bytes, const void* b, size_t b_bytes) {
  return uintptr_t(a) < uintptr_t(b) + b_bytes && uintptr_t(b) < uintptr_t(a) + a_bytes;
}

// The judge gives a kernel aligned tensors, of which none shares memory with one that is written.
bool lie_as_judged(const Instance& instance, void* const* given) {
  for (size_t i = 0; i < tensor_kinds.size(); ++i) {
    if (tensor_kinds[i].ordinary && uintptr_t(given[i]) % verified_alignment) return false;
    for (size_t other = 0; other < tensor_kinds.size(); ++other) {
      const TensorKind& kind = tensor_kinds[other];
      const Buffer& own = instance.buffers[other];
      if (other != i && kind.output && overlap(given[i], instance.bytes(i), given[other], instance.bytes(other))) return false;
      if (!kind.ordinary && (other != i || given[i] != own.data) && overlap(given[i], instance.bytes(i), own.data, own.bytes))
        return false;
    }
  }
  return true;
}

void copy(void* to, const void* from, size_t bytes, cudaStream_t stream) {
  if (to != from && bytes) CHECK(cudaMemcpyAsync, to, from, bytes, cudaMemcpyDeviceToDevice, stream);
}

void enqueue_work(Instance& instance, void* const* given, bool prepare, bool step) {
  for (size_t i = 0; i < tensor_kinds.size(); ++i) {
    const TensorKind& kind = tensor_kinds[i];
    Buffer& own = instance.buffers[i];
    if (kind.ordinary) own.data = given[i];
    else if (kind.input && (kind.constant ? prepare : step)) copy(own.data, given[i], instance.bytes(i), instance.stream);
  }
  if (prepare) instance.prepare();
  if (!step) return;
  instance.step();
  for (size_t i = 0; i < tensor_kinds.size(); ++i)
    if (tensor_kinds[i].output) copy(given[i], instance.buffers[i].data, instance.bytes(i), instance.stream);
}

// unique_id() -> bytes
PyObject* unique_id(PyObject*, PyObject*) {
  ncclUniqueId id;
  return released([&] { CHECK(ncclGetUniqueId, &id); }) ? PyBytes_FromStringAndSize(id.internal, sizeof id) : nullptr;
}

// start(PyTorch's exchange API, device): raises if this rank cannot use the library, before any other waits for it.
PyObject* start(PyObject*, PyObject* arguments) {
  PyObject* capsule;
  int device;
  if (!PyArg_ParseTuple(arguments, "Oi", &capsule, &device)) return nullptr;
  exchange = static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule, "dlpack_exchange_api"));
  while (exchange && exchange->major != 1) exchange = static_cast<const ExchangeApi*>(exchange->earlier_api);
  if (!exchange || !exchange->view) return PyErr_Format(PyExc_RuntimeError, "the kernel needs PyTorch 2.10 or later");
  const bool done = released([&] {
    OnDevice on(device);
    CHECK(cudaSetDevice, device);  // makes its context, if it has none
  });
  return done ? Py_BuildValue("") : nullptr;
}

// connect(id, rank, ranks, device, stream) -> (link, how the machine differs from the verified one)
PyObject* connect_ranks(PyObject*, PyObject* arguments) {
  PyObject *bytes, *caller;
  int rank, ranks, device;
  if (!PyArg_ParseTuple(arguments, "SiiiO", &bytes, &rank, &ranks, &device, &caller)) return nullptr;
  ncclUniqueId id{};
  memcpy(&id, PyBytes_AsString(bytes), min<size_t>(PyBytes_Size(bytes), sizeof id));
  cudaStream_t stream = address<CUstream_st>(caller);
  Link* link = nullptr;
  const bool done = released([&] {
    OnDevice on(device);
    ncclComm_t comm;
    CHECK(ncclCommInitRank, &comm, ranks, id, rank);
    link = new Link{Machine(comm), stream, !stream};
    if (!stream) CHECK(cudaStreamCreate, &link->stream);
  });
  return done ? Py_BuildValue("Ns", PyLong_FromVoidPtr(link), link->machine.difference().c_str()) : nullptr;
}

// disconnect(link)
PyObject* disconnect(PyObject*, PyObject* number) {
  const std::unique_ptr<Link> link(address<Link>(number));
  const bool done = released([&] {
    OnDevice on(link->machine.device);
    CHECK(ncclCommDestroy, link->machine.comm);
    if (link->for_default_stream) CHECK(cudaStreamDestroy, link->stream);
  });
  return done ? Py_BuildValue("") : nullptr;
}

// create(link, is the winner, place of the shape to check or -1, largest dims, engine to share with or 0, sms, timeout)
// -> (engine, address of each tensor)
PyObject* create(PyObject*, PyObject* arguments) {
  PyObject *number, *dims, *shared;
  int is_winner, shape;
  API(options) options{};
  if (!PyArg_ParseTuple(arguments, "OpiOOid", &number, &is_winner, &shape, &dims, &shared, &options.sms,
                        &options.timeout_seconds))
    return nullptr;
  const Engine* const share = address<Engine>(shared);
  Engine* made = nullptr;
  const Link& link = *address<Link>(number);
  Sizes largest;
  read_sizes(dims, largest);
  const bool done = released([&] {
    const Machine& machine = link.machine;
    OnDevice on(machine.device);
    CHECK(cudaDeviceSynchronize);  // the application's own collectives must not run beside those of the set-up
    if (shape >= 0) self_check(machine, judged_shapes.at(shape), options);
    std::unique_ptr<Engine> engine(new Engine{link});
    Buffers buffers(tensor_kinds.size());
    for (size_t i = 0; i < buffers.size(); ++i) {
      if (tensor_kinds[i].ordinary) continue;
      if (share && !tensor_kinds[i].constant) buffers[i] = share->instance->buffers[i];
      else buffers[i] = machine.borrow(tensor_bytes(i, largest, machine.ranks), true, engine->memory);
    }
    engine->instance.emplace(is_winner ? winner : baseline, machine, link.stream, largest, buffers, options);
    Instance& instance = *engine->instance;
    if (std::ranges::none_of(tensor_kinds, &TensorKind::constant)) instance.enqueue(link.stream, [&] { instance.prepare(); });
    made = engine.release();
  });
  if (!done) return nullptr;
  PyObject* const addresses = PyTuple_New(tensor_kinds.size());
  for (size_t i = 0; i < tensor_kinds.size(); ++i)
    PyTuple_SetItem(addresses, i, PyLong_FromVoidPtr(made->instance->buffers[i].data));
  return Py_BuildValue("NN", PyLong_FromVoidPtr(made), addresses);
}

// destroy(engine)
PyObject* destroy(PyObject*, PyObject* number) {
  Engine* const engine = address<Engine>(number);
  const bool done = released([&] {
    OnDevice on(engine->link.machine.device);
    std::unique_ptr<Engine>(engine)->instance->close();
  });
  return done ? Py_BuildValue("") : nullptr;
}

// prepare(engine, stream, address of each tensor)
PyObject* prepare(PyObject*, PyObject* arguments) {
  PyObject *number, *stream, *addresses;
  if (!PyArg_ParseTuple(arguments, "OOO", &number, &stream, &addresses)) return nullptr;
  Engine& engine = *address<Engine>(number);
  const cudaStream_t caller = engine.link.stream_for(address<CUstream_st>(stream));
  void* given[most_tensors];
  for (size_t i = 0; i < tensor_kinds.size(); ++i) given[i] = address<void>(PyTuple_GetItem(addresses, i));
  const bool done = released([&] {
    OnDevice on(engine.link.machine.device);
    engine.instance->enqueue(caller, [&] { enqueue_work(*engine.instance, given, true, false); });
  });
  return done ? Py_BuildValue("") : nullptr;
}

// step(settings, inputs) -> the new outputs; or None, with nothing done, if the inputs do not lie as the judge's did or
// another device is current. The settings are: engine, dims, whether to prepare first, a function that makes a tensor,
// its arguments for each new output, a function that counts changes of tensors, and a list of further ones for it.
PyObject* step(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  if (count != 2) return PyErr_Format(PyExc_TypeError, "step takes its settings and the inputs");
  const auto setting = [&](int place) { return PyTuple_GetItem(arguments[0], place); };
  Engine& engine = *address<Engine>(setting(0));
  read_sizes(setting(1), engine.dims);
  const bool prepare = setting(2) == Py_True;
  PyObject *const empty = setting(3), *const layouts = setting(4), *const inputs = arguments[1];
  const int device = engine.link.machine.device;
  const size_t first_output = tensor_kinds.size() - PyTuple_Size(layouts);

  Owned outputs(PyTuple_New(PyTuple_Size(layouts)));
  void *given[most_tensors], *stream;
  for (size_t i = 0; i < tensor_kinds.size(); ++i) {
    PyObject* const tensor =
        i < first_output ? PyTuple_GetItem(inputs, i) : PyObject_CallObject(empty, PyTuple_GetItem(layouts, i - first_output));
    if (tensor && i >= first_output) PyTuple_SetItem(outputs.get(), i - first_output, tensor);
    TensorView view;
    if (!tensor || exchange->view(tensor, &view)) return nullptr;
    if (view.device != device || !view.is_contiguous()) Py_RETURN_NONE;
    given[i] = view.data + view.offset;
  }
  if (exchange->current_stream(cuda_device_type, device, &stream)) return nullptr;

  bool fits = false;
  const bool done = released([&] {
    Instance& instance = *engine.instance;
    instance.resize(engine.dims);
    if (!(fits = lie_as_judged(instance, given))) return;
    OnDevice on(device);
    instance.enqueue(engine.link.stream_for(cudaStream_t(stream)), [&] { enqueue_work(instance, given, prepare, true); });
  });
  if (!done) return nullptr;
  if (!fits) Py_RETURN_NONE;

  const Owned changed(PySequence_List(setting(6)));
  for (size_t i = 0; i < first_output; ++i)
    if (tensor_kinds[i].output) PyList_Append(changed.get(), PyTuple_GetItem(inputs, i));
  if (PyList_Size(changed.get()) && !Owned(PyObject_CallFunctionObjArgs(setting(5), changed.get(), nullptr))) return nullptr;
  return outputs.release();
}

PyMethodDef functions[] = {
    {"unique_id", unique_id, METH_NOARGS},
    {"start", start, METH_VARARGS},
    {"connect", connect_ranks, METH_VARARGS},
    {"disconnect", disconnect, METH_O},
    {"create", create, METH_VARARGS},
    {"destroy", destroy, METH_O},
    {"describe", describe_tensors, METH_O},
    {"shortcut", reinterpret_cast<PyCFunction>(shortcut), METH_FASTCALL},
    {"prepare", prepare, METH_VARARGS},
    {"step", reinterpret_cast<PyCFunction>(step), METH_FASTCALL},
    {},
};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", nullptr, -1, functions};

}  // namespace

PyMODINIT_FUNC PyInit__native() { return PyModule_Create(&definition); }
