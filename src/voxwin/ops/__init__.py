"""Framework-independent definitions of every op.

A call consists of an op from ``TABLE`` (an :class:`OpDef`), its params and its operands. The
params describe the forward direction and serve the op's whole family, derivatives included. They
contain no batch size. An adapter implements these steps once for all ops:

1. **Build params** from its own arguments, with ``voxwin.shapes``. Sizes may be unknown or
   symbolic, and ``params.check()`` validates the rest. ``flatten_params``, ``unflatten_params`` and
   ``get_flat_fields`` pass params through a custom op.
2. **Infer results** with ``op.infer(params, shapes, dtypes)``, which runs no kernel.
3. **Run** with ``op.run(params, arrays, allocate, settings)``. The arrays are NumPy views in the
   layout of ``params`` and their own dtypes: bfloat16 is ``ml_dtypes``', and an op that only copies
   accepts a dtype that NumPy lacks as unsigned integers. ``run`` checks each array, and calls
   ``allocate(role, shape, dtype)`` for a result and a writable view of it. ``role.side`` tells an
   adapter with memory formats which one to use.
4. **Differentiate** with ``op.derivative``. From ``(*operands, *results)``, save the entries at the
   indices ``saved``, then call ``gradients`` or ``tangents`` with a :class:`Backend` that applies
   other ops with the same params.
5. **Batch** with ``op.plan_vmap``, which gives the axis of each operand and result that a mapped
   axis is merged into.

``op.count_flops`` counts a convolution's arithmetic. Where no kernel can run, ``decompositions``
builds the pools and patches from a few native ops.
"""

from voxwin.ops.masking import PoolMask
from voxwin.ops.op_def import Backend, Derivative, OpDef, Result, Role, VmapCall
from voxwin.ops.params import (
    KINDS,
    METHODS,
    PATCH_ORDERS,
    Averaging,
    Broadcast,
    Convolution,
    Normalization,
    OpParams,
    Patches,
    Resampling,
    Selection,
    flatten_params,
    get_flat_fields,
    needs_long_indices,
    unflatten_params,
)
from voxwin.ops.table import MASKED_OPS, TABLE, get_conv_plan, make_meta_array

__all__ = [
    "KINDS",
    "MASKED_OPS",
    "METHODS",
    "PATCH_ORDERS",
    "TABLE",
    "Averaging",
    "Backend",
    "Broadcast",
    "Convolution",
    "Derivative",
    "Normalization",
    "OpDef",
    "OpParams",
    "Patches",
    "PoolMask",
    "Resampling",
    "Result",
    "Role",
    "Selection",
    "VmapCall",
    "flatten_params",
    "get_conv_plan",
    "get_flat_fields",
    "make_meta_array",
    "needs_long_indices",
    "unflatten_params",
]
