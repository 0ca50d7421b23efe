// The usual call of NAME.step, with hardly any Python: Package.call, for a call that already has its plan.
#pragma once
#define Py_LIMITED_API 0x030A0000
#include <Python.h>

#include <algorithm>
#include <memory>

#include "tensors.h"

namespace exported {

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Owned = std::unique_ptr<PyObject, Release>;

inline const ExchangeApi* exchange;

// describe(tensors) -> bytes that differ with their classes, devices, dtypes and shapes; None for one without memory
inline PyObject* describe_tensors(PyObject*, PyObject* tensors) {
  int64_t words[512], *end = words;
  for (Py_ssize_t i = 0; i < PyTuple_Size(tensors); ++i) {
    PyObject* const tensor = PyTuple_GetItem(tensors, i);
    TensorView view;
    if (exchange->view(tensor, &view) || end + 5 + view.axes > std::end(words)) return PyErr_Clear(), Py_NewRef(Py_None);
    for (const int64_t word : {intptr_t(Py_TYPE(tensor)), int64_t(view.device_type), int64_t(view.device), int64_t(view.dtype), int64_t(view.axes)})
      *end++ = word;
    end = std::copy_n(view.shape, view.axes, end);
  }
  return PyErr_Occurred() ? nullptr : PyBytes_FromStringAndSize(reinterpret_cast<char*>(words), (end - words) * sizeof *end);
}

inline Owned attribute(PyObject* object, PyObject* name) { return Owned(object ? PyObject_GetAttr(object, name) : nullptr); }

// Takes over the result of a call. One that failed counts as true.
inline bool is_true(PyObject* result) { return !result || PyObject_IsTrue(Owned(result).get()); }

// Package.__init__ makes the settings.
enum Setting { long_way, objections, is_grad_enabled, any_requires_grad, forward_ad, c10d, teams, counts };

// The plan's `quick`, or null if the call must go the long way.
inline Owned find_quick(PyObject* settings, PyObject* tensors, PyObject* numbers, PyObject* group) {
  static PyObject *const level = PyUnicode_InternFromString("_current_level"), *const world = PyUnicode_InternFromString("_world"),
                  *const default_group = PyUnicode_InternFromString("default_pg"),
                  *const shortcuts = PyUnicode_InternFromString("shortcuts"), *const quick = PyUnicode_InternFromString("quick");
  const auto setting = [&](Setting place) { return PyTuple_GetItem(settings, place); };
  for (Py_ssize_t i = 0; i < PyTuple_Size(setting(objections)); ++i)
    if (is_true(PyObject_CallNoArgs(PyTuple_GetItem(setting(objections), i)))) return nullptr;
  if (is_true(PyObject_CallNoArgs(setting(is_grad_enabled))))
    if (PyErr_Occurred() || is_true(PyObject_CallObject(setting(any_requires_grad), tensors))) return nullptr;
  if (const Owned dual = attribute(setting(forward_ad), level); !dual || PyLong_AsLong(dual.get()) >= 0) return nullptr;

  const Owned named = group == Py_None ? attribute(attribute(setting(c10d), world).get(), default_group) : Owned(Py_NewRef(group));
  if (!named) return nullptr;
  const Owned table = attribute(PyDict_GetItem(setting(teams), Owned(PyLong_FromVoidPtr(named.get())).get()), shortcuts);
  const Owned described(table ? describe_tensors(nullptr, tensors) : nullptr);
  if (!described) return nullptr;
  const Owned key(PyTuple_Pack(5, described.get(), numbers, Py_None, Py_False, Py_False));  // as in Package._plan
  Owned found = attribute(PyDict_GetItem(table.get(), key.get()), quick);
  return found.get() == Py_None ? nullptr : std::move(found);
}

// shortcut(settings, tensors, numbers, group)
inline PyObject* shortcut(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  static PyObject* const kernel = PyUnicode_InternFromString("kernel");
  if (count != 4) return PyErr_Format(PyExc_TypeError, "shortcut takes its settings, tensors, numbers and a group");
  PyObject *const settings = arguments[0], *const tensors = arguments[1];
  const Owned quick = find_quick(settings, tensors, arguments[2], arguments[3]);
  if (!quick) {
    PyErr_Clear();  // the long way meets the same trouble
    return PyObject_CallFunctionObjArgs(PyTuple_GetItem(settings, long_way), tensors, arguments[2], arguments[3], nullptr);
  }
  PyObject *const note = PyTuple_GetItem(quick.get(), 0), *const direct = PyTuple_GetItem(quick.get(), 1),
           *const runner = PyTuple_GetItem(quick.get(), 2), *const counters = PyTuple_GetItem(settings, counts);
  if (!Owned(PyObject_CallNoArgs(note))) return nullptr;
  PyDict_SetItem(counters, kernel, Owned(PyLong_FromLongLong(PyLong_AsLongLong(PyDict_GetItem(counters, kernel)) + 1)).get());
  Owned outputs(PyObject_CallFunctionObjArgs(direct, tensors, nullptr));
  return outputs.get() == Py_None ? PyObject_CallFunctionObjArgs(runner, tensors, nullptr) : outputs.release();
}

}  // namespace exported
