"""The ``voxwin`` command, and the hooks that ``voxwin run`` installs in a program's processes.

It is outside the ``voxwin`` package, whose import loads NumPy. The program must be the first to
import NumPy, since it may set ``OMP_NUM_THREADS`` before its imports.
"""
