"""A worker imports the function's module, and gives what the calling process would have given."""

import importlib
import json
import pickle
import shutil
import subprocess
import sys
from functools import partial

import cloudpickle
import pytest

import shardmill
from shardmill import DataError, UsageError
from shardmill.jobs.functions.user_code import UserFunction, function_given
from shardmill.loaders import Records
from tests.helpers import HERE, resign, write_rows, write_texts

STATEFUL = """
import functools, os, threading
LOCAL, IMPORTED_BY = threading.local(), os.getpid()
SCALE = 1
OPTIONS = {"offset": 0}
_model = None
_is_loaded = False
_seen = {}

def configure(scale):
    global SCALE
    SCALE = scale

def model():
    global _model, _is_loaded
    if not _is_loaded:
        _model, _is_loaded = threading.Lock(), True
    return _model

def convert(row, times=1):
    LOCAL.row = _seen[row["n"]] = row
    with model():
        return {"n": row["n"] * SCALE * times + OPTIONS["offset"], "is_its_own_import": IMPORTED_BY == os.getpid()}

def made_for(times):
    return lambda row: convert(row, times) if LOCAL else None

class Scorer:
    lock = None
    def __call__(self, row):
        self.lock = self.lock or threading.Lock()
        return convert(row)

scorer = Scorer()
"""
FORMS = {
    "its name": lambda module: "stateful:convert",
    "the name of an object": lambda module: "stateful:scorer",
    "the function": lambda module: module.convert,
    "a partial": lambda module: partial(module.convert, times=1),
    "a closure": lambda module: module.made_for(1),
}


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Writes a module and imports it."""
    names = []
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def module(name, code):
        (tmp_path / f"{name}.py").write_text(code)
        names.append(name)
        sys.modules.pop(name, None)
        importlib.invalidate_caches()
        return importlib.import_module(name)

    yield module
    for name in names:
        sys.modules.pop(name, None)


def on_a_worker(*functions):
    """Each function's result for one row, in a process that has none of the user's modules on its disk."""
    code = "import json, pickle, sys; sent = pickle.load(sys.stdin.buffer)\n"
    code += "print(json.dumps([pickle.loads(function)({'n': 1}) for function in sent]))"
    sent = [function if isinstance(function, bytes) else packed(function) for function in functions]
    return json.loads(subprocess.check_output([sys.executable, "-P", "-c", code], input=pickle.dumps(sent)))


def packed(given):
    with function_given(given) as function:
        return cloudpickle.dumps(UserFunction(function))


def test_a_module_with_a_lock_and_a_loaded_model_reaches_a_worker_in_any_form(load):
    module = load("stateful", STATEFUL)
    module.scorer({"n": 5})
    assert on_a_worker(*(form(module) for form in FORMS.values())) == [{"n": 1, "is_its_own_import": True}] * len(FORMS)


@pytest.mark.parametrize("form", FORMS)
def test_loading_its_model_does_not_make_it_another_function(load, tmp_path, form):
    module, source = load("stateful", STATEFUL), write_rows(tmp_path / "a.jsonl", [{"n": 1}])
    calls = [shardmill.records(source, map=FORMS[form](module), out=tmp_path / "out", **HERE) for _ in range(2)]
    assert [summary.status for summary in calls] == ["written", "unchanged"]


def test_what_the_program_has_set_in_the_module_holds_on_a_worker(load):
    module, sent = load("stateful", STATEFUL), []
    module.SCALE = 2
    sent.append(packed(module.convert))
    module.configure(3)
    sent.append(packed("stateful:convert"))
    module.OPTIONS["offset"] = 10
    sent.append(packed(module.convert))
    user = load("user", "from stateful import SCALE as FACTOR\ndef convert(row): return {'n': FACTOR}")
    sent.append(packed(user.convert))
    user.FACTOR = 4
    sent.append(packed(user.convert))
    assert [result["n"] for result in on_a_worker(*sent)] == [2, 3, 13, 3, 4]


CONFIGURED = """
import dataclasses, threading, types

