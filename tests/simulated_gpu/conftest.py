import pytest

from tests.simulated_gpu.client import SimulatedGpu
from tests.simulated_gpu.fake_cuda import why_unsupported


@pytest.fixture(scope="session")
def simulated_gpu():
    if reason := why_unsupported():
        pytest.skip(reason)
    gpu = SimulatedGpu()
    yield gpu
    gpu.close()
