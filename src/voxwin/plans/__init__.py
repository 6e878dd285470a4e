"""Plans: the method, tiles, tables and scratch layout of a call, computed once and cached.

A plan depends on shapes, strides, dtype and the machine, never on the data or the thread count.
"""
