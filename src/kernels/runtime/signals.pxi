# Ctrl-C handling. Between units of work, the calling thread periodically takes the GIL and runs
# Python's signal handlers. If a handler raises, every thread abandons its remaining work.

cdef extern from "Python.h":
    int PyErr_CheckSignals()
    unsigned long PyThread_get_thread_ident() nogil

cdef extern from "posix.h" nogil:
    double get_monotonic_time "vx_get_monotonic_time"()

# Much longer than the 5 ms for which another Python thread may hold the GIL.
cdef double POLL_INTERVAL_SECONDS = 0.1

cdef struct InterruptState:
    unsigned long caller
    double next_poll
    isize interrupted  # The exception is then set on the calling thread.


cdef void init_interrupt_state(InterruptState* interrupt) noexcept nogil:
    interrupt.caller, interrupt.interrupted = PyThread_get_thread_ident(), 0
    interrupt.next_poll = get_monotonic_time() + POLL_INTERVAL_SECONDS


cdef inline bint is_caller(InterruptState* interrupt) noexcept nogil:
    return interrupt.caller == PyThread_get_thread_ident()


cdef bint is_interrupted(InterruptState* interrupt) noexcept nogil:
    if (is_caller(interrupt) and not interrupt.interrupted
            and get_monotonic_time() > interrupt.next_poll):
        with gil:
            atomic_add(&interrupt.interrupted, PyErr_CheckSignals() != 0)
        interrupt.next_poll = get_monotonic_time() + POLL_INTERVAL_SECONDS
    return atomic_load(&interrupt.interrupted)
