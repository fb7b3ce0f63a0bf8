// The warm call's check that what a trace read from Python is still as it was.
#include "runtime_arguments.h"

namespace tw::python {
namespace {

/// As in tilewright/compilation/dependencies.py. A guard is a tuple of its kind, a holder, a key and what is expected.
enum Kind : uint8_t { kItem, kAttribute, kListItems, kDictItems, kCall };

bool is_true(int outcome) {
  if (outcome < 0) PyErr_Clear();
  return outcome > 0;
}

/// Assigning an equal int or string changes nothing.
bool is_same(PyObject* now, PyObject* then) {
  if (now == then) return true;
  if (now == nullptr) return PyErr_Clear(), false;
  const bool is_plain = Py_TYPE(now) == Py_TYPE(then) && (PyLong_CheckExact(now) || PyUnicode_CheckExact(now));
  return is_plain && is_true(PyObject_RichCompareBool(now, then, Py_EQ));
}

bool list_has(PyObject* list, PyObject* items) {
  const Py_ssize_t count = PyTuple_Size(items);
  if (PyList_Size(list) != count) return false;
  for (Py_ssize_t i = 0; i < count; ++i) {
    if (!is_same(PyList_GetItem(list, i), PyTuple_GetItem(items, i))) return false;
  }
  return true;
}

/// In `items`, keys and values take turns.
bool dict_has(PyObject* dict, PyObject* items) {
  if (2 * PyDict_Size(dict) != PyTuple_Size(items)) return false;
  PyObject *key = nullptr, *value = nullptr;
  for (Py_ssize_t position = 0, i = 0; PyDict_Next(dict, &position, &key, &value) != 0; i += 2) {
    if (!is_same(key, PyTuple_GetItem(items, i)) || !is_same(value, PyTuple_GetItem(items, i + 1))) return false;
  }
  return true;
}

bool holds(PyObject* guard) {
  PyObject *holder = PyTuple_GetItem(guard, 1), *key = PyTuple_GetItem(guard, 2), *then = PyTuple_GetItem(guard, 3);
  switch (PyLong_AsLong(PyTuple_GetItem(guard, 0))) {
    case kItem: return is_same(PyDict_GetItemWithError(holder, key), then);
    case kAttribute: return is_same(nb::steal(PyObject_GetAttr(holder, key)).ptr(), then);
    case kListItems: return list_has(holder, then);
    case kDictItems: return dict_has(holder, then);
    default: return nb::handle(holder)().equal(nb::handle(then));
  }
}

/// Not bound by nanobind, whose search for an overload would cost more than most checks do.
PyObject* guards_hold(PyObject* /*module*/, PyObject* guards) noexcept {
  try {
    const Py_ssize_t count = PyTuple_Size(guards);
    for (Py_ssize_t i = 0; i < count; ++i) {
      if (!holds(PyTuple_GetItem(guards, i))) Py_RETURN_FALSE;
    }
    return count < 0 ? nullptr : Py_NewRef(Py_True);
  } catch (nb::python_error& error) {
    return error.restore(), nullptr;
  }
}

}  // namespace

void bind_guards(nb::module_& m) {
  static PyMethodDef methods[] = {{"guards_hold", guards_hold, METH_O, nullptr}, {}};
  if (PyModule_AddFunctions(m.ptr(), methods) != 0) throw nb::python_error();
}

}  // namespace tw::python
