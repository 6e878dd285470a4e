# Checks the error of a block's outputs before they are stored, one depth slice at a time. A depth
# slice belongs to one sample and is checked on its own values, so no sample affects another's
# result.
#
# Probes, the outputs with the largest estimates, are also summed directly. The ratio of their error
# to their estimate scales every estimate in the depth slice, since correlated rounding across
# channels exceeds the estimate. An output fails if its error may be large relative to its own
# conv(|x|, |w|), or to the depth slice's largest output, which is a lower bound on the call's.

cdef struct ErrorCheckPlan:
    # Errors are in roundoffs.
    isize probes  # per depth slice
    double tolerance  # relative to the largest output
    double local_tolerance  # relative to conv(|x|, |w|)
    double max_to_typical_ratio  # of the error, among outputs with equal estimates
    double min_ratio  # of typical error to estimate, regardless of the probes
    double local_ratio  # `min_ratio` for the local check, which can afford the worst known ratio
    double safety_factor  # on the tolerance, for a depth slice that fails the max-norm check
    double roundoff
    ScratchRegion probe_offsets
    ScratchRegion probe_sums
    ScratchRegion failures

cdef struct OutputRange:
    # The in-bounds outputs of a depth slice, along (z, y, x).
    isize first[3]
    isize stop[3]

cdef struct ErrorCheck:
    ErrorCheckPlan* error_check
    Repair repair
    char* bias  # Outputs are checked with the bias, and before the other post-ops.
    isize channel  # the first output channel
    bint all_taps_nonzero  # A bound of zero then implies an all-zero window.
    isize* probes
    isize probe_count
    isize* failures
    isize failure_count


cdef void choose_probes(ErrorCheck* check, MaxVariances* max_variances, isize lanes) noexcept nogil:
    cdef isize _probe, i, best
    for _probe in range(check.error_check.probes):
        best = 0
        for i in range(lanes):
            best = i if max_variances.variances[i] > max_variances.variances[best] else best
        if max_variances.variances[best] > 0:
            check.probes[check.probe_count] = max_variances.offsets[best]
            check.probe_count += 1
            max_variances.variances[best] = 0


cdef double measure_error_ratio(real* direct, ErrorCheck* check, isize depth_slice) noexcept nogil:
    """The ratio of typical error to estimate, maximized over a depth slice's probes."""
    cdef TileBlock* b = check.repair.b
    cdef ErrorMaps* maps = check.repair.maps
    cdef isize itemsize = lane_size(direct), size = check.repair.out_channels.count * itemsize, i, v
    cdef double largest = -1, variance, mean
    cdef real error, squares, max_square, unit
    cdef real* actual
    for i in range(check.probe_count):
        if check.probes[i] // maps.slice_pitch != depth_slice:
            continue
        variance = get_real(get_map(b, maps, maps.variances, 0) + check.probes[i], itemsize)
        if not variance < INFINITY:
            continue
        actual = <real*>get_output_address(b, maps, check.probes[i])
        squares = fill(direct, 0)
        max_square = squares
        unit = fill(direct, 1 / (check.error_check.roundoff * sqrt(variance)))
        for v in range(ceil_div(size, VECTOR)):
            error = unit * (load(actual + v, size - v * VECTOR)
                            - load(add_offset(direct, i * b.blocking.output.pixel_bytes) + v,
                                   size - v * VECTOR))
            squares, max_square = squares + error * error, max_ignore_nan(max_square, error * error)
        mean = reduce_add(squares) / check.repair.out_channels.count
        if not mean < INFINITY:
            return INFINITY
        # The mean would mask a large error in a single channel.
        largest = max(largest, mean, reduce_max(max_square) / 9)
    return sqrt(largest) if largest >= 0 else check.error_check.local_ratio


cdef inline real is_locally_accurate(real variance, real bound, real margin) noexcept nogil:
    cdef real allowed = bound * margin
    return bit_or(less(variance, allowed * allowed), equal(variance, <real>fill(&bound, 0)))


