# The entry points of direct convolution, and the drivers of each strategy.

cpdef enum Strategy:
    CHANNELS, DEPTHWISE, POSITIONS, COLUMNS

cdef struct Drivers:
    Task forward
    Task weight_gradient

cdef Drivers DRIVERS[4]
DRIVERS[<int>CHANNELS] = Drivers(run_channels_forward, run_channels_gradient)
DRIVERS[<int>DEPTHWISE] = Drivers(run_depthwise_forward, run_depthwise_gradient)
DRIVERS[<int>POSITIONS] = Drivers(run_positions_forward, run_positions_gradient)
DRIVERS[<int>COLUMNS] = Drivers(run_columns_forward, run_columns_gradient)


def run_direct(plan, tables, src, weight, epilogue, out, ThreadPool pool):
    """`weight` is (groups, input channels, z, y, x, output channels) if the plan packs it."""
    cdef DirectJob job
    cdef DirectPlan* p = &job.plan
    unpack_plan(p, sizeof(job.plan), plan)
    _segments = read_inputs(&job.src, src, tables)
    job.tables = job.src.plain.tables
    job.out = make_output(out, epilogue, &p.output, p.type, pool)
    job.weight = pack_weights(p, weight, pool) if p.packing.packs else get_address(weight)
    job.steps = <isize*>(pool.get_workspace() + p.steps.offset)
    list_steps(&job)
    run_tasks(DRIVERS[p.strategy].forward, &job, count_tiles(&p.grid), &job.out, epilogue, pool)


def run_direct_weight_gradient(plan, tables, src, dy, out, ThreadPool pool):
    """`out` has the type of the sums."""
    cdef GradientJob job
    unpack_plan(&job.plan, sizeof(job.plan), plan)
    _segments = read_inputs(&job.src, src, tables)
    job.dy, job.out = make_numeric_view(dy), make_numeric_view(out, 0, True)
    job.tables, job.interrupt = job.src.plain.tables, &pool.interrupt
    parallel_for(DRIVERS[job.plan.strategy].weight_gradient, &job, count_tiles(&job.plan.grid),
                 pool)
