import pytest

import backreel as br

NEEDS_GPU = pytest.mark.skipif(br.cuda_device_count() == 0, reason="There is no GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def device(request):
    yield request.param
    br.synchronize(request.param)  # A fault that is left over fails the test.


@pytest.fixture(params=[pytest.param("cuda", marks=NEEDS_GPU)])
def gpu(request):
    yield request.param
    br.synchronize(request.param)


@pytest.fixture(autouse=True)
def _seed():
    br.manual_seed(0)
