"""Fixtures, Hypothesis settings and command-line options for the whole test suite."""

import hypothesis
import pytest

import nq
from tests.support import ACTIVATION_FORMATS

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(params=list(nq.formats))
def format(request):
    return nq.formats[request.param]


@pytest.fixture(params=[name for name in nq.formats if name not in ACTIVATION_FORMATS])
def weight_format(request):
    """Each format that ggml supports for weights."""
    return nq.formats[request.param]


@pytest.fixture
def ggml():
    return pytest.importorskip("nq.bench.ggml", exc_type=ModuleNotFoundError)


@pytest.fixture
def set_threads():
    """`nq.set_num_threads`, with the thread count restored after the test."""
    original_count = nq.get_num_threads()
    yield nq.set_num_threads
    nq.set_num_threads(original_count)


@pytest.fixture(scope="session")
def gpt2_layers():
    """(weight, imatrix) pairs from GPT-2, calibrated on the inputs of its first layer."""
    from examples import gpt2

    try:
        weight, inputs = gpt2.load_real_layer()
    except OSError:
        pytest.skip("GPT-2 cannot be fetched")
    imatrix = nq.Imatrix(768).update(inputs).values()
    return [(weight[start : start + 48], imatrix) for start in (0, 768, 1536)]  # q, k and v


def pytest_addoption(parser):
    parser.addoption("--shard", default="0/1", help="I/N: run every Nth test, from index I")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    shard_index, shard_count = map(int, config.getoption("shard").split("/"))
    items[:] = items[shard_index::shard_count]
