"""A fault of the machine is retried or fails the job. It never costs a row, even under --skip-errors."""

import ctypes
import errno
import glob
import gzip
import io
import os
import random
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmill
from shardmill import DataError, MachineError
from shardmill.jobs.inputs.archives import zstd
from shardmill.jobs.inputs.tree import Tree
from shardmill.loaders import Records
from shardmill.storage.files import Source
from tests.helpers import HERE, command, write_rows, write_texts

SKIPPING = {"skip_errors": True, **HERE}
ROWS = [{"n": n} for n in range(5)]


def obey_permissions():
    """Root reads everything, unless it gives up two capabilities. Other users have none to give up."""
    drop_from_bounding_set, override, read_search = 24, 1, 2
    for capability in (override, read_search):
        ctypes.CDLL(None).prctl(drop_from_bounding_set, capability, 0, 0, 0)


@pytest.mark.parametrize("inputs", ["d/*/*.jsonl", "d/**/*.jsonl", "d/*/a.jsonl", "d/{x,y}/a.jsonl", "d/*", "d"])
def test_a_folder_without_permission_fails_the_job_by_name(tmp_path, inputs):
    for name in "xy":
        write_texts(tmp_path / f"d/{name}/a.jsonl", [name])
    (tmp_path / "d/y").chmod(0)
    job = command("records", inputs, "--out", "out", "--workers", 0, "--skip-errors")
    done = subprocess.run(job, cwd=tmp_path, capture_output=True, text=True, preexec_fn=obey_permissions)
    (tmp_path / "d/y").chmod(0o700)
    assert (done.returncode, f"{tmp_path}/d/y" in done.stderr, "ermission" in done.stderr) == (1, True, True)


@pytest.mark.parametrize("folders", ["*", "**"])
def test_a_link_to_a_folder_that_is_gone_fails_a_pattern(tmp_path, folders):
    write_texts(tmp_path / "d/x/a.jsonl", ["x"])
    (tmp_path / "d/y").symlink_to(tmp_path / "unmounted")
    with pytest.raises(DataError, match="d/y leads nowhere"):
        shardmill.records(tmp_path / f"d/{folders}/*.jsonl", out=tmp_path / "out", **HERE)


def test_patterns_match_what_the_standard_library_matches(tmp_path):
    rng = random.Random(0)
    for _ in range(60):
        folder = tmp_path.joinpath(*rng.choices(["a", "b", "ab", ".h"], k=rng.randint(0, 3)))
        folder.mkdir(parents=True, exist_ok=True)
        (folder / rng.choice(["a.x", "b.x", "b.y"])).touch()
    for _ in range(300):
        folders = rng.choices(["*", "**", "a", "a*", "?", "[ab]"], k=rng.randint(0, 3))
        pattern = "/".join([str(tmp_path), *folders, rng.choice(["*.x", "b.*", "?.[xy]"])])
        assert {entry.url for entry in Tree().glob(pattern)} == set(glob.glob(pattern, recursive=True)), pattern


UNDER_A_MEMORY_LIMIT = """
import resource, sys, psutil, pyarrow.parquet, shardmill
shardmill.records("small.parquet", out="warm", workers=0, quiet=True)
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (150 << 20),) * 2)
try:
    shardmill.records(sys.argv[1], out="out", workers=0, quiet=True, skip_errors=True)
except shardmill.MachineError as error:
    print(error)
"""


@pytest.mark.parametrize("name", ["page.parquet", "long.jsonl.zst"])
def test_a_sound_file_that_needs_more_memory_is_not_called_damaged(tmp_path, short_timeouts, name):
    pq.write_table(pa.table({"text": ["a"]}), tmp_path / "small.parquet")
    if name.endswith(".parquet"):
        one_page = {"data_page_size": 1 << 30, "use_dictionary": False, "compression": "zstd"}
        pq.write_table(pa.table({"text": ["a" * 10**6] * 300}), tmp_path / name, **one_page)
    else:
        with zstd.open(tmp_path / name, "wb", options={zstd.CompressionParameter.window_log: 31}) as file:
            file.write(b'{"text": "a"}\n' * 9)
    environment = os.environ | {"ARROW_DEFAULT_MEMORY_POOL": "system"}  # the others reserve their memory beforehand
    code = [sys.executable, "-c", UNDER_A_MEMORY_LIMIT, name]
    printed = subprocess.check_output(code, cwd=tmp_path, text=True, env=environment)
    assert "failed 4 times. The last time: it ran out of memory" in printed
    assert not (tmp_path / "out/manifest.json").exists()


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.jsonl.zst", "a.parquet", "a.arrow"])
def test_a_failed_read_is_tried_again_wherever_it_strikes(tmp_path, short_timeouts, monkeypatch, name):
    rows = [{"text": random.Random(n).randbytes(300).hex()} for n in range(900)]
    lines, table = write_rows(tmp_path / "a.jsonl", rows).read_bytes(), pa.Table.from_pylist(rows)
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(lines))
    (tmp_path / "a.jsonl.zst").write_bytes(zstd.compress(lines))
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=300)
    with pa.ipc.new_file(tmp_path / "a.arrow", table.schema) as writer:
        writer.write_table(table, 300)
    reads, open_source = [], Source.open

    class FailingOnce(io.FileIO):
        def read(self, size=-1):
            reads.append(size)
            if len(reads) == failing:
                raise OSError(errno.EIO, "Input/output error")
            return super().read(size)

    monkeypatch.setattr(Source, "open", lambda s, *a, **k: FailingOnce(s.url) if name in s.url else open_source(s))
    for failing in range(1, 7):
        reads.clear()
        summary = shardmill.records(tmp_path / name, out=tmp_path / f"out-{failing}", **SKIPPING)
        assert list(Records(summary.path)) == rows


