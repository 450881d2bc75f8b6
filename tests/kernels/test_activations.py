import pytest
import torch

from tokenloom.kernels import silu_and_mul, swiglu

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).mul(6).to(DEVICE)


def plain_silu_and_mul(x):
    gate, up = x.double().chunk(2, -1)
    return (gate / (1 + (-gate).exp()) * up).float()


@pytest.mark.parametrize("shape", [(10,), (0, 4), (2, 3, 600)])
def test_silu_and_mul_takes_any_leading_shape(shape):
    x = normal(*shape)
    torch.testing.assert_close(silu_and_mul(x), plain_silu_and_mul(x))


@pytest.mark.parametrize(("tokens", "width"), [((5,), 256), ((8,), 300), ((2, 3), 128)])
def test_fp8_output_has_a_scale_for_each_128_channels_in_padded_columns(tokens, width):
    x = normal(*tokens, 2 * width)
    x[0] = 0
    values, scales = silu_and_mul(x, fp8_out=True)
    expected = plain_silu_and_mul(x)
    absmax = torch.stack([group.abs().amax(-1) for group in expected.split(128, -1)], -1)
    torch.testing.assert_close(scales, absmax.clamp(min=1e-10) / 448, rtol=1e-5, atol=0)
    assert (values.dtype, scales.dtype) == (torch.float8_e4m3fn, torch.float32)
    assert scales.stride()[-2] == 1
    assert scales.shape[-1] == 1 or scales.stride()[-1] == 8
    steps = scales.repeat_interleave(128, -1)[..., :width]
    assert ((values.float() * steps - expected).abs() <= expected.abs() / 16 + steps * 2**-10).all()


@pytest.mark.parametrize("settings", [{}, {"alpha": 0.5, "limit": 2}, {"limit": None}], ids=str)
def test_swiglu_clamps_its_interleaved_gate_from_above_only(settings):
    x = normal(2, 3, 50)
    alpha, limit = settings.get("alpha", 1.702), settings.get("limit", 7.0) or torch.inf
    gate, up = x.double().unflatten(-1, (-1, 2)).unbind(-1)
    gate, up = gate.where(gate < limit, limit), up.where(up.abs() < limit, limit * up.sign())
    torch.testing.assert_close(swiglu(x, **settings), (gate / (1 + (-alpha * gate).exp()) * (up + 1)).float())


@pytest.mark.parametrize("activation", [silu_and_mul, swiglu])
def test_an_odd_width_or_an_integer_dtype_is_refused(activation):
    with pytest.raises(ValueError, match="even dimension"):
        activation(normal(2, 5))
    with pytest.raises(ValueError, match="int32"):
        activation(normal(2, 4).int())