cdef inline double find_peak(real margin, ErrorCheck* check, isize depth_slice,
                             OutputRange* outputs, double threshold) noexcept nogil:
    """The largest finite output that is locally accurate, or the first to exceed `threshold`."""
    cdef TileBlock* b = check.repair.b
    cdef ErrorMaps* maps = check.repair.maps
    cdef Staging* s = &b.blocking.output
    cdef isize itemsize = lane_size(&margin), size = check.repair.out_channels.count * itemsize, z
    cdef isize y, x, v
    cdef isize offset
    cdef real* variances = <real*>get_map(b, maps, maps.variances, depth_slice)
    cdef real* bounds = <real*>get_map(b, maps, maps.bounds, depth_slice)
    cdef real zero = fill(&margin, 0), infinity = fill(&margin, INFINITY), peak = zero, value
    cdef real* sums
    for z in range(outputs.first[0], outputs.stop[0]):
        for y in range(outputs.first[1], outputs.stop[1]):
            for x in range(outputs.first[2], outputs.stop[2]):
                offset = get_row_offset(b, maps, z, y) + x * b.blocking.axes[2].advance * itemsize
                value = is_locally_accurate(<real>splat(add_offset(variances, offset)),
                                            <real>splat(add_offset(bounds, offset)), margin)
                sums = <real*>(get_depth_slice(b, s, depth_slice) + z * s.plane + y * s.row
                               + x * s.pixel_bytes)
                for v in range(ceil_div(size, VECTOR) if get_index_lane(value, 0) else 0):
                    value = sums[v]
                    add_bias(&value, 1, 1, check.bias, check.channel + v * VECTOR // itemsize, True)
                    value = bit_and(absolute(value),
                                    index_less(iota(sums),
                                               index_add(zero, (size - v * VECTOR) // itemsize)))
                    peak = max_ignore_nan(peak, <real>bit_and(value, less(value, infinity)))
            if any_lane(less(<real>fill(&margin, threshold), peak)):
                return reduce_max(peak)
    return reduce_max(peak)


cdef void check_depth_slice(real* direct, ErrorCheck* check, isize depth_slice,
                            OutputRange* outputs) noexcept nogil:
    """List the outputs that fail, and set to zero those whose windows hold only zeros."""
    cdef ErrorCheckPlan* plan = check.error_check
    cdef TileBlock* b = check.repair.b
    cdef ErrorMaps* maps = check.repair.maps
    cdef isize itemsize = lane_size(direct)
    cdef isize vectors = ceil_div(get_row_extent(b, outputs.stop[2]) * itemsize, VECTOR)
    cdef isize z, y, v, i, offset, first = depth_slice * maps.slice_pitch
    cdef real* variances = <real*>get_map(b, maps, maps.variances, 0)
    cdef real* bounds = <real*>get_map(b, maps, maps.bounds, 0)
    cdef double ratio = measure_error_ratio(direct, check, depth_slice)
    # The maximum error for an estimate of 1, divided by the tolerance relative to the peak.
    cdef double error_factor = plan.max_to_typical_ratio * max(ratio,
                                                               plan.min_ratio) / plan.tolerance
    cdef real margin = fill(
        direct, plan.local_tolerance / (plan.max_to_typical_ratio * max(ratio, plan.local_ratio)))
    cdef real max_variance = fill(direct, 0), fails = max_variance, passes, variance, bound
    for z in range(outputs.stop[0]):
        for y in range(outputs.stop[1]):
            for v in range(vectors):
                offset = first + get_row_offset(b, maps, z, y) + v * VECTOR
                variance = add_offset(variances, offset)[0]
                passes = is_locally_accurate(variance, add_offset(bounds, offset)[0], margin)
                max_variance = max_ignore_nan(max_variance, <real>bit_and(passes, variance))
                fails = bit_or(fails, bit_not(passes))
    cdef double required_peak = (error_factor * sqrt(reduce_max(max_variance))
                                 if reduce_max(max_variance) else 0)
    cdef double peak = find_peak(margin, check, depth_slice, outputs,
                                 required_peak) if required_peak else 0
    if peak >= required_peak and not any_lane(fails):
        return
    cdef real limit = fill(direct, (peak / (error_factor * plan.safety_factor)) ** 2
                           if peak < required_peak else INFINITY)
    for z in range(outputs.first[0], outputs.stop[0]):
        for y in range(outputs.first[1], outputs.stop[1]):
            for v in range(vectors):
                offset = first + get_row_offset(b, maps, z, y) + v * VECTOR
                variance, bound = add_offset(variances, offset)[0], add_offset(bounds, offset)[0]
                fails = bit_or(bit_not(is_locally_accurate(variance, bound, margin)),
                               less(limit, variance))
                for i in range(VECTOR // itemsize if any_lane(fails) else 0):
                    if (get_index_lane(fails, i) and check.all_taps_nonzero
                            and get_lane(bound, i) == 0):
                        memset(get_output_address(b, maps, offset + i * itemsize), 0,
                               b.blocking.output.pixel_bytes)
                    elif get_index_lane(fails, i):
                        check.failures[check.failure_count] = offset + i * itemsize
                        check.failure_count += 1
