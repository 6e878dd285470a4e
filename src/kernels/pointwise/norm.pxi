# Batch, group and instance norm, and their gradients.
#
# A statistic covers a group of channels, in one sample or in all. A task whose tile holds whole
# statistics sums the tile, finalizes the statistics and applies them while the tile is in cache. If
# such tiles would be too few or too large, the plan is split: one launch writes partial sums per
# tile and channel, the caller merges them in order, and a second launch applies the statistics.

from libc.math cimport sqrt

cdef enum:
    # A float64 sum about a pivot is recomputed if cancellation exceeds this multiple of the result.
    MAX_CANCELLATION = 16

cdef struct GradientSums:
    # Over a subset of one channel's elements. Deviations are from the center.
    double deviations
    double products  # of the deviations and dy
    double dy

cdef union NormPartial:
    Moments moments
    GradientSums sums

cdef struct NormPlan:
    Grid grid
    NormBlocks blocks
    isize group  # channels
    bint across_batch
    bint uses_given_statistics  # the statistics are constants
    bint split
    ScratchRegion sums[3]
    ScratchRegion affine[5]
    ScratchRegion partials  # in the workspace if the plan is split
    # The workspace holds float64: for each channel, for each statistic, and for each row of tiles.
    ScratchRegion weight
    ScratchRegion bias
    ScratchRegion mean
    ScratchRegion variance
    ScratchRegion rstd
    ScratchRegion mean_gradient  # of weight * dy
    ScratchRegion mean_product  # of weight * dy * the normalized x
    ScratchRegion weight_sums
    ScratchRegion bias_sums

cdef struct NormJob:
    NormPlan* plan
    View arrays[3]
    char* workspace
    double eps
    bint backward
    bint summing
    bint applying

NORM_PARTIAL_BYTES = sizeof(NormPartial)
NORM_BAND = SUMMED_ROWS


def pack_norm_plan(NormPlan plan):
    return (<char*>&plan)[:sizeof(NormPlan)]


def normalize(bytes plan, tables, double eps, x, weight, bias, out, mean, variance, rstd,
              ThreadPool pool):
    """Statistics are inputs if `uses_given_statistics`, else outputs. Only `x` is required."""
    cdef NormJob job = make_norm_job(plan, eps, x, weight, out, pool)
    cdef NormPlan* p = job.plan
    read_doubles(&job, p.bias, bias, 0)
    if p.uses_given_statistics:
        read_statistics(&job, mean, variance)
    job.backward, job.summing = False, not p.uses_given_statistics
    run_norm(&job, pool)
    if not p.uses_given_statistics:
        write_doubles(&job, p.mean, mean)
        write_doubles(&job, p.variance, variance)
        write_doubles(&job, p.rstd, rstd)


