"""`streamq ls`, `peek`, `export`, `import` and `rm`, and their page of the manual."""

import asyncio
import contextlib
import json
import os
import shlex
import signal
import uuid

import pyarrow.parquet as pq
import pytest
import torch
from click.testing import CliRunner
from tokenizers import Tokenizer, models

import streamq
from streamq.cli import main
from streamq.inner import linking
from streamq.inner.tables import Tables
from streamq.protocol import messages as p
from streamq.protocol.jobs import PUBLIC
from tests.operating.helpers import HOSTILE
from tests.operating.test_top import Terminal
from tests.support import eventually, serve
from tests.support.hosts import network
from tests.support.manual import block

EVIL = "".join(HOSTILE[:3])
WORDS = ["one", "plus", "two", "is", "three", "\x1b[2J"]


def run(*words, code=0, typed=None):
    result = CliRunner().invoke(main, list(map(str, words)), typed, catch_exceptions=False)
    assert result.exit_code == code and "\x1b" not in result.output, result.output
    return result.output


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """An engine on which one batch has been trained, one sample dropped, and one is still being written."""
    folder = tmp_path_factory.mktemp("job")
    Tokenizer(models.WordLevel({word: id for id, word in enumerate(WORDS)}, "one")).save(str(folder / "tokenizer.json"))
    with streamq.sync.start(memory="16MiB") as sq:
        stream = sq.stream("rollouts", tasks=["train"], keep_last=8, schema={"ids": torch.int32, "reward": torch.float})
        for n in range(8):
            fields = {"ids": [0, 1, 2, 3, 4 + n % 2, -100], "mask": [1, 0], "reward": n % 2 - 0.5, EVIL: EVIL}
            stream.put(f"p{6 + n // 4}-{n % 4}", fields, tags={"uid": f"p{6 + n // 4}", "step": n}, version=3)
        stream.append("slow", {"ids": [0, 1]}, version=3)
        stream.append("slow", {"ids": [2]}, version=4)
        with stream.consume(["ids", "reward"], task="train", batch_size=4, prefetch=0) as batches:
            next(batches).ack()
        stream.drop(["p7-0"], "all equal")
        sq.stream(EVIL).put("k", {"x": 1})
        sq.folder = folder
        yield sq


@pytest.fixture
def sq(job, monkeypatch):
    monkeypatch.setenv("STREAMQ_ADDRESS", job.address)
    monkeypatch.chdir(job.folder)
    return job


def test_peek(sq):
    before = sq.stats()["streams"]["rollouts"]["tasks"]["train"]
    table = run("peek", "rollouts", "--tag", "step=5", "--tag", "step=0", "--tokenizer", ".").splitlines()
    assert "holds 4 samples, and keeps 5 more" in table[0] and len(table) == 4
    assert all(part in table[2] for part in ("p6-0", "one plus two is three<-100>", "[1, 0]", "-0.5", "train: done"))
    assert "\\x1b[2J<-100>" in table[3] and "train: ready" in table[3]
    assert [line.split()[0] for line in run("peek", "rollouts", "-n2", "--newest").splitlines()[2:]] == ["p7-3", "slow"]
    one = run("peek", "rollouts", "slow", "--tokenizer", "tokenizer.json")
    wanted = (
        "lacks 'ids', 'reward'",
        "ids: int32[3]",
        "not sealed: 0:2 at version 3, 2:3 at version 4",
        "| one plus two",
    )
    assert all(part in one for part in (*wanted, "reward: not written")), one
    assert "task train: dropped as 'all equal'" in run("peek", "rollouts", "p7-0", "--full")
    bars = run("peek", "rollouts", "--histogram", "reward").splitlines()
    assert bars[0] == "reward: 8 samples, 1 without it"
    assert [bar.split()[:2] for bar in bars[2:]] == [["-0.5", "4"], ["0.5", "4"]]
    assert "max 7" in run("peek", "rollouts", "--histogram", "step")
    assert "the fields are 'ids'" in run("peek", "rollouts", "--histogram", "rewrad", code=1)
    assert "no key 'nobody'" in run("peek", "rollouts", "nobody", code=1)
    assert "'rollouts'" in run("peek", "rolouts", code=1) and "rolouts" not in sq.streams()
    after = sq.stats()["streams"]["rollouts"]["tasks"]["train"]
    assert all(after[count] == before[count] for count in ("held", "ready", "acked", "redelivered"))


