# Folds a norm's measured statistics into the coefficients of a fused load. It runs on one thread
# between two layers, with cold caches, where a dozen NumPy calls would take as long as a small
# layer.

from libc.math cimport sqrt


def standardize(coefficients, tuple parts, isize group, bint across_batch, double eps, isize first,
                isize stop):
    """Set the centers to the group means, and divide the scales by the standard deviations.

    `coefficients` is (N, coefficient, channel), for channels `first` to `stop` of the concatenated
    `parts`. Each part is float64 and (2, N, channel): the means, then the variances.
    """
    cdef View dst = make_view(coefficients, 0, True), part
    cdef isize samples = dst.shape[0], width = 0, first_channel = 0, n, c
    for moments in parts:
        width += make_view(moments, 0).shape[2]
    cdef bytearray buffer = bytearray(samples * width * sizeof(Moments))
    cdef Moments* partials = <Moments*><char*>buffer
    cdef Moments pooled = Moments(1, 0, 0)
    cdef double deviation = 1
    cdef char* address
    cdef Affine affine
    for moments in parts:
        part = make_view(moments, 0)
        for n in range(samples):
            for c in range(part.shape[2]):
                address = part.data + n * part.strides[1] + c * part.strides[2]
                partials[n * width + first_channel + c] = Moments(
                    1, get_real(address, 8), get_real(address + part.strides[0], 8))
        first_channel += part.shape[2]
    for n in range(samples):
        for c in range(first, stop):
            if c == first or c % group == 0:
                pooled = merge_moments(partials + (0 if across_batch else n) * width + c
                                       - c % group, samples if across_batch else 1, width, group)
                deviation = sqrt(pooled.squares / pooled.count + eps)
            address = dst.data + n * dst.strides[0] + (c - first) * dst.itemsize
            affine.center = address + <isize>CENTER * dst.strides[1]
            affine.scale = address + <isize>SCALE * dst.strides[1]
            affine.shift = address + <isize>SHIFT * dst.strides[1]
            set_affine(&affine, 0, dst.itemsize, pooled.mean,
                       get_real(affine.scale, dst.itemsize) / (deviation or INFINITY),
                       get_real(affine.shift, dst.itemsize))