def compute_norm_gradient(bytes plan, tables, double eps, dy, x, weight, mean, dispersion, dx,
                          dweight, dbias, ThreadPool pool):
    """`dispersion` is the variance if `uses_given_statistics`, and otherwise the saved rstd."""
    cdef NormJob job = make_norm_job(plan, eps, x, weight, dx, pool)
    cdef NormPlan* p = job.plan
    cdef isize size = p.weight.size, row, k
    cdef ScratchRegion sums
    cdef char* total
    job.arrays[NORM_DY] = make_numeric_view(dy)
    read_statistics(&job, mean, dispersion)
    read_doubles(&job, p.weight_sums, None, 0)
    read_doubles(&job, p.bias_sums, None, 0)
    job.backward = job.summing = True
    run_norm(&job, pool)
    for k in range(2):
        sums = p.bias_sums if k else p.weight_sums
        total = job.workspace + sums.offset
        for row in range(1, sums.size // size):
            add_reals(total, total + row * size, size, 8)
        write_doubles(&job, sums, dbias if k else dweight)


cdef NormJob make_norm_job(bytes plan, double eps, x, weight, out, ThreadPool pool) except *:
    cdef NormJob job
    job.plan, job.workspace, job.eps = <NormPlan*><char*>plan, pool.get_workspace(), eps
    job.arrays[NORM_X], job.applying = make_numeric_view(x), out is not None
    if job.applying:
        job.arrays[NORM_OUT] = make_numeric_view(out, 1, True)
    read_doubles(&job, job.plan.weight, weight, 1)
    return job


cdef inline double* get_doubles(NormJob* job, ScratchRegion region) noexcept nogil:
    return <double*>(job.workspace + region.offset)


cdef View make_doubles_view(NormJob* job, ScratchRegion region, View* type_tag) noexcept:
    """For an array of one or two axes."""
    cdef isize[2] strides = [type_tag.shape[1] * 8, 8]
    return make_strided_view(job.workspace + region.offset, F64, 2, type_tag.shape, strides)


cdef int read_doubles(NormJob* job, ScratchRegion region, array, double default) except -1:
    cdef View src, dst
    cdef isize[1] count = [region.size // 8], step = [8]
    cdef Box box
    if array is None:
        box = make_box(1, count, step, NULL)
        move_box(job.workspace + region.offset, <char*>&default, &box, 8, COPY)
    else:
        src = make_numeric_view(array, 0)
        dst = make_doubles_view(job, region, &src)
        convert_view(&dst, &src)
    return 0


cdef int write_doubles(NormJob* job, ScratchRegion region, array) except -1:
    cdef View src, dst
    if array is not None:
        dst = make_numeric_view(array, 0, True)
        src = make_doubles_view(job, region, &dst)
        convert_view(&dst, &src)
    return 0


cdef int read_statistics(NormJob* job, mean, dispersion) except -1:
    cdef double* rstd = get_doubles(job, job.plan.rstd)
    cdef isize i
    read_doubles(job, job.plan.mean, mean, 0)
    read_doubles(job, job.plan.rstd, dispersion, 1)
    for i in range(job.plan.rstd.size // 8 if job.plan.uses_given_statistics else 0):
        rstd[i] = 1 / sqrt(rstd[i] + job.eps)
    return 0


cdef int run_norm(NormJob* job, ThreadPool pool) except -1:
    cdef NormPlan* plan = job.plan
    cdef isize tasks = count_tiles(&plan.grid), channels = plan.grid.extent[C], n
    if not plan.split:
        return parallel_for(run_norm_task, job, tasks, pool)
    cdef bint applying = job.applying
    cdef isize samples = 1 if plan.across_batch else plan.grid.extent[N]
    cdef isize parts = tasks // ceil_div(channels, plan.grid.tile[C]) // samples
    cdef NormPartial* partials = <NormPartial*>(job.workspace + plan.partials.offset)
    job.applying = False
    parallel_for(run_norm_task, job, tasks, pool)
    for n in range(samples):
        finalize_statistics(job, partials + n * parts * channels, parts, n, Span(0, channels), 0)
    job.summing, job.applying = False, True
    return parallel_for(run_norm_task, job, tasks, pool) if applying else 0


cdef inline isize get_statistic_index(NormPlan* plan, isize sample, isize channel) noexcept nogil:
    return ((0 if plan.across_batch else sample) * plan.grid.extent[C] + channel) // plan.group


cdef void run_norm_task(void* context, isize task, char* scratch) noexcept nogil:
    cdef NormJob* job = <NormJob*>context
    cdef NormPlan* plan = job.plan
    cdef NormPass norm_pass = NormPass(&plan.blocks, &job.arrays[0], scratch)
    cdef Tile tile = get_tile(&plan.grid, task)
    cdef Span channels = Span(tile.start[C], tile.size[C])
    cdef isize samples = 1 if plan.across_batch else tile.size[N], row = 0, axis, _sample
    cdef NormPartial* partials = <NormPartial*>(scratch + plan.partials.offset)
    for axis in range(X + 1):
        if axis != C:
            row *= ceil_div(plan.grid.extent[axis], plan.grid.tile[axis])
            row += tile.start[axis] // plan.grid.tile[axis]
    if plan.split:
        partials = <NormPartial*>(job.workspace + plan.partials.offset)
        partials += row * plan.grid.extent[C] + channels.first
    tile.size[N] //= samples
    for _sample in range(samples):
        if job.summing and job.backward:
            compute_gradient_sums(job, &norm_pass, &tile, partials)
        elif job.summing:
            compute_partial_moments(job, &norm_pass, &tile, partials)
        if job.summing and not plan.split:
            finalize_statistics(job, partials, 1, tile.start[N], channels, row)
        if job.applying:
            apply_statistics(job, &norm_pass, &tile)
        tile.start[N] += 1


cdef inline ChannelSums get_channel_sums(NormPlan* plan, char* scratch) noexcept nogil:
    return ChannelSums(<double*>(scratch + plan.sums[0].offset),
                       <double*>(scratch + plan.sums[1].offset),
                       <double*>(scratch + plan.sums[2].offset))


cdef void compute_partial_moments(NormJob* job, NormPass* norm_pass, Tile* tile,
                                  NormPartial* partials) noexcept nogil:
    """Each channel's pivot is its first element, or its mean if that element is an outlier."""
    cdef ChannelSums sums = get_channel_sums(job.plan, norm_pass.scratch)
    cdef char* pivots = norm_pass.scratch + job.plan.affine[0].offset
    cdef isize itemsize = get_itemsize(norm_pass.blocks.type), c, _attempt
    cdef isize[GRID_RANK] strides
    cdef double count = tile.size[N] * count_positions(tile), inverse_count = 1 / count
    cdef Tile first_position = tile[0]
    cdef Moments moments
    cdef bint cancelled = False
    for c in range(GRID_RANK):
        first_position.size[c], strides[c] = tile.size[C] if c == C else 1, itemsize
    load_unpadded_tile(norm_pass.arrays + NORM_X, &first_position, pivots, strides,
                       norm_pass.blocks.type)
    for _attempt in range(2):
        sum_channels(norm_pass, tile, pivots, sums, False)
        for c in range(tile.size[C]):
            moments = make_moments(get_real(pivots + c * itemsize, itemsize), count,
                                   sums.deviations[c] * inverse_count, sums.products[c])
            partials[c].moments = moments
            if itemsize == 8:
                cancelled |= sums.products[c] > MAX_CANCELLATION * moments.squares
                set_real(pivots + c * itemsize, moments.mean, itemsize)
        if not cancelled:
            return


cdef void compute_gradient_sums(NormJob* job, NormPass* norm_pass, Tile* tile,
                                NormPartial* partials) noexcept nogil:
    cdef NormPlan* plan = job.plan
    cdef ChannelSums sums = get_channel_sums(plan, norm_pass.scratch)
    cdef char* pivots = norm_pass.scratch + plan.affine[0].offset
    cdef double* mean = get_doubles(job, plan.mean)
    cdef isize itemsize = get_itemsize(norm_pass.blocks.type), group = plan.group, g, c
    mean += get_statistic_index(plan, tile.start[N], tile.start[C])
    for g in range(tile.size[C] // group):
        for c in range(g * group, (g + 1) * group):
            set_real(pivots + c * itemsize, mean[g], itemsize)
    sum_channels(norm_pass, tile, pivots, sums, True)
    for c in range(tile.size[C]):
        partials[c].sums = GradientSums(sums.deviations[c], sums.products[c], sums.paired[c])


cdef void finalize_statistics(NormJob* job, NormPartial* partials, isize parts, isize sample,
                              Span channels, isize row) noexcept nogil:
    """Merge `parts` rows of `partials` into the statistics of `channels`."""
    cdef NormPlan* plan = job.plan
    cdef isize first = get_statistic_index(plan, sample, channels.first), group = plan.group, g
    cdef double* mean = get_doubles(job, plan.mean) + first
    cdef double* variance = get_doubles(job, plan.variance) + first
    cdef double* rstd = get_doubles(job, plan.rstd) + first
    cdef double inverse_count = 1 / <double>count_statistic_elements(plan), eps = job.eps
    cdef double group_variance
    cdef Moments merged
    if job.backward:
        finalize_gradient(job, partials, parts, first, channels, row)
        return
    for g in range(channels.count // group):
        merged = merge_moments(&partials[g * group].moments, parts, channels.count, group)
        group_variance = merged.squares * inverse_count
        mean[g], variance[g] = merged.mean, group_variance
        rstd[g] = 1 / sqrt(group_variance + eps) if group_variance + eps else 0


cdef inline isize count_statistic_elements(NormPlan* plan) noexcept nogil:
    cdef isize* sizes = plan.grid.extent
    return (sizes[N] if plan.across_batch else 1) * plan.group * sizes[Z] * sizes[Y] * sizes[X]


cdef void finalize_gradient(NormJob* job, NormPartial* partials, isize parts, isize first,
                            Span channels, isize row) noexcept nogil:
    """The saved mean's rounding error may be near the standard deviation; deviations correct it."""
    cdef NormPlan* plan = job.plan
    cdef isize itemsize = get_itemsize(plan.blocks.type), group = plan.group, g, c
    cdef isize offset = row * plan.grid.extent[C] + channels.first
    cdef double* weight = get_doubles(job, plan.weight) + channels.first
    cdef double* weight_sums = get_doubles(job, plan.weight_sums) + offset
    cdef double* bias_sums = get_doubles(job, plan.bias_sums) + offset
    cdef double* mean = get_doubles(job, plan.mean) + first
    cdef double* rstd = get_doubles(job, plan.rstd) + first
    cdef double* mean_gradient = get_doubles(job, plan.mean_gradient) + first
    cdef double* mean_product = get_doubles(job, plan.mean_product) + first
    cdef double inverse_count = 1 / <double>count_statistic_elements(plan)
    cdef double rounding, product, gradients, products
    cdef GradientSums* sums
    for g in range(1, parts):
        add_reals(<char*>partials, <char*>(partials + g * channels.count),
                  channels.count * sizeof(NormPartial), 8)
    for g in range(channels.count // group):
        rounding, gradients, products = get_rounding_error(mean[g], itemsize), 0, 0
        if not plan.uses_given_statistics:
            mean[g], rounding = mean[g] - rounding, 0
            for c in range(g * group, (g + 1) * group):
                rounding += partials[c].sums.deviations * inverse_count
            mean[g] += rounding
        for c in range(g * group, (g + 1) * group):
            sums = &partials[c].sums
            product = (sums.products - rounding * sums.dy if rounding else sums.products) * rstd[g]
            weight_sums[c] += product
            bias_sums[c] += sums.dy
            gradients += weight[c] * sums.dy
            products += weight[c] * product
        if not plan.uses_given_statistics:
            mean_gradient[g], mean_product[g] = gradients * inverse_count, products * inverse_count


cdef void apply_statistics(NormJob* job, NormPass* norm_pass, Tile* tile) noexcept nogil:
    cdef NormPlan* plan = job.plan
    cdef bint paired = job.backward and not plan.uses_given_statistics
    cdef ScratchRegion* regions = plan.affine
    cdef Affine affine = Affine(norm_pass.scratch + regions[0].offset, norm_pass.scratch
                                + regions[1].offset, norm_pass.scratch + regions[2].offset,
                                norm_pass.scratch + regions[3].offset,
                                norm_pass.scratch + regions[4].offset)
    # With small planes, this per-channel loop takes as long as the per-element loop.
    if plan.blocks.type == F32 and plan.group == 1:
        fill_affine(job, tile, affine, 4, 1)
    else:
        fill_affine(job, tile, affine, get_itemsize(plan.blocks.type), plan.group)
    apply_affine(norm_pass, tile, affine, NORM_DY if job.backward and not paired else NORM_X,
                 paired)


cdef inline void fill_affine(NormJob* job, Tile* tile, Affine affine, isize itemsize,
                             isize group) noexcept nogil:
    cdef NormPlan* plan = job.plan
    cdef isize first = get_statistic_index(plan, tile.start[N], tile.start[C]), g, c
    cdef double* weight = get_doubles(job, plan.weight) + tile.start[C]
    cdef double* bias = get_doubles(job, plan.bias) + tile.start[C]
    cdef double* means = get_doubles(job, plan.mean) + first
    cdef double* rstds = get_doubles(job, plan.rstd) + first
    cdef double* mean_gradient = get_doubles(job, plan.mean_gradient) + first
    cdef double* mean_product = get_doubles(job, plan.mean_product) + first
    cdef bint backward = job.backward, uses_given_statistics = plan.uses_given_statistics
    cdef double mean, rstd, slope, shift
    for g in range(tile.size[C] // group):
        mean, rstd = means[g], rstds[g]
        for c in range(g * group, (g + 1) * group):
            if not backward:
                set_affine(&affine, c, itemsize, mean, rstd * weight[c], bias[c])
            elif uses_given_statistics:
                set_affine(&affine, c, itemsize, 0, rstd * weight[c], 0)
            else:
                slope = -rstd * mean_product[g]
                shift = -rstd * (mean_gradient[g] + slope * get_rounding_error(mean, itemsize))
                set_real(affine.center + c * itemsize, mean, itemsize)
                set_real(affine.scale + c * itemsize, rstd, itemsize)
                set_real(affine.shift + c * itemsize, shift, itemsize)
                set_real(affine.slope + c * itemsize, slope, itemsize)
                set_real(affine.gain + c * itemsize, rstd * weight[c], itemsize)
