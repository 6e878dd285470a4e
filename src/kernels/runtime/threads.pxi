# The parallel loop. A plan fixes its tasks, so results do not depend on thread scheduling.
#
# The threads belong to a host framework or to voxwin's pool. Workers sleep soon after a loop ends,
# so that they never spin during a framework's next op, and the caller never waits for them to wake.

cdef extern from "posix.h" nogil:
    ctypedef struct pthread_t:
        pass
    ctypedef struct pthread_mutex_t:
        pass
    ctypedef struct pthread_cond_t:
        pass
    int pthread_create(pthread_t*, void*, void* (*)(void*) noexcept nogil, void*)
    int pthread_join(pthread_t, void**)
    int pthread_mutex_init(pthread_mutex_t*, void*)
    int pthread_mutex_lock(pthread_mutex_t*)
    int pthread_mutex_unlock(pthread_mutex_t*)
    int pthread_cond_init(pthread_cond_t*, void*)
    int pthread_cond_wait(pthread_cond_t*, pthread_mutex_t*)
    int pthread_cond_broadcast(pthread_cond_t*)
    int sched_yield()
    int getpid()

cdef extern from "<fenv.h>" nogil:
    ctypedef struct fenv_t:
        pass
    int fegetenv(fenv_t*)
    int fesetenv(fenv_t*)

cdef enum:
    MAX_THREADS = 256
    YIELDS_BEFORE_SLEEP = 200

ctypedef void (*Task)(void* job, isize task, char* scratch) noexcept nogil
ctypedef void (*HostBody)(int64_t begin, int64_t end, void* context) noexcept nogil
ctypedef int32_t (*HostLoop)(int64_t begin, int64_t end, int64_t grain, HostBody body,
                             void* context) noexcept nogil

cdef struct TaskRange:
    # Each thread starts on its own task range, so that two threads seldom fault the same page.
    isize next
    isize stop
    char cache_line_padding[112]

cdef struct ParallelLoop:
    Task task
    void* job
    char* scratch
    isize scratch_bytes
    isize threads
    isize active_threads  # that may be running a task
    InterruptState* interrupt
    fenv_t float_environment  # the caller's, which may flush denormals
    TaskRange ranges[MAX_THREADS]


cdef void run_thread_tasks(ParallelLoop* loop, isize thread) noexcept nogil:
    cdef TaskRange* task_range
    cdef isize i, task
    atomic_add(&loop.active_threads, 1)
    for i in range(loop.threads):
        task_range = &loop.ranges[(thread + i) % loop.threads]
        task = atomic_add(&task_range.next, 1)
        while task < task_range.stop and not is_interrupted(loop.interrupt):
            loop.task(loop.job, task, loop.scratch + thread * loop.scratch_bytes)
            task = atomic_add(&task_range.next, 1)
    atomic_add(&loop.active_threads, -1)
    # Only the caller receives signals, so it polls while other threads finish their last tasks.
    while is_caller(loop.interrupt) and atomic_load(&loop.active_threads):
        is_interrupted(loop.interrupt)
        sched_yield()


cdef void run_worker_tasks(int64_t thread, int64_t end, void* loop) noexcept nogil:
    cdef fenv_t saved
    fegetenv(&saved)
    fesetenv(&(<ParallelLoop*>loop).float_environment)
    run_thread_tasks(<ParallelLoop*>loop, thread)
    fesetenv(&saved)


cdef struct PoolState:
    # State shared with the workers. The mutex protects all writes except a worker's exit from a
    # loop.
    pthread_mutex_t mutex
    pthread_cond_t submitted
    ParallelLoop* loop  # NULL once the caller has run out of tasks
    isize generation
    isize joined
    isize active_workers
    bint shutdown