def test_a_narrow_terminal_shows_the_reward_and_top_shows_one_stream(sq):
    with contextlib.ExitStack() as stack:
        shown = Terminal(stack, "peek", "rollouts", "--tokenizer", ".")
        shown.check_exit()
        rows = [line for line in shown.text().splitlines() if line.startswith("p7-")]
        assert len(rows) == 4 and all("0.5" in row and "one plus" in row for row in rows), shown.text()
    assert list(json.loads(run("stats", "--json", "--stream", "rollouts"))["streams"]) == ["rollouts"]


def test_a_checkpoint_is_looked_into_where_it_lies(sq, monkeypatch):
    with streamq.sync.start(memory="128MiB") as large:
        large.stream("big").put_many(["a", "b", "c"], {"x": torch.arange(3.0)[:, None].expand(3, 5 << 20)})
        large.stream("small").put("k", {"x": 1})
        large.checkpoint("saved")
    monkeypatch.setenv("STREAMQ_DATA_DIR", "data")
    assert "big" in run("ls", "saved") and not os.path.exists("data")
    assert "float32[5242880] 2.0" in run("peek", "big", "--checkpoint", "saved")
    run("rm", "big", "--checkpoint", "saved", typed="y\n")
    assert "big" not in run("ls", "saved") and "Every checksum matches" in run("inspect", "saved")
    assert "Exported 1 samples" in run("export", "small", "small.parquet", "--checkpoint", "saved")


async def test_a_partition_in_a_checkpoint_has_the_fields_that_it_links_to(client, tmp_path):
    tables = Tables(client, uuid.uuid4().hex, True, False)
    await tables.write(PUBLIC, ["p"], {"prompt": "what is one plus two"})
    await linking.link(tables, "train", ["a"], "p", ["prompt"])
    await tables.checkpoint(tmp_path)
    for table in "train", PUBLIC:
        await tables.drop(table)
    assert "one plus two" in await asyncio.to_thread(run, "peek", "train", "--checkpoint", tmp_path)


def test_the_manual(sq):
    async def in_a_notebook():
        names = await block("looking.md", "in a notebook").run()
        assert len(names["batch"]) == 9

    asyncio.run(in_a_notebook())
    look = block("looking.md", "--histogram").given({"Qwen/Qwen3-8B": "."})
    replay = block("looking.md", "streamq import").given({"rm rollouts": "rm replay"})
    lines = (look.code + block("looking.md", "export rollouts now").code + replay.code).splitlines()
    for line in lines[:-1]:
        run(*shlex.split(line)[1:])
    assert sq.stats()["streams"]["replay"]["state"] == "finished"
    assert sq.stream("replay").get(["p6-1"])["ids"][0].tolist() == [0, 1, 2, 3, 5, -100]
    for typed in "", "n\n":
        assert "with 9 samples" in run("rm", "replay", typed=typed, code=1) and "replay" in sq.streams()
    run(*shlex.split(lines[-1])[1:])
    assert "replay" not in sq.streams()


def _record(pipe, address, name, folder):
    main(["export", name, str(folder), "--follow", "--address", address], standalone_mode=False)


async def test_ctrl_c_ends_a_recording_in_good_order(spawn, client, stream, tmp_path):
    await stream.put("k", {"x": 1})
    recorder = spawn(_record, client.address, stream.name, tmp_path / "run")
    await eventually((tmp_path / "run").exists)
    os.kill(recorder.pid, signal.SIGINT)
    await recorder.recv()
    assert pq.read_table(tmp_path / "run")["key"].to_pylist() == ["k"]


def _beside_a_ray_job(_, host, file):
    """The socket and the streams have the names that a Ray job's drop-in gives them."""
    host.enter()
    os.environ.pop("STREAMQ_ADDRESS", None)
    with serve(address=f"ipc://@streamq-ray-{uuid.uuid4().hex[:16]}") as job, streamq.sync.connect(job.address) as sq:
        sq._portal.call(sq._twin._open(p.Attach(0, "transfer_queue/~1/train", keep=True, loose="dtypes")))
        for key, value in ("a", torch.ones(2)), ("b", torch.ones(2).half()), ("c", "text"):
            sq.stream("transfer_queue/~1/train").put(key, {"x": value})
        run("export", "train", file)
        run("import", "again", file)
        return run("peek", "train"), run("peek", "again")


async def test_a_ray_jobs_partition_is_found_by_its_id_and_its_rows_may_differ_in_type(spawn, tmp_path):
    with network(1) as (host,):
        for table in await spawn(_beside_a_ray_job, host, tmp_path / "train.parquet").recv():
            assert [line.split()[1] for line in table.splitlines()[2:]] == ["float32[2]", "float16[2]", "text"]
