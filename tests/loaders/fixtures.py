import subprocess
import sys

import pytest

import shardmill
from tests.cluster.servers import free_port
from tests.helpers import HERE, ROOT, write_rows, write_texts

CHAT = [{"role": "user", "content": "wheat?"}, {"role": "assistant", "content": "flour"}]
TEMPLATE = (
    "\n{{ style | default('') }}{{ limits | default({}) | tojson }}{% for message in messages %}"
    "<|im_start|>{{ message.role }}:{{ message.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
)


@pytest.fixture(scope="session")
def tokens(tmp_path_factory, tiny, texts):
    """300 documents in about 15 shards."""
    folder = tmp_path_factory.mktemp("tokens")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("shardmill.jobs.inputs.units.unit_bytes", lambda total: 3000)
        source = write_texts(folder / "a.jsonl", texts)
        return shardmill.tokenize(source, tokenizer=tiny, out=folder / "set", val_ratio=0, **HERE).path


@pytest.fixture(scope="session")
def examples(tmp_path_factory, tiny, texts):
    folder = tmp_path_factory.mktemp("examples")
    source = write_rows(folder / "a.jsonl", [{"prompt": text, "completion": text[::-1][:30]} for text in texts])
    return shardmill.sft(source, tokenizer=tiny, out=folder / "set", max_length=200, val_ratio=0, **HERE).path


@pytest.fixture(scope="session")
def chats(tmp_path_factory, tiny):
    """One chat, rendered in three ways with a tokenizer that has no template of its own."""
    folder = tmp_path_factory.mktemp("chats")
    source, arguments = (
        write_rows(folder / "a.jsonl", [{"messages": CHAT}]),
        {"style": "it's %} 🙂\n", "limits": {"a": {"b": None}}},
    )

    def build(name, template, **options):
        (folder / f"{name}.jinja").write_text(template)
        settings = {"tokenizer": tiny, "chat_template": folder / f"{name}.jinja", "max_length": 99, "val_ratio": 0}
        return shardmill.sft(source, out=folder / name, **settings, **options, **HERE).path

    return {
        "plain": build("plain", TEMPLATE),
        "other": build("other", TEMPLATE.replace(":", " says ")),
        "with arguments": build("with arguments", TEMPLATE, template_arg=arguments),
    }


@pytest.fixture(scope="session")
def versions(tmp_path_factory, tiny):
    from tests.loaders.growing import build_versions

    return build_versions(tmp_path_factory.mktemp("versions"), tiny)


@pytest.fixture
def on_ranks():
    """Runs a module's `main` on several ranks, on the loopback interface alone."""

    def run(count, module, *arguments):
        command = [sys.executable, "-m", "tests.loaders.launching", count, free_port(), module, *arguments]
        subprocess.run(list(map(str, command)), cwd=ROOT, check=True, timeout=240)

    return run


@pytest.fixture
def as_rank():
    """Makes this process a rank of PyTorch's own stand-in for a process group, which needs no other process."""
    import torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def leave():
        if dist.is_initialized():
            dist.destroy_process_group()

    def join(rank, size):
        leave()
        dist.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())

    yield join
    leave()
