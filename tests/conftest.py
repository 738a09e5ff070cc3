import gc
import os
import random
import signal
import tempfile

import pytest

# Before any client exists: nothing in the tests may look for a cloud.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="test-key-id",
    AWS_SECRET_ACCESS_KEY="test-secret-value",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",  # gcsfs would ask Google for a bucket's kind, whatever the endpoint
    RAY_USAGE_STATS_ENABLED="0",
    RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    TOKENIZERS_PARALLELISM="false",
    OMP_NUM_THREADS="1",  # torch's threads spin while they wait for a core that the other pytest worker has
    FASTOKENS_BPE_THREADS="1",  # each thread allocates a cache, which takes longer than a small job's tokenizing
)

from tests import helpers

os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), f"{helpers.ROOT}/tests/children"]))
# The clusters' nodes read this cache too. Each would otherwise compile the shipped package's loops again.
os.environ["NUMBA_CACHE_DIR"] = f"{helpers.ROOT}/.numba_cache"
if "PYTEST_XDIST_WORKER" not in os.environ:  # a run has one cache, so most tests find their tokenizer checked already
    _cache = tempfile.TemporaryDirectory()
    os.environ["SHARDMILL_CACHE"] = _cache.name
pytest_plugins = ["tests.cluster.fixtures", "tests.loaders.fixtures"]
LONG_MODULES = (
    "tests.test_",
    "tests.cluster.",
    "tests.trainers.",
    "tests.loaders.test_",
    "tests.loaders.streaming.",
    "tests.storage.",
)

# A shell starts a background command with Ctrl-C ignored, and the children that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.fsync = lambda descriptor: None  # no test cuts the power, and tiny files wait long for it. Child processes do sync
gc.set_threshold(50_000)  # with torch and transformers imported, each full collection takes half a second


@pytest.fixture(scope="session")
def gpt2():
    return helpers.downloaded("openai-community/gpt2")


@pytest.fixture(scope="session")
def smol():
    return helpers.downloaded("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A real byte-level BPE that loads in milliseconds, with every test template's special tokens."""
    return helpers.save_tokenizer(helpers.train_bpe(), tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def texts():
    return helpers.make_texts(300, random.Random(0))


@pytest.fixture
def tokenize(tiny, tmp_path):
    """Runs `tokenize` in this process. A list of strings is written as JSON Lines first."""

    def run(inputs, out="out", **options):
        import shardmill

        if isinstance(inputs, list) and inputs and isinstance(inputs[0], str):
            inputs = helpers.write_texts(tmp_path / f"input-{len(list(tmp_path.iterdir()))}.jsonl", inputs)
        settings = {"tokenizer": tiny, "val_ratio": 0, "workers": 0, "quiet": True} | options
        return shardmill.tokenize(inputs, out=tmp_path / out, **settings)

    return run


@pytest.fixture
def index_of(tmp_path):
    """Indexes one tar of the given members."""

    def run(members):
        import shardmill

        tar = helpers.write_tar(tmp_path / "a.tar", members)
        return shardmill.index(tar, out=tmp_path / "index", **helpers.HERE).path

    return run


@pytest.fixture
def unseen_tokenizers(monkeypatch, tmp_path):
    """Makes every tokenizer new to the machine. Gives the folder in which they are then remembered."""
    monkeypatch.setenv("SHARDMILL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/tokenizers"


@pytest.fixture
def small_units(monkeypatch):
    """Cuts even small inputs into many units."""
    monkeypatch.setattr("shardmill.jobs.inputs.units.unit_bytes", lambda total: 3000)


@pytest.fixture
def short_timeouts(monkeypatch):
    """Shortens every pause between attempts a hundredfold."""
    monkeypatch.setenv("SHARDMILL_PATIENCE", "0.6")


@pytest.fixture
def worked(monkeypatch):
    """The units of row jobs that were run. Work stops, as in a crash, once there are `worked.most`."""
    from shardmill.jobs.rows.work import RowWork

    class Worked(list):
        most = None

    units, original = Worked(), RowWork.__call__

    def call(self, unit):
        if len(units) == units.most:
            raise KeyboardInterrupt
        units.append(unit)
        return original(self, unit)

    monkeypatch.setattr(RowWork, "__call__", call)
    return units


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would begin with the groups that have the most tests


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One pytest worker takes all the tests that share the cluster. Otherwise it takes a file, with its fixtures.

    The long groups come first, so that neither worker ends long after the other.
    """

    def group_of(item):
        return "cluster" if "shared_cluster" in item.fixturenames else item.module.__name__

    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(group_of(item)))
    items.sort(key=lambda item: (group_of(item) != "cluster", not group_of(item).startswith(LONG_MODULES)))


def pytest_collection_finish():
    gc.freeze()  # or each full collection, also in a forked loader worker, would scan all that the imports have made
