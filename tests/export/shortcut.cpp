// The part of the native module that needs no GPU.
#include "shortcut.h"

using namespace exported;

PyObject* start(PyObject*, PyObject* capsule) {
  exchange = static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule, "dlpack_exchange_api"));
  Py_RETURN_NONE;
}

PyMethodDef functions[] = {
    {"start", start, METH_O},
    {"describe", describe_tensors, METH_O},
    {"shortcut", reinterpret_cast<PyCFunction>(shortcut), METH_FASTCALL},
    {},
};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "shortcut", nullptr, -1, functions};

PyMODINIT_FUNC PyInit_shortcut() { return PyModule_Create(&definition); }
