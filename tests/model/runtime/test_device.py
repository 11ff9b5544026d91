import pytest
import torch

from boxloop_model.runtime.device import DeviceConfig


@pytest.mark.parametrize(
    ("capabilities", "expected_dtype"), [({"avx2": True}, torch.float32), ({"amx_bf16": True}, torch.bfloat16)]
)
def test_bfloat16_is_used_only_where_it_is_native(capabilities, expected_dtype, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    assert DeviceConfig.select("cpu").dtype == expected_dtype
