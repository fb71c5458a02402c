"""The kernels on a real GPU. Each test skips, with the reason, where there is none."""

import numpy as np
import pytest

from graphopt.errors import CannotVerifyError
from graphopt.kernels.choice import require_backend
from graphopt.kernels.selftest import check_kernels
from graphopt.kernels.structured import backward, forward, forward_


@pytest.fixture(params=["cuda", "metal"])
def device(request):
    try:
        require_backend(request.param)
    except CannotVerifyError as error:
        pytest.skip(str(error))
    return request.param


def test_every_kernel_holds_its_bound(device):
    report = check_kernels(device)
    assert (report.backend, report.failures) == (device, ())


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_every_element_is_written_at_any_length(device, dtype):
    for count in (0, 1, 7, 8, 9, 255, 2049, (1 << 25) + 3):
        x = np.random.default_rng(count).integers(-9, 9, count, np.int8).astype(dtype)
        assert np.array_equal(backward("relu", x[::-1], x, backend=device), np.where(x > 0, x[::-1], 0))
        assert np.array_equal(forward("relu", x, backend=device), np.maximum(x, 0))


def test_in_place_on_a_strided_view(device):
    x = np.full((4, 6), -1, np.float32)
    forward_("hardtanh", x[:, ::2], backend=device, min_val=2, max_val=3)
    assert x.tolist() == [[2, -1] * 3] * 4
