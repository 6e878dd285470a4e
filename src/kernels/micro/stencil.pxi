# The microkernel for convolutions with too few output channels to reuse a loaded input across them.
# Adjacent outputs reuse it instead: a block of outputs stays in registers, and each input of a line
# is loaded once and multiplied by every tap that covers it.
#
# The lanes hold independent channels or adjacent columns. The last vector and the last block
# overlap their predecessors to end with their row, and padding positions read zeros, so arrays are
# used in place. Sums that the overlap repeats are discarded.

cdef enum:
    MAX_TAPS = 7
    SHORT_BLOCK = 8
    LONG_BLOCK = 8 + REGISTERS // 32 * 6
    BAND = 4  # rows
    LINES_PER_SUM = 32  # Longer sums are taken in two levels.

cdef struct TapRun:
    # Taps that are one output apart along the sliding axis.
    isize taps
    isize position  # read by the first tap of the first output
    isize src
    isize weight
    isize weight_step

cdef struct TapLine:
    # A tap on each of the other axes.
    isize position[2]
    isize src
    isize weight

cdef struct Line:
    char* data
    isize valid_mask  # all ones, or 0 for a line of padding
    isize weight

cdef struct Stencil:
    # Strides are those of (n, z, y, x), or of (n, z, x, y): the last axis slides.
    char* src
    isize src_strides[4]
    isize first[3]  # the position at which the first output's window starts
    isize limits[3]
    isize advance[3]
    isize reach[3]
    char* outputs  # or their gradients
    isize output_strides[4]
    isize sizes[4]
    isize spacing  # between the outputs of a block, which only a dilation makes more than 1
    isize width  # bytes of lanes
    char* weights  # or the sums of their gradients
    char* bias  # the epilogue's first step, or NULL
    isize channel  # of the first lane, or of all lanes
    bint lanes_share_weights
    bint prefetches
    TapRun* runs
    isize run_count
    TapLine* tap_lines
    isize tap_line_count
    isize channel_strides[2]  # in the source and the weights
    isize line_count  # over all channels
    Line* lines  # scratch, for a band

cdef struct StencilBlock:
    # A block starts at output `x`, and `count` outputs remain from there.
    isize x
    isize count
    isize column
    isize repeated  # outputs and lanes that overlap the previous block and vector
    isize repeated_lanes

cdef struct Sweep:
    # One run of taps over some lines. Offsets are from the start of a line.
    Line* lines
    Line* last_line
    isize start
    isize step
    isize low
    isize high
    char* weights
    isize weight_step
    bint shared

cdef uint64_t[8] ZERO_VECTOR


cdef inline void sweep_line(real* block, Sweep* s, Line* line, int size, int taps, bint gradient,
                            bint ends_only) noexcept nogil:
    cdef real* weights = <real*>(s.weights + line.weight)
    cdef isize step = s.step & line.valid_mask
    cdef char* address = line.data + (s.start & line.valid_mask)
    cdef char* low = line.data + (s.low & line.valid_mask)
    cdef char* high = line.data + (s.high & line.valid_mask)
    cdef char* selected
    cdef real w[MAX_TAPS]
    cdef real value
    cdef int i, j
    for j in range(taps):
        if gradient:
            w[j] = fill(block, 0)
        elif s.shared:
            w[j] = splat(add_offset(weights, j * s.weight_step))
        else:
            w[j] = add_offset(weights, j * s.weight_step)[0]
    for i in range(size + taps - 1):
        pin_pointer(address)
        selected = address
        if not ends_only:
            selected = (address if <size_t>(address - low) < <size_t>(high - low)
                        else <char*>ZERO_VECTOR)
        elif i < taps // 2:
            selected = address if address >= low else <char*>ZERO_VECTOR
        elif i >= size + taps // 2 - 2:
            selected = address if address < high else <char*>ZERO_VECTOR
        value = (<real*>selected)[0]
        address += step
        for j in range(taps):
            if 0 <= i - j < size and gradient:
                w[j] = w[j] + value * block[i - j]
            elif 0 <= i - j < size:
                block[i - j] = block[i - j] + value * w[j]
        keep_alive(value)
    for j in range(taps if gradient else 0):
        add_offset(weights, j * s.weight_step)[0] = add_offset(weights, j * s.weight_step)[0] + w[j]


cdef inline void sweep_lines(real* block, Sweep s, int size, int taps,
                             bint gradient) noexcept nogil:
    """With padding of half a window, only the first and last inputs need a bounds check."""
    if s.start + taps // 2 * s.step >= s.low and s.start + (size + taps // 2 - 3) * s.step < s.high:
        while s.lines != s.last_line:
            sweep_line(block, &s, s.lines, size, taps, gradient, True)
            s.lines += 1
    else:
        while s.lines != s.last_line:
            sweep_line(block, &s, s.lines, size, taps, gradient, False)
            s.lines += 1


