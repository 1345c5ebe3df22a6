// Compares Python objects with a pattern, by pointers alone. fast_guard.py makes the patterns.
//
// A pattern is one of:
//   Ellipsis                        anything
//   [KIND, type, child patterns...] a value of exactly that type. A dict's children are keys and patterns in turn
//   any other object                that very object

#include <Python.h>

enum { DICT, SEQUENCE, INSTANCE, OBJECT, TENSOR };

static int matches(PyObject *value, PyObject *pattern, PyObject *tensors);

static int has_parts(PyObject *value, long kind, PyObject **parts, Py_ssize_t count, PyObject *tensors) {
    PyObject *key, *item;
    Py_ssize_t position = 0;
    switch (kind) {
    case DICT:
        for (Py_ssize_t i = 0; i < count; i += 2)
            if (!PyDict_Next(value, &position, &key, &item) || key != parts[i] || !matches(item, parts[i + 1], tensors))
                return 0;
        return 2 * PyDict_GET_SIZE(value) == count;
    case SEQUENCE:
        for (Py_ssize_t i = 0; i < count && Py_SIZE(value) == count; i++)
            if (!matches(PySequence_Fast_GET_ITEM(value, i), parts[i], tensors))
                return 0;
        return Py_SIZE(value) == count;
    case INSTANCE: {
        PyObject *attributes = PyObject_GenericGetDict(value, NULL);
        int is_match = attributes && matches(attributes, parts[0], tensors);
        Py_XDECREF(attributes);
        return is_match;
    }
    case TENSOR:
        return PyList_Append(tensors, value) == 0;
    default:
        return 1;
    }
}

static int matches(PyObject *value, PyObject *pattern, PyObject *tensors) {
    if (!PyList_CheckExact(pattern))
        return pattern == value || pattern == Py_Ellipsis;
    PyObject **fields = PySequence_Fast_ITEMS(pattern);
    if ((PyObject *)Py_TYPE(value) != fields[1])
        return 0;
    Py_INCREF(value);  // making an instance's dictionary may start the collector
    int is_match = has_parts(value, PyLong_AsLong(fields[0]), fields + 2, Py_SIZE(pattern) - 2, tensors);
    Py_DECREF(value);
    return is_match;
}

// match(value, pattern): the tensors that the pattern asks for, or None.
static PyObject *match(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    PyObject *tensors = PyList_New(0);
    if (!tensors || (count == 2 && matches(args[0], args[1], tensors)))
        return tensors;
    Py_DECREF(tensors);
    return PyErr_Occurred() ? NULL : Py_BuildValue("");
}

static PyMethodDef methods[] = {{"match", (PyCFunction)match, METH_FASTCALL}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "fast_guard", NULL, -1, methods};

PyMODINIT_FUNC PyInit_fast_guard(void) { return PyModule_Create(&definition); }
