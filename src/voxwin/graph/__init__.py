"""Framework-independent operator graphs, fused into few passes over statically planned memory.

A front end splits its model into partitions that hold only the ops of :class:`Network`. For
each partition, and each set of shapes and dtypes that it is called with, it does this once::

    net = graph.Network()
    x = net.add_input((1, 4, 32, 32), np.float32)
    weight, scale = net.add_input((8, 4, 3, 3), np.float32), net.add_input((8,), np.float32)
    conv = ops.Convolution.from_geometry(shapes.conv_info(x.shape, weight.shape, 1, 1))
    y = net.apply("conv", conv, x, weight, None, name="stem")
    norm = ops.Normalization((Bins(32, 1), Bins(32, 1)), 8, 8)
    y = net.activate(net.apply("norm", norm, y, scale, None), "leaky_relu", 0.01)
    schedule = graph.Schedule(net, [y])
    print(schedule)

and then this for every call, from any thread::

    out = np.empty(y.shape, y.dtype)
    schedule.run([x_array, weight_array, scale_array], [out], settings)

- **Everything is indexed as the primitives index it:** data ``(N, C, *spatial)`` and weights
  ``(out, in / groups, *window)``, so no params set ``channels_last`` or ``window_first``. Inputs
  may have any strides. A channels-last framework passes transposed views, which cost nothing.
- **Weights and statistics are inputs** like any other. A schedule caches none of their values,
  so updates always take effect.
- **The caller allocates the outputs,** which overlap neither each other nor the inputs. Each is
  dense, channels-first or (faster) channels-last. Intermediates are in an arena that all schedules
  share, from the caching allocator.
- **Sizes are positive ints, and dtypes are floats** of 16 to 64 bits. ``Network`` raises
  ``ValueError`` or ``TypeError`` for unsupported ops, and the front end falls back to native ops.
  ``Schedule.run`` checks every array against the network.
- The front end skips identity ops, such as dropout in inference, by reusing the input value.
"""

from voxwin.graph.network import ACTIVATIONS, ARITHMETIC, Network, Value
from voxwin.graph.schedule import Schedule

__all__ = ["ACTIVATIONS", "ARITHMETIC", "Network", "Schedule", "Value"]