@dataclasses.dataclass
class Config:
    n: int = 1

CONFIG = Config()
STATE = types.SimpleNamespace(models={})

def convert(row):
    STATE.models["en"] = threading.Lock()
    return {"n": CONFIG.n}
"""


def test_a_configuration_object_holds_on_a_worker_and_one_that_the_function_fills_stays_behind(load):
    module = load("configured", CONFIGURED)
    before = UserFunction(module.convert).identity
    module.convert({})
    assert UserFunction(module.convert).identity == before
    module.CONFIG.n = 2
    assert UserFunction(module.convert).identity != before
    assert on_a_worker(module.convert) == [{"n": 2}]


PATCHED = """
import dataclasses, enum, re, threading
MOST = 10**2
PATTERN = re.compile("a" "|b")

class Colour(enum.IntEnum):
    RED = 1

@dataclasses.dataclass(slots=True)
class Point:
    x: int = 0

class Filter:
    least = 1
    lock = None
    locks = {}

def bonus():
    return 0

def convert(row):
    Filter.lock = Filter.locks["en"] = threading.Lock()
    return {"n": [MOST, PATTERN.pattern, Filter().least, bonus(), Colour.RED + Point().x]}
"""


@pytest.mark.parametrize(
    ("change", "result"),
    [
        ("module.MOST = 7", [7, "a|b", 1, 0, 1]),
        ("module.PATTERN = module.re.compile('c')", [100, "c", 1, 0, 1]),
        ("module.Filter.least = 7", [100, "a|b", 7, 0, 1]),
        ("module.bonus = lambda before=module.bonus: before() + 7", [100, "a|b", 1, 7, 1]),
    ],
)
def test_a_changed_constant_class_attribute_or_function_holds_on_a_worker(load, change, result):
    module = load("patched", PATCHED)
    before = UserFunction(module.convert).identity
    module.convert({})
    assert UserFunction(module.convert).identity == before
    exec(change, {"__name__": "__main__", "module": module})
    assert UserFunction(module.convert).identity != before
    assert on_a_worker(module.convert) == [{"n": result}] == [module.convert({})]


# How a module keeps a limit, how its function reads that, and how a program sets it.
LIMITS = {
    "unpacked": ("LOW, HIGH = 0, 99", "LOW", "module.LOW = 7"),
    "derived": ("BASE = 0\nLOW = 2 * BASE", "LOW", "module.LOW = 7"),
    "in a dict": ("BASE = 0\nCONFIG = {'low': BASE}", "CONFIG['low']", "module.CONFIG['low'] = 7"),
    "from the environment": ("import os\nLOW = int(os.environ.get('LOW', 0))", "LOW", "module.LOW = 7"),
    "by a setter": ("def setup(n):\n global LOW\n LOW = n\nsetup(0)", "LOW", "module.setup(7)"),
    "by a setter that the function calls": (
        "LOW = 1\ndef setup(n=0):\n global LOW\n LOW = n",
        "LOW or setup()",
        "module.setup(7)",
    ),
    "in an object with a lock": (
        "import threading\nclass C:\n def __init__(self): self.low, self.lock = 0, threading.Lock()\nCONFIG = C()",
        "CONFIG.low",
        "module.CONFIG.low = 7",
    ),
    "in an object that loads a model": (
        "import threading\nclass C:\n low = 0\n def get(self):\n  self.model = threading.Lock()\n"
        "  return self.low\nc = C()",
        "c.get()",
        "module.c.low = 7",
    ),
    "beside a counter": (
        "STATE = {'low': 0, 'seen': 0}\ndef get():\n STATE['seen'] += 1\n return STATE['low']",
        "get()",
        "module.STATE['low'] = 7",
    ),
    "under a name that another class uses": (
        "class Config: low = 0\nclass Span:\n def grow(self): self.low = 1",
        "Span().grow() or Config.low",
        "module.Config.low = 7",
    ),
    "in a list of rules": ("def zero(): return 0\nRULES = [zero]", "RULES[-1]()", "module.RULES.append(lambda: 7)"),
    "in an object in place of None": ("LIMITS = None", "LIMITS and LIMITS()", "module.LIMITS = lambda: 7"),
}


def test_a_limit_that_the_program_sets_holds_on_a_worker_however_the_module_keeps_it(load):
    sent, is_noticed = [], {}
    for number, (name, (keeping, reading, setting)) in enumerate(LIMITS.items()):
        module = load(f"limited{number}", f"{keeping}\ndef convert(row): return {reading}")
        before = UserFunction(module.convert).identity
        module.convert({})
        assert UserFunction(module.convert).identity == before, name
        exec(setting, {"__name__": "__main__", "module": module})
        is_noticed[name] = UserFunction(module.convert).identity != before
        sent.append(packed(module.convert))
    assert is_noticed == dict.fromkeys(LIMITS, True)
    assert dict(zip(LIMITS, on_a_worker(*sent), strict=True)) == dict.fromkeys(LIMITS, 7)


def test_data_that_a_module_reads_on_import_counts_and_its_place_and_the_time_do_not(load, tmp_path):
    code = (
        "import pathlib, time\nHERE = pathlib.Path(__file__).parent\nPATH = HERE / 'words.txt'\nSTART = time.time()\n"
    )
    code += "WORDS = set(PATH.read_text().split())\ndef convert(row): return START and PATH and row['n'] in WORDS"
    identities = []
    for words in ("a b", "b a", "a c"):
        (tmp_path / "words.txt").write_text(words)
        function = UserFunction(load("reading", code).convert)
        identities.append(function.identity)
    assert (len(set(identities[:2])), len(set(identities))) == (1, 2)
    assert str(tmp_path) not in repr(function._settings)


def test_a_model_that_a_module_sets_up_on_import_stays_behind(load):
    code = "import threading\nMODEL = None\ndef setup(model):\n global MODEL\n MODEL = model\nsetup(threading.Lock())\n"
    assert on_a_worker(load("loaded", code + "def convert(row): return MODEL.locked()").convert) == [False]


def test_each_change_makes_another_function(load):
    module = load("stateful", STATEFUL)
    functions = [module.convert, *(partial(module.convert, times=n) for n in (2, 2.0, {1}, [1])), module.made_for(2)]
    identities = [UserFunction(function).identity for function in [*functions, module.made_for(3)]]
    module.configure(2)
    identities.append(UserFunction(module.convert).identity)
    identities.append(UserFunction(load("stateful", STATEFUL.replace("* times", "* times * 2")).convert).identity)
    assert len(set(identities)) == len(identities)


def test_a_function_inside_a_librarys_object_is_known_by_its_source_too(load):
    import numpy as np

    helpers = (load("helper", f"def scale(n): return {factor} * n") for factor in (2, 3))
    assert len({UserFunction(partial(map, np.vectorize(helper.scale))).identity for helper in helpers}) == 2


def test_a_function_is_the_same_as_its_name(load):
    with function_given(f"{load('stateful', STATEFUL).__name__}:convert") as named:
        assert UserFunction(named).identity == UserFunction(sys.modules["stateful"].convert).identity


@pytest.mark.parametrize(("edit", "has_run"), [(("* times", "+ times"), False), (("os.getpid()\nS", "0\nS"), True)])
def test_a_module_that_was_edited_since_its_import_is_refused_until_it_is_reloaded(load, tmp_path, edit, has_run):
    module = load("stateful", STATEFUL)
    job = partial(shardmill.records, write_rows(tmp_path / "a.jsonl", [{"n": 1}]), map="stateful:convert", **HERE)
    if has_run:
        job(out=tmp_path / "first")
    (tmp_path / "stateful.py").write_text(STATEFUL.replace(*edit))
    with pytest.raises(UsageError, match=r"stateful.py has changed since it was imported.*reload\(stateful\)"):
        job(out=tmp_path / "out")
    importlib.reload(module)
    assert list(Records(job(out=tmp_path / "out").path)) != [{"n": 1, "is_its_own_import": True}]


def test_a_notebooks_function_may_cache_its_model(tmp_path):
    cell = "import functools, threading\n@functools.cache\ndef model(): return threading.Lock()\n"
    cell += "def convert(row): return {'n': model().locked() + N}"
    exec(cell, notebook := {"__name__": "__main__", "N": 7})
    before = UserFunction(notebook["convert"]).identity
    notebook["convert"]({})
    assert UserFunction(notebook["convert"]).identity == before
    assert on_a_worker(notebook["convert"]) == [{"n": 7}]


def test_a_module_that_is_registered_with_cloudpickle_goes_by_value(load):
    module = load("configured", "class C: n = 1\ndef convert(row): return {'n': C.n}")
    cloudpickle.register_pickle_by_value(module)
    try:
        before, module.C.n = UserFunction(module.convert).identity, 2
        assert UserFunction(module.convert).identity != before
        assert on_a_worker(module.convert) == [{"n": 2}]
    finally:
        cloudpickle.unregister_pickle_by_value(module)


def test_a_module_that_cannot_be_imported_on_a_worker_says_what_it_lacks(load, tmp_path):
    (words := tmp_path / "stop-words.txt").touch()
    sent = packed(load("reading", f"open({str(words)!r}).close()\ndef convert(row): return row").convert)
    words.unlink()
    code = "import pickle, sys; pickle.load(sys.stdin.buffer)"
    failed = subprocess.run([sys.executable, "-c", code], input=sent, capture_output=True)
    assert b"MachineError: Importing the map function failed on" in failed.stderr


class TestADatasetWithTheEarlierKindOfHash:
    @pytest.fixture(params=["tokenize", "records"])
    def job(self, request, tiny, tmp_path):
        options = {"tokenizer": tiny, "val_ratio": 0} if request.param == "tokenize" else {}

        def run(inputs=tmp_path / "in", case=str.upper, score=1, **more):
            def convert(row):
                return {"text": case(row["text"]), "score": score} if options else {"text": case(row["text"]) * score}

            keep = "score" if options else ()
            return getattr(shardmill, request.param)(
                inputs, map=convert, keep=keep, out=tmp_path / "out", **options, **more, **HERE
            )

        def as_release_2_stored_it(manifest):
            manifest["request"] = manifest["command"]["map"] = "0" * 64

        write_texts(tmp_path / "in/a.jsonl", ["rye", "oats"])
        run(case=lambda text: text.upper())  # the same rows, under other hashes of the sources too
        resign(tmp_path / "out/manifest.json", as_release_2_stored_it)
        return run

    def test_repeating_its_command_checks_it_once(self, job, tmp_path):
        before = shardmill.info(tmp_path / "out").fingerprint
        summary = job()
        assert (summary.fingerprint, "The content is the same as before." in summary.remarks) == (before, True)
        assert job().status == "unchanged"

    @pytest.mark.parametrize("change", [{"case": str.title}, {"score": 2}])
    def test_another_function_does_not_replace_it(self, job, tmp_path, change):
        before = (tmp_path / "out/manifest.json").read_bytes()
        with pytest.raises(DataError, match="gave other content, so it was left as it is"):
            job(**change)
        assert (tmp_path / "out/manifest.json").read_bytes() == before

    def test_an_append_adds_only_the_new_files(self, job, tmp_path):
        assert job(append=True).status == "unchanged"
        shutil.copy(tmp_path / "in/a.jsonl", tmp_path / "in/copy.jsonl")
        write_texts(tmp_path / "in/b.jsonl", ["spelt"])
        assert job(append=True).ledger["written"] == 3