def failing_on_row_3(error, times):
    """The count is kept outside the function, whose values are part of its identity."""
    os.environ["FAILURES_LEFT"] = str(times)

    def convert(row):
        if row.pop("n") == 3 and (left := int(os.environ["FAILURES_LEFT"])):
            os.environ["FAILURES_LEFT"] = str(left - 1)
            raise error
        return row

    return convert


@pytest.mark.parametrize("error", [TimeoutError(), ConnectionResetError(), MemoryError(), OSError(errno.EIO, "")])
def test_a_function_that_meets_a_passing_fault_is_tried_again(tmp_path, short_timeouts, capsys, error):
    source = write_rows(tmp_path / "a.jsonl", ROWS)
    summary = shardmill.records(source, map=failing_on_row_3(error, 1), out=tmp_path / "once", **SKIPPING)
    assert (summary.ledger["written"], summary.ledger["dropped"]) == (5, {})
    assert "Trying again" in capsys.readouterr().err
    with pytest.raises(MachineError, match="failed 4 times.*in the map function at .*test_machine_faults.py"):
        shardmill.records(source, map=failing_on_row_3(error, 4), out=tmp_path / "always", **SKIPPING)


@pytest.mark.parametrize("error", [ImportError("no module named rye"), PermissionError("rye")])
def test_a_function_that_meets_a_lasting_fault_fails_the_job_at_once(tmp_path, error):
    source = write_rows(tmp_path / "a.jsonl", ROWS)
    with pytest.raises(MachineError, match="rye"):
        shardmill.records(source, map=failing_on_row_3(error, 1), out=tmp_path / "out", **SKIPPING)


def test_an_error_of_networkx_costs_only_its_row(tmp_path):
    import networkx

    source, convert = write_rows(tmp_path / "a.jsonl", ROWS), failing_on_row_3(networkx.NetworkXError("no node 3"), 1)
    summary = shardmill.records(source, map=convert, out=tmp_path / "out", **SKIPPING)
    assert "line 4: the map function raised NetworkXError" in summary.losses[0]


def test_a_missing_file_is_a_rows_fault_only_if_the_row_names_it_and_its_folder_is_there(tmp_path):
    def job(path_of, out):
        return shardmill.records(
            source, map=lambda row: {"a": path_of(row).read_text()}, out=tmp_path / out, **SKIPPING
        )

    source = write_rows(tmp_path / "a.jsonl", [{"id": "rye"}, {"id": "oat"}])
    (tmp_path / "rye.txt").write_text("1")
    assert job(lambda row: tmp_path / f"{row['id']}.txt", "named").ledger["dropped"] == {"error": 1}
    by_numpy = {"map": lambda row: {"a": np.loadtxt(tmp_path / f"{row['id']}.txt")}, "out": tmp_path / "numpy"}
    assert shardmill.records(source, **by_numpy, **SKIPPING).ledger["dropped"] == {"error": 1}
    for path_of in (lambda row: tmp_path / "id.txt", lambda row: tmp_path / f"unmounted/{row['id']}.txt"):
        with pytest.raises(MachineError, match="FileNotFoundError"):
            job(path_of, "lacking")


@pytest.mark.parametrize(("format", "options"), [("JPEG", {"progressive": True}), ("WEBP", {"method": 0})])
def test_an_image_is_not_called_bad_for_want_of_memory(tmp_path, format, options):
    from PIL import Image

    if format == "WEBP" and Image.__version__.startswith("11."):
        pytest.skip("this Pillow can crash for want of memory, and a crashed worker is never taken for a bad image")
    Image.new("RGB", (4000, 4000)).save(tmp_path / "image", format, **options)
    code = """
import resource, psutil
from shardmill.base import faults
from shardmill.formats.images import decoding as images
data = open("image", "rb").read()
images.describe_image(b"loads the plugins")
for megabytes in range(10, 400, 15):
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (megabytes << 20), -1))
    try:
        print(images.Decoding().decode(data).width)
        break
    except Exception as error:
        print(faults.is_out_of_memory(error))
"""
    assert set(subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).split()) == {
        "True",
        "4000",
    }


def test_a_damaged_offset_in_an_arrow_file_is_damage_and_no_crash(tmp_path):
    table = pa.table({"text": ["a" * 77, "b" * 77, "c"]})
    with pa.ipc.new_file(tmp_path / "a.arrow", table.schema) as writer:
        writer.write_table(table)
    data, offsets = (tmp_path / "a.arrow").read_bytes(), np.int32([0, 77, 154]).tobytes()
    (tmp_path / "a.arrow").write_bytes(data.replace(offsets, np.int32([0, 2**30, 154]).tobytes()))
    with pytest.raises(DataError, match="Arrow data is cut or damaged"):
        shardmill.records(tmp_path / "a.arrow", out=tmp_path / "out", **HERE)
