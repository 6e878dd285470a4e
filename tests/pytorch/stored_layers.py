"""The class that ``model-0.3.pt`` names, so this module's path and that name must not change."""

from torch import nn


class PaddedConv(nn.Conv3d):
    def __init__(self, in_channels, out_channels):
        super().__init__(in_channels, out_channels, 3, padding=1)
