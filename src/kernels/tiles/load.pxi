# The tile load: copies elements of any type and strides, with padding, to scratch in the kernel's
# compute type and layout.

cdef struct Input:
    View view
    isize* tables  # which hold the blocks of its axis maps
    uint64_t padding  # bit pattern of the padding value, in the tile's type


cdef Input make_zero_padded_input(array, tables) except *:
    return Input(make_numeric_view(array), <isize*>get_address(tables), 0)


cdef void load_tile(Input* src, AxisMap* maps, Region* region, char* dst, isize* strides,
                    int type) noexcept nogil:
    cdef Transfer t = Transfer(&src.view, dst, strides, type, maps, src.tables, <char*>&src.padding,
                               False, COPY, 1)
    transfer_region(&t, region)


cdef View load_unpadded_tile(View* src, Tile* tile, char* dst, isize* strides,
                             int type) noexcept nogil:
    """Load `tile` into `dst` and return a view of the copy."""
    cdef View tile_view = slice_view(src, GRID_RANK, tile.start, tile.size)
    cdef View loaded = make_strided_view(dst, type, GRID_RANK, tile.size, strides)
    convert_view(&loaded, &tile_view)
    return loaded
