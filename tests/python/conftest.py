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


@pytest.fixture(autouse=True, scope="session")
def _own_compiler_cache(tmp_path_factory):
    """torch.compile's cache does not see a change to an operator's outputs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("inductor")))
        yield
