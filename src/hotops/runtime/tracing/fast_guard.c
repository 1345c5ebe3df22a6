// Compares Python objects with a pattern, by pointers alone. fast_guard.py makes the patterns.
//
// A pattern is one of:
//   Ellipsis                        anything
//   [KIND, type, child patterns...] a value of exactly that type. A dict's children are keys and patterns in turn.
//                                   An instance's are its class's version or None, and the pattern of its dict
//   any other object                that very object
//
// After a training step all of that has left the caches, and a walk is a chain of misses. So each walk leaves a trail
// of the addresses that it read, and the next prefetches along it.

#include <Python.h>

enum { DICT, SEQUENCE, INSTANCE, OBJECT, TENSOR };
enum { LINE = 64, AHEAD = 32 };

typedef struct {
    PyObject *tensors;
    const char **trail;
    Py_ssize_t length, reads;
} Walk;

static void note(Walk *walk, const void *start, Py_ssize_t bytes) {
    for (Py_ssize_t offset = 0; offset < bytes; offset += LINE, walk->reads++) {
        if (walk->reads + AHEAD < walk->length)
            __builtin_prefetch(walk->trail[walk->reads + AHEAD]);
        if (walk->reads < walk->length)
            walk->trail[walk->reads] = (const char *)start + offset;
    }
}

static int matches(PyObject *value, PyObject *pattern, Walk *walk);

static int has_parts(PyObject *value, long kind, PyObject **parts, Py_ssize_t count, Walk *walk) {
    PyObject *key, *item;
    Py_ssize_t position = 0;
    switch (kind) {
    case DICT:
        note(walk, ((PyDictObject *)value)->ma_keys, count ? LINE + count * sizeof(key) : 0);
        for (Py_ssize_t i = 0; i < count; i += 2)
            if (!PyDict_Next(value, &position, &key, &item) || key != parts[i] || !matches(item, parts[i + 1], walk))
                return 0;
        return 2 * PyDict_GET_SIZE(value) == count;
    case SEQUENCE:
        for (Py_ssize_t i = 0; i < count && Py_SIZE(value) == count; i++)
            if (!matches(PySequence_Fast_GET_ITEM(value, i), parts[i], walk))
                return 0;
        return Py_SIZE(value) == count;
    case INSTANCE: {
        if (parts[0] != Py_None && PyLong_AsUnsignedLong(parts[0]) != Py_TYPE(value)->tp_version_tag)
            return 0;
        PyObject *attributes = PyObject_GenericGetDict(value, NULL);
        int is_match = attributes && matches(attributes, parts[1], walk);
        Py_XDECREF(attributes);
        return is_match;
    }
    case TENSOR:
        return PyList_Append(walk->tensors, value) == 0;
    default:
        return 1;
    }
}

static int matches(PyObject *value, PyObject *pattern, Walk *walk) {
    if (pattern == Py_Ellipsis || pattern == value)
        return 1;
    if (!PyList_CheckExact(pattern))
        return 0;
    PyObject **fields = PySequence_Fast_ITEMS(pattern);
    note(walk, pattern, LINE);
    note(walk, fields, Py_SIZE(pattern) * sizeof(*fields));
    note(walk, value, LINE);
    if ((PyObject *)Py_TYPE(value) != fields[1])
        return 0;
    Py_INCREF(value);  // making an instance's dictionary may start the collector
    int is_match = has_parts(value, PyLong_AsLong(fields[0]), fields + 2, Py_SIZE(pattern) - 2, walk);
    Py_DECREF(value);
    return is_match;
}

// match(value, pattern, trail): the tensors that the pattern asks for, or None. `trail` is a bytearray.
static PyObject *match(PyObject *module, PyObject *args) {
    PyObject *value, *pattern, *trail;
    Py_buffer view;  // it keeps another thread from resizing the trail
    if (!PyArg_ParseTuple(args, "OOY", &value, &pattern, &trail) || PyObject_GetBuffer(trail, &view, PyBUF_WRITABLE))
        return NULL;
    Walk walk = {PyList_New(0), view.buf, view.len / sizeof(void *), 0};
    int is_match = walk.tensors && matches(value, pattern, &walk);
    PyBuffer_Release(&view);
    if (is_match && walk.reads > walk.length && PyByteArray_Resize(trail, walk.reads * sizeof(void *)))
        PyErr_Clear();
    if (is_match)
        return walk.tensors;
    Py_XDECREF(walk.tensors);
    return PyErr_Occurred() ? NULL : Py_BuildValue("");
}

// version(type): it changes with any attribute of the class or of its bases. 0 if it has none.
static PyObject *version(PyObject *module, PyObject *type) {
    return PyLong_FromUnsignedLong(((PyTypeObject *)type)->tp_version_tag);
}

static PyMethodDef methods[] = {{"match", match, METH_VARARGS}, {"version", version, METH_O}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "fast_guard", NULL, -1, methods};

PyMODINIT_FUNC PyInit_fast_guard(void) { return PyModule_Create(&definition); }
