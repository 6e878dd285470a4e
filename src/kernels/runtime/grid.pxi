# Task grids: each task of a plan is one tile of a grid.

cdef enum:
    GRID_RANK = 6

cdef struct Grid:
    # A six-dimensional iteration space, tiled. The last axis varies fastest.
    isize extent[GRID_RANK]
    isize tile[GRID_RANK]

cdef struct Span:
    isize first
    isize count

cdef struct Tile:
    isize start[GRID_RANK]
    isize size[GRID_RANK]


cdef isize count_tiles(Grid* grid) noexcept nogil:
    cdef isize total = 1, i
    for i in range(GRID_RANK):
        total *= ceil_div(grid.extent[i], grid.tile[i])
    return total


cdef Tile get_tile(Grid* grid, isize task) noexcept nogil:
    cdef Tile tile
    cdef isize i, count
    for i in reversed(range(GRID_RANK)):
        tile.start[i] = 0
        if grid.tile[i] < grid.extent[i]:
            count = ceil_div(grid.extent[i], grid.tile[i])
            tile.start[i] = task % count * grid.tile[i]
            task //= count
        tile.size[i] = min(grid.tile[i], grid.extent[i] - tile.start[i])
    return tile


cdef inline Span get_partition(isize total, isize part, isize parts) noexcept nogil:
    cdef isize first = total * part // parts
    return Span(first, total * (part + 1) // parts - first)
