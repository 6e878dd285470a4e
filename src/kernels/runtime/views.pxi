# Array views: an address, an element type and byte strides, with three spatial axes.

from cpython.buffer cimport PyBUF_STRIDES, PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer

cdef enum:
    N, C, Z, Y, X
    VIEW_RANK = 8
    PAGE = 4096
    HUGE_PAGE = 2 << 20

cdef struct View:
    char* data
    int type
    isize itemsize
    isize shape[VIEW_RANK]
    isize strides[VIEW_RANK]

cdef struct ScratchRegion:
    # A named region of scratch.
    isize offset
    isize size


cdef View make_view(array, int spatial_groups=1, bint output=False) except *:
    """Two leading axes, then `spatial_groups` groups, each padded to three axes with unit axes.

    With `spatial_groups=0`, the axes are unchanged. The caller keeps `array` alive.
    """
    cdef Py_buffer buffer
    cdef View v
    cdef isize i, axis, rank
    cdef uintptr_t start
    v.type = ELEMENT_TYPES.get(array.dtype, OPAQUE)
    PyObject_GetBuffer(array, &buffer, PyBUF_STRIDES | (PyBUF_WRITABLE if output else 0))
    v.data, v.itemsize = <char*>buffer.buf, buffer.itemsize
    for i in range(VIEW_RANK):
        v.shape[i], v.strides[i] = 1, 0
    rank = (buffer.ndim - 2) // spatial_groups if spatial_groups else 3
    for i in range(buffer.ndim):
        axis = i if i < 2 else i + ((i - 2) // rank + 1) * (3 - rank)
        v.shape[axis], v.strides[axis] = buffer.shape[i], buffer.strides[i]
    if output and buffer.len >= 2 * HUGE_PAGE:
        # Faulting in new small pages would cost more than most kernels do.
        start = <uintptr_t>buffer.buf // PAGE * PAGE
        advise_huge_pages(<void*>start, <uintptr_t>buffer.buf - start + buffer.len)
    PyBuffer_Release(&buffer)
    return v


cdef View make_numeric_view(array, int spatial_groups=1, bint output=False) except *:
    """Like `make_view`, but reject dtypes that kernels cannot compute with or convert."""
    cdef View v = make_view(array, spatial_groups, output)
    if v.type == OPAQUE:
        raise TypeError(f"the kernels cannot compute with dtype {array.dtype}")
    return v


cdef char* get_address(array) except? NULL:
    cdef Py_buffer buffer
    if array is None:
        return NULL
    PyObject_GetBuffer(array, &buffer, PyBUF_STRIDES)
    cdef char* data = <char*>buffer.buf
    PyBuffer_Release(&buffer)
    return data


cdef bytes pack_bytes(void* params, size_t size):
    """Serialize a plan struct, which Cython has filled from a dict by field name."""
    return (<char*>params)[:size]


cdef list pack_words(void* params, size_t size):
    """Serialize a struct as a list of integers, for one row of a table."""
    return [(<isize*>params)[i] for i in range(size // sizeof(isize))]


cdef int unpack_plan(void* params, size_t size, bytes plan) except -1:
    if <size_t>len(plan) != size:
        raise TypeError(f"plan has {len(plan)} bytes, but this kernel expects {size}")
    memcpy(params, <char*>plan, size)
    return 0


cdef inline View make_strided_view(char* data, int type, isize rank, isize* sizes,
                                   isize* strides) noexcept nogil:
    cdef View v
    cdef isize i
    v.data, v.type, v.itemsize = data, type, get_itemsize(type)
    for i in range(VIEW_RANK):
        v.shape[i], v.strides[i] = sizes[i] if i < rank else 1, strides[i] if i < rank else 0
    return v


cdef inline View slice_view(View* parent, isize rank, isize* start, isize* sizes) noexcept nogil:
    cdef View v = parent[0]
    cdef isize i
    v.data += compute_offset(start, v.strides, rank)
    for i in range(rank):
        v.shape[i] = sizes[i]
    return v


cdef inline isize compute_offset(isize* position, isize* strides, isize rank) noexcept nogil:
    cdef isize total = 0, i
    for i in range(rank):
        total += position[i] * strides[i]
    return total


cdef inline char* get_element_address(View* v, isize* position) noexcept nogil:
    """The address of (n, c, z, y, x)."""
    return v.data + compute_offset(position, v.strides, 5)
