"""PyTorch's patches, pooling and convolution on voxwin's kernels.

``convert(model)`` adopts them in an existing model. The layers and ``functional`` build new ones.
"""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError("voxwin_torch needs PyTorch: pip install 'voxwin[torch]'") from error

from voxwin_torch import functional
from voxwin_torch.conversion import Report, convert, report, revert
from voxwin_torch.layers import (
    AdaptiveAvgPool1d,
    AdaptiveAvgPool2d,
    AdaptiveAvgPool3d,
    AdaptiveMaxPool1d,
    AdaptiveMaxPool2d,
    AdaptiveMaxPool3d,
    AvgPool1d,
    AvgPool2d,
    AvgPool3d,
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
    Fold,
    LPPool1d,
    LPPool2d,
    LPPool3d,
    MaxPool1d,
    MaxPool2d,
    MaxPool3d,
    MaxUnpool1d,
    MaxUnpool2d,
    MaxUnpool3d,
    MedianPool1d,
    MedianPool2d,
    MedianPool3d,
    MinPool1d,
    MinPool2d,
    MinPool3d,
    Unfold,
)
from voxwin_torch.switch import CallCounts, call_counts, disable, enable

__all__ = [
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AdaptiveAvgPool3d",
    "AdaptiveMaxPool1d",
    "AdaptiveMaxPool2d",
    "AdaptiveMaxPool3d",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "CallCounts",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "Fold",
    "LPPool1d",
    "LPPool2d",
    "LPPool3d",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "MaxUnpool1d",
    "MaxUnpool2d",
    "MaxUnpool3d",
    "MedianPool1d",
    "MedianPool2d",
    "MedianPool3d",
    "MinPool1d",
    "MinPool2d",
    "MinPool3d",
    "Report",
    "Unfold",
    "call_counts",
    "convert",
    "disable",
    "enable",
    "functional",
    "report",
    "revert",
]
