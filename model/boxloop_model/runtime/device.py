"""The device on which the networks run, and their floating-point precision."""

from dataclasses import dataclass

import torch

from boxloop_model.errors import BoxloopError

MIN_BFLOAT16_COMPUTE_CAPABILITY = 8  # NVIDIA Ampere


@dataclass(frozen=True)
class DeviceConfig:
    device: torch.device
    dtype: torch.dtype

    @classmethod
    def select(cls, device_name: str) -> DeviceConfig:
        """Return the configuration for `auto`, `cpu`, `cuda` or `cuda:N`.

        The dtype is bfloat16 only if the hardware supports it, because emulation is several times slower than float32.
        """
        device = _select_device(device_name)
        return cls(device, torch.bfloat16 if _has_native_bfloat16(device) else torch.float32)

    @property
    def is_gpu(self) -> bool:
        return self.device.type == "cuda"

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        """Copy a CPU tensor to the device, without waiting for the kernels that are queued there."""
        return tensor.pin_memory().to(self.device, non_blocking=True) if self.is_gpu and tensor.is_cpu else tensor

    def autocast(self) -> torch.autocast:
        """Return a context manager for mixed precision. It is disabled if `dtype` is float32."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)


def _select_device(device_name: str) -> torch.device:
    if device_name == "auto":
        device_name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(device_name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise BoxloopError(
            f"There is no device {device_name}: PyTorch finds {torch.cuda.device_count()} CUDA devices. "
            "Set the device to auto or cpu."
        )
    return device


def _has_native_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        major_version, _ = torch.cuda.get_device_capability(device)
        return major_version >= MIN_BFLOAT16_COMPUTE_CAPABILITY
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
