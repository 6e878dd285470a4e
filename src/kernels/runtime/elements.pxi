# Array element types.

import ml_dtypes
import numpy as np

cpdef enum Element:
    # Kernels compute in the first ten. Opaque elements can only be copied.
    F32, F64, I8, I16, I32, I64, U8, U16, U32, U64, F16, BF16, OPAQUE

ELEMENT_TYPES = {
    np.dtype(name): get_element_address for name, get_element_address in [
        ("f4", F32), ("f8", F64), ("i1", I8), ("i2", I16), ("i4", I32), ("i8", I64), ("?", U8),
        ("u1", U8), ("u2", U16), ("u4", U32), ("u8", U64), ("f2", F16), (ml_dtypes.bfloat16, BF16)]
}


cdef inline isize get_itemsize(int type) noexcept nogil:
    if type == F32 or type == I32 or type == U32:
        return 4
    if type == F64 or type == I64 or type == U64:
        return 8
    return 1 if type == I8 or type == U8 else 2


cdef inline int get_float_type(isize itemsize) noexcept nogil:
    return F32 if itemsize == 4 else F64


cdef inline isize get_index(char* p, isize itemsize) noexcept nogil:
    if itemsize == 4:
        return load_scalar(<vi32*>p)
    return load_scalar(<vi64*>p)


cdef inline void set_index(char* p, isize index, isize itemsize) noexcept nogil:
    if itemsize == 4:
        store_scalar(<vi32*>p, index)
    else:
        store_scalar(<vi64*>p, index)


cdef inline double get_real(char* p, isize itemsize) noexcept nogil:
    if itemsize == 4:
        return load_scalar(<vf32*>p)
    return load_scalar(<vf64*>p)


cdef inline void set_real(char* p, double value, isize itemsize) noexcept nogil:
    if itemsize == 4:
        store_scalar(<vf32*>p, value)
    else:
        store_scalar(<vf64*>p, value)
