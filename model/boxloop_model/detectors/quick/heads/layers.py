"""Layers that several heads use."""

from torch import nn


def create_conv_block(input_channels: int, output_channels: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(input_channels, output_channels, kernel_size=3, stride=stride, padding=1, bias=False),
        nn.BatchNorm2d(output_channels),
        nn.SiLU(),
    )
