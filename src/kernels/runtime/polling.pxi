# Interrupt polling, which lets a long task detect Ctrl-C without reading the clock at every step.

cdef enum:
    POLL_INTERVAL_BYTES = 1 << 22

cdef struct InterruptPoller:
    InterruptState* interrupt
    isize unpolled_bytes  # since the last poll


cdef inline bint poll_interrupt(InterruptPoller* poller, isize size) noexcept nogil:
    """Call before processing `size` bytes. After an interrupt, it always returns True."""
    poller.unpolled_bytes += size
    if poller.unpolled_bytes < POLL_INTERVAL_BYTES:
        return False
    if is_interrupted(poller.interrupt):
        return True
    poller.unpolled_bytes = 0
    return False
