import numpy as np
import pytest
import torch

from tests.support.kernel_suite import check
from tests.support.oracle import waited
from tests.support.torch_kernel_suite import TorchKernel, TorchKernelSuite

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["triton", "ops"])
def kernel(request, monkeypatch):
    return TorchKernel(request.param, "cuda:0", monkeypatch)


class TestOnGPU(TorchKernelSuite):
    @pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
    def test_many_programs_at_once_lose_no_count(self, kernel, dtype):
        values = kernel.normal(5_000_003, dtype=dtype)
        check(kernel, [values, values[1:], values * (values > 2), torch.full_like(values, 0.3)], 50)

    def test_more_values_than_32_bits_can_count(self, kernel):
        size = 2**31 + 1000
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < 3 * size:
            pytest.skip("no GPU with 6 GB free")
        tensor = torch.zeros(size, dtype=torch.float16, device=kernel.device)
        tensor[-1] = 3
        (sketch,) = waited(kernel.sketch([tensor], 2))
        assert (sketch.zeros, sketch.max, sketch.sum) == (size - 1, 3, 3)
        np.testing.assert_array_equal(sketch.bins, [size - 1, 1])
