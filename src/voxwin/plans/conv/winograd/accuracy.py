"""Constants that keep Winograd's method within the accuracy rules. Dicts are keyed by itemsize."""

import math

from voxwin.plans.conv.winograd.matrices import Tile, compute_error_gain

# Error limits: a fraction of the largest output, and a fraction of conv(|x|, |w|) at each output.
TOLERANCE, LOCAL_TOLERANCE = {4: 1e-5, 8: 1e-12}, 1e-4
ROUNDOFF = {4: 2.0**-24, 8: 2.0**-53}
MIN_SQUARE = {4: 1e-30, 8: 1e-290}
# float32 allows the error gain of F(4,3) on three axes, and no more. float64 allows any tile.
GAIN_LIMIT = {4: 1.02 * compute_error_gain(Tile(4, 3)) ** 3, 8: math.inf}
# Tiles above half of GAIN_LIMIT leave no margin for the rounding error of a long sum.
SHORT_CHUNK = 72

# Empirical bounds, which the accuracy tests check. First, the ratio of the maximum error to the
# typical error among outputs with the same estimate.
MAX_TO_TYPICAL_RATIO = 7
# The ratio of the typical error to the estimate when the channels' errors are correlated.
LOCAL_RATIO = 14 / MAX_TO_TYPICAL_RATIO
# That ratio when they are independent. It falls as the square root of the channel count, except
# within PLATEAU_CHANNELS, where the rounding error of the sum itself offsets the decrease.
ONE_CHANNEL_RATIO, PLATEAU_CHANNELS = 1.7, (32, 64)
# Cancellation often comes from patterned data, whose probes all show the same few errors.
CANCELLATION_SAFETY_FACTOR = 1.25
# The ratios of a weight gradient's maximum error to its estimate, and to that of probed channels.
GRADIENT_RATIO, MAX_TO_PROBE_RATIO = 20, 3
# The margin that the weights must allow over constant data, or most outputs would be recomputed.
HEADROOM = 1.5
# A depth slice has one probe per OUTPUTS_PER_PROBE outputs, up to MAX_PROBES.
OUTPUTS_PER_PROBE, MAX_PROBES = 128, 4


def compute_min_ratio(channels: int) -> float:
    first, last = PLATEAU_CHANNELS
    return ONE_CHANNEL_RATIO / math.sqrt(min(channels, first) * max(channels / last, 1))
