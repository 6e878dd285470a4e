# The post-ops, applied exactly once to each finished sum:
#
#     activation(arithmetic((sum + bias - center) * scale + shift) + residual)
#
# The moments of the results are then accumulated. `arithmetic` is a list of operations with one
# operand per channel. Each is rounded separately, as in the unfused expression.
#
# `store_tile` applies the epilogue to sums in scratch. A direct microkernel adds the bias in
# registers, so it can write straight to the output if there are no other post-ops. A load's
# prologue is an epilogue with only its pointwise part.

cpdef enum Coefficient:
    CENTER, SCALE, SHIFT, SLOPE, FIRST_OPERAND

cpdef enum ArithmeticOp:
    OP_ADD, OP_MULTIPLY, OP_DIVIDE

cdef struct Pointwise:
    # (sample, coefficient, channel) in the compute type, with a spare vector per row; or NULL
    char* coefficients
    isize sample_pitch
    isize coefficient_pitch
    int activation
    char* opcodes  # an `ArithmeticOp` for each coefficient from FIRST_OPERAND on
    isize opcode_count

cdef struct Epilogue:
    char* bias  # one for each channel in the sums' type, then a spare vector; or NULL
    Pointwise pointwise
    bint activation_only  # The earlier post-ops are already applied.
    bint has_residual
    isize residual  # offset from each output to its residual, which has the same type and strides
    PartialMoments* moments  # or NULL
    isize sample  # the first sample of the tile that is being stored


cdef inline Epilogue make_empty_epilogue() noexcept nogil:
    cdef Epilogue epilogue
    memset(&epilogue, 0, sizeof(epilogue))
    return epilogue


cdef inline bint is_identity(Epilogue* epilogue) noexcept nogil:
    return not (epilogue.bias or epilogue.pointwise.coefficients)


cdef Pointwise parse_pointwise(spec) except *:
    """`spec` is None, or (coefficients, activation, opcodes)."""
    if spec is None:
        return Pointwise(NULL, 0, 0, IDENTITY, NULL, 0)
    cdef View terms = make_view(spec[0], 0)
    return Pointwise(terms.data, terms.strides[0] * (terms.shape[0] > 1), terms.strides[1], spec[1],
                     <bytes>spec[2], len(spec[2]))


cdef inline real load_channel_values(real* values, isize channel,
                                     bint channel_lanes) noexcept nogil:
    values = add_offset(values, channel * lane_size(values))
    return values[0] if channel_lanes else <real>splat(values)


cdef inline void add_bias(real* sums, int count, int step, char* biases, isize channel,
                          bint channel_lanes) noexcept nogil:
    """Add the bias to `count` vectors, `step` vectors apart, that all start at `channel`."""
    cdef real bias
    cdef int i
    if biases:
        bias = load_channel_values(<real*>biases, channel, channel_lanes)
        for i in range(count):
            sums[i * step] = sums[i * step] + bias


cdef inline real apply_arithmetic(real value, Pointwise* pointwise, isize channel,
                                  bint channel_lanes) noexcept nogil:
    cdef char* operands = (pointwise.coefficients
                           + <isize>FIRST_OPERAND * pointwise.coefficient_pitch)
    cdef real operand
    cdef isize i
    for i in range(pointwise.opcode_count):
        operand = load_channel_values(<real*>(operands + i * pointwise.coefficient_pitch), channel,
                                      channel_lanes)
        if pointwise.opcodes[i] == OP_ADD:
            value = value + operand
        elif pointwise.opcodes[i] == OP_MULTIPLY:
            value = value * operand
        else:
            value = value / operand
        pin_vector(value)  # This prevents contraction into a fused multiply-add.
    return value
