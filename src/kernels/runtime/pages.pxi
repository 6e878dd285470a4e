# Prefaulting of newly allocated outputs.

cdef int touch_planes(View* out, ThreadPool pool) except -1:
    """Distribute the page faults of a large channels-first output across threads.

    A convolution task writes to every channel, so all threads would zero each new huge page.
    """
    cdef isize plane = out.shape[Z] * out.shape[Y] * out.shape[X] * out.itemsize
    cdef bint is_dense = (out.strides[C] == plane and out.strides[X] == out.itemsize
                          and (out.shape[Y] == 1 or out.strides[Y] == out.shape[X] * out.itemsize)
                          and (out.shape[Z] == 1 or out.strides[Z] * out.shape[Z] == plane))
    if is_dense and pool.threads > out.shape[N] and plane < 4 * HUGE_PAGE <= out.shape[C] * plane:
        parallel_for(touch_plane, out, out.shape[N] * out.shape[C], pool)
    return 0


cdef void touch_plane(void* context, isize task, char* scratch) noexcept nogil:
    cdef View* out = <View*>context
    cdef char* plane = (out.data + task // out.shape[C] * out.strides[N]
                        + task % out.shape[C] * out.strides[C])
    cdef isize i
    for i in range(ceil_div(out.strides[C], HUGE_PAGE)):
        touch_page(plane + i * HUGE_PAGE)