cdef void* run_worker(void* argument) noexcept nogil:
    cdef PoolState* state = <PoolState*>argument
    cdef ParallelLoop* loop
    cdef isize generation = 0, thread, _yields
    cdef bint shutdown = False
    while not shutdown:
        for _yields in range(YIELDS_BEFORE_SLEEP):
            if atomic_load(&state.generation) != generation:
                break
            sched_yield()
        pthread_mutex_lock(&state.mutex)
        while state.generation == generation:
            pthread_cond_wait(&state.submitted, &state.mutex)
        state.joined += 1
        generation, loop = state.generation, state.loop
        thread, shutdown = state.joined, state.shutdown
        if loop and thread < loop.threads:
            atomic_add(&state.active_workers, 1)
        else:
            loop = NULL
        pthread_mutex_unlock(&state.mutex)
        if loop:
            run_worker_tasks(thread, thread + 1, loop)
            atomic_add(&state.active_workers, -1)
    return NULL


cdef void submit_loop(PoolState* state, ParallelLoop* loop, bint shutdown) noexcept nogil:
    pthread_mutex_lock(&state.mutex)
    state.loop, state.joined, state.shutdown = loop, 0, shutdown
    atomic_add(&state.generation, 1)
    pthread_mutex_unlock(&state.mutex)
    pthread_cond_broadcast(&state.submitted)


cdef class ThreadPool:
    """The threads and scratch for one call at a time."""

    cdef PoolState state
    cdef InterruptState interrupt
    cdef pthread_t workers[MAX_THREADS]
    cdef readonly isize started
    cdef int pid
    cdef public isize threads
    cdef public uintptr_t host  # a `HostLoop`, or 0 to use this pool's workers
    cdef public object scratch
    cdef public isize scratch_bytes  # for each thread

    def __cinit__(self):
        pthread_mutex_init(&self.state.mutex, NULL)
        pthread_cond_init(&self.state.submitted, NULL)
        self.pid = getpid()

    def __dealloc__(self):
        cdef isize i
        # A forked child inherits the worker handles, but not the threads.
        if self.pid == getpid():
            submit_loop(&self.state, NULL, True)
            for i in range(self.started):
                pthread_join(self.workers[i], NULL)

    cdef char* get_workspace(self) except? NULL:
        """The memory that a plan's tasks share."""
        return get_address(self.scratch) + self.threads * self.scratch_bytes

    def start_workers(self, isize count):
        """Workers inherit the caller's affinity. If one fails to start, the rest run its tasks."""
        while (self.started < min(count, MAX_THREADS - 1)
               and pthread_create(&self.workers[self.started], NULL, run_worker, &self.state) == 0):
            self.started += 1

    cdef void run_loop(self, ParallelLoop* loop) noexcept nogil:
        submit_loop(&self.state, loop, False)
        run_thread_tasks(loop, 0)
        pthread_mutex_lock(&self.state.mutex)
        self.state.loop = NULL
        pthread_mutex_unlock(&self.state.mutex)
        while atomic_load(&self.state.active_workers):
            sched_yield()


cdef int parallel_for(Task task, void* job, isize tasks, ThreadPool pool) except -1:
    """Run the tasks without the GIL. Propagate any exception from a signal handler."""
    cdef ParallelLoop loop
    cdef isize threads = min(pool.threads, tasks, <isize>MAX_THREADS), i
    loop.task, loop.job, loop.threads = task, job, threads
    loop.scratch, loop.scratch_bytes = get_address(pool.scratch), pool.scratch_bytes
    loop.active_threads, loop.interrupt = 0, &pool.interrupt
    init_interrupt_state(loop.interrupt)
    for i in range(threads):
        loop.ranges[i].next, loop.ranges[i].stop = tasks * i // threads, tasks * (i + 1) // threads
    with nogil:
        if threads <= 1:
            run_thread_tasks(&loop, 0)
        else:
            fegetenv(&loop.float_environment)
            if not pool.host:
                pool.run_loop(&loop)
            elif (<HostLoop>pool.host)(0, threads, 1, run_worker_tasks, &loop):
                # The host reported an error, and may have left tasks unclaimed.
                run_thread_tasks(&loop, 0)
    return -1 if pool.interrupt.interrupted else 0