cdef inline void sweep_run(real* block, Sweep s, int size, isize taps,
                           bint gradient) noexcept nogil:
    if taps == 3:
        sweep_lines(block, s, size, 3, gradient)
    elif taps == 1:
        sweep_lines(block, s, size, 1, gradient)
    elif taps == 2:
        sweep_lines(block, s, size, 2, gradient)
    elif taps == 4:
        sweep_lines(block, s, size, 4, gradient)
    elif taps == 5:
        sweep_lines(block, s, size, 5, gradient)
    elif taps == 6:
        sweep_lines(block, s, size, 6, gradient)
    else:
        sweep_lines(block, s, size, 7, gradient)


cdef inline void sweep_window(real* block, Stencil* s, Line* lines, isize x, isize column, int size,
                              bint gradient) noexcept nogil:
    """Accumulate all taps for one vector of the block that starts at output `x`."""
    cdef isize pitch = s.src_strides[3], pending = 0, count, i, j
    cdef real partial_sums[2 * SHORT_BLOCK]
    cdef bint has_partial_sums = False
    cdef TapRun* run
    cdef Sweep sweep
    sweep.step, sweep.shared = s.spacing * s.advance[2] * pitch, s.lanes_share_weights
    for j in range(s.run_count):
        run = &s.runs[j]
        sweep.low = run.src + column
        sweep.start = sweep.low + (s.first[2] + x * s.advance[2] + run.position) * pitch
        sweep.high = sweep.low + s.limits[2] * pitch
        sweep.weights = s.weights + run.weight + (0 if sweep.shared else column)
        sweep.weight_step, sweep.last_line = run.weight_step, lines
        while sweep.last_line != lines + s.line_count:
            if pending >= LINES_PER_SUM and not gradient:
                keep_in_memory(partial_sums)
                for i in range(size):
                    partial_sums[i] = partial_sums[i] + block[i] if has_partial_sums else block[i]
                    block[i] = fill(block, 0)
                keep_in_memory(partial_sums)
                pending, has_partial_sums = 0, True
            count = min(lines + s.line_count - sweep.last_line, <isize>LINES_PER_SUM)
            sweep.lines, sweep.last_line = sweep.last_line, sweep.last_line + count
            sweep_run(block, sweep, size, run.taps, gradient)
            pending += count
    if has_partial_sums:
        for i in range(size):
            block[i] = block[i] + partial_sums[i]


cdef inline void prefetch_next_inputs(Stencil* s, char* window_origin, int size) noexcept nogil:
    """Prefetch the inputs that this block will read for the first time in the next output row."""
    cdef isize z, y, x, pitch = s.src_strides[3]
    cdef char* line
    for z in range(max(s.reach[0] - s.advance[0], 0), s.reach[0]):
        for y in range(max(s.reach[1], s.advance[1]), s.reach[1] + s.advance[1]):
            line = window_origin + z * s.src_strides[1] + y * s.src_strides[2]
            for x in range(min(s.advance[2], s.reach[2])):
                prefetch_strided(line + x * pitch, s.advance[2] * pitch, size)


cdef inline void prefetch_strided(char* address, isize step, int count) noexcept nogil:
    cdef int _position
    for _position in range(count):
        pin_pointer(address)
        prefetch(address)
        address += step


cdef inline void run_stencil_block(real* outputs, Stencil* s, Line* lines, StencilBlock* position,
                                   int size, bint gradient) noexcept nogil:
    cdef real block[2 * SHORT_BLOCK]
    cdef real zero = fill(outputs, 0)
    cdef real new_lanes = bit_not(index_less(iota(outputs),
                                             index_add(zero, position.repeated_lanes)))
    cdef isize step = s.spacing * s.output_strides[3], width = s.width, count = position.count, i
    cdef isize repeated = position.repeated, channel = s.channel
    for i in range(size):
        block[i] = zero
        if gradient and repeated <= i < count:
            block[i] = bit_and(new_lanes, load(add_offset(outputs, i * step), width))
    sweep_window(block, s, lines, position.x, position.column, size, gradient)
    if gradient:
        return
    if s.lanes_share_weights:
        add_bias(block, size, 1, s.bias, channel, False)
    else:
        add_bias(block, size, 1, s.bias, channel + position.column // lane_size(outputs), True)
    cdef bint is_full = count >= size and width >= VECTOR and not repeated
    cdef bint overlaps = position.repeated_lanes
    for i in range(size):
        pin_pointer(outputs)
        if is_full and not overlaps:
            outputs[0] = block[i]
        elif repeated <= i < count and overlaps:
            outputs[0] = select(new_lanes, block[i], outputs[0])
        elif repeated <= i < count:
            store(outputs, block[i], width)
        outputs = add_offset(outputs, step)


cdef inline void run_stencil_column(real* band, Stencil* s, char* window_origin, isize rows,
                                    StencilBlock position, int size, bint gradient) noexcept nogil:
    """Run one block of each row in a band. The next row finds most of its inputs in L1."""
    cdef isize step = s.spacing * s.output_strides[3], v, y
    cdef real* outputs
    band = add_offset(band, position.x * s.output_strides[3])
    window_origin += position.x * s.advance[2] * s.src_strides[3]
    for v in range(ceil_div(s.width, VECTOR)):
        position.column = max(min(v * VECTOR, s.width - VECTOR), 0)
        position.repeated_lanes = (v * VECTOR - position.column) // lane_size(band)
        for y in range(rows):
            outputs = add_offset(band, y * s.output_strides[2] + position.column)
            prefetch_strided(<char*>outputs + size * step, step, size)
            if s.prefetches:
                prefetch_next_inputs(s, window_origin + (y + rows - 1) * s.advance[1]
                                     * s.src_strides[2] + position.column, size)
            run_stencil_block(outputs, s, s.lines + y * s.line_count, &position, size, gradient)


cdef inline char* find_lines(Stencil* s, Line* lines, isize n, isize z, isize y) noexcept nogil:
    """List the input lines of an output row. Return the address of its first window's origin."""
    cdef isize* strides = s.src_strides
    cdef TapLine* tap
    cdef isize i
    z, y = s.first[0] + z * s.advance[0], s.first[1] + y * s.advance[1]
    cdef char* window_origin = s.src + n * strides[0] + z * strides[1] + y * strides[2]
    for i in range(s.tap_line_count):
        tap = &s.tap_lines[i]
        lines[i] = Line(<char*>ZERO_VECTOR, 0, tap.weight)
        if 0 <= z + tap.position[0] < s.limits[0] and 0 <= y + tap.position[1] < s.limits[1]:
            lines[i].data = window_origin + compute_offset(tap.position, strides + 1, 2) + tap.src
            lines[i].valid_mask = -1
    for i in range(s.tap_line_count, s.line_count):
        lines[i] = lines[i - s.tap_line_count]
        lines[i].data += s.channel_strides[0] & lines[i].valid_mask
        lines[i].weight += s.channel_strides[1]
    return window_origin + s.first[2] * strides[3]


cdef inline void run_stencil_band(real* band, Stencil* s, char* window_origin, isize rows,
                                  bint gradient) noexcept nogil:
    cdef isize first, count, processed, remaining, size, start
    cdef StencilBlock position
    for first in range(min(s.spacing, s.sizes[3])):
        count, processed = ceil_div(s.sizes[3] - first, s.spacing), 0
        while processed < count:
            remaining, size = count - processed, SHORT_BLOCK
            if remaining > 2 * SHORT_BLOCK or SHORT_BLOCK < remaining <= LONG_BLOCK:
                size = LONG_BLOCK
            start = max(min(processed, count - size), 0)
            position = StencilBlock(first + start * s.spacing, count - start, 0, processed - start,
                                    0)
            if size == LONG_BLOCK:
                run_stencil_column(band, s, window_origin, rows, position, LONG_BLOCK, gradient)
            else:
                run_stencil_column(band, s, window_origin, rows, position, SHORT_BLOCK, gradient)
            processed += size


cdef void run_typed_stencil(real* outputs, Stencil* params, bint gradient) noexcept nogil:
    cdef Stencil s = params[0]
    cdef isize* strides = s.output_strides
    cdef real* band
    cdef char* window_origin = NULL
    cdef isize n, z, y, rows, i
    for n in range(s.sizes[0]):
        for z in range(s.sizes[1]):
            y = 0
            while y < s.sizes[2]:
                rows = min(s.sizes[2] - y, <isize>BAND)
                band = add_offset(outputs, n * strides[0] + z * strides[1] + y * strides[2])
                for i in reversed(range(rows)):
                    window_origin = find_lines(&s, s.lines + i * s.line_count, n, z, y + i)
                if gradient:
                    run_stencil_band(band, &s, window_origin, rows, True)
                else:
                    run_stencil_band(band, &s, window_origin, rows, False)
                y += rows


cdef inline void run_stencil(Stencil* s, int type, bint gradient) noexcept nogil:
    if type == F32:
        run_typed_stencil(<vf32*>s.outputs, s, gradient)
    else:
        run_typed_stencil(<vf64*>s.outputs, s, gradient)
