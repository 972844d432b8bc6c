"""The same veRL job on TransferQueue and, under `streamq run`, on streamq."""

import json
import pickle
import subprocess
import sys
from types import SimpleNamespace

import pytest

from streamq.compat import switch, transfer_queue
from streamq.errors import UsageError
from tests.support import ROOT, assert_same

DROP_IN = "streamq.compat.transfer_queue"
# 5 prompts by 4 rollouts do not fill mini-batches of 3 prompts, so veRL pads each batch with 4 rows.
OPTIONS = {"mode": "colocate_async", "steps": 3, "prompts": 5, "rollouts": 4, "mini_batch": 3, "longest": 2048}
OPTIONS |= {"multimodal": True, "resume": True}


@pytest.fixture(scope="module")
def runs(cluster, ray, tmp_path_factory):
    """The jobs share the cluster, which was running before either began. This process drives TransferQueue's."""
    from tests.verl import job

    report, log = (tmp_path_factory.mktemp("job") / name for name in ("report", "log"))
    options = json.dumps(OPTIONS | {"no_polling": True, "restart": {"memory": "1MiB"}})
    command = [sys.executable, "-m", "streamq", "run", "--", sys.executable, "-m", "tests.verl.job", options, report]
    with (
        log.open("w") as output,
        subprocess.Popen(command, env=cluster, cwd=ROOT, stdout=output, stderr=output) as ours,
    ):
        try:
            theirs = job.main(SimpleNamespace(**OPTIONS, no_polling=False, restart=None))
            assert ours.wait() == 0, log.read_text()[-6000:]
        finally:
            ours.kill()
    return {"ours": pickle.loads(report.read_bytes()), "theirs": theirs}


def rows(step):
    """By key. The padding copies whichever row came first, so only what veRL sets in it is compared."""
    padding = ["containers", "input_ids", "position_ids", "routed_experts", "old_log_probs", "advantages"]
    keyed = {}
    for row in step["rows"]:
        if row["uid"].startswith("pad"):
            keyed["pad", row["session_id"]] = {name: row[name] for name in padding}
        else:
            keyed[row["uid"], row["session_id"]] = row
    return dict(sorted(keyed.items()))


def metrics(step):
    untimed = ("critic/", "actor/", "response", "prompt_length/", "num_turns/", "training/")
    return {name: value for name, value in step["metrics"].items() if name.startswith(untimed)}


@pytest.mark.parametrize(("run", "numbers"), [("fresh", [1, 2, 3]), ("resumed", [2, 3])])
def test_every_step_trains_on_the_same_tensors(runs, run, numbers):
    ours, theirs = runs["ours"][run], runs["theirs"][run]
    assert [step["step"] for step in ours] == [step["step"] for step in theirs] == numbers
    for our, their in zip(ours, theirs, strict=True):
        assert len(rows(our)) == 24 and any(row["advantages"].any() for row in our["rows"])
        assert {"pixel_values" in row["multi_modal_inputs"] for row in our["rows"]} == {True, False}
        assert_same(rows(our), rows(their))
        assert our["loss"] == pytest.approx(their["loss"])
        assert metrics(our) == pytest.approx(metrics(their), rel=1e-3, abs=1e-4) and len(metrics(our)) > 30


def test_a_resumed_run_that_spills_repeats_the_first(runs):
    fresh, resumed = runs["ours"]["fresh"][1:], runs["ours"]["resumed"]
    assert resumed[-1]["spill"] > 1 << 20
    for first, again in zip(fresh, resumed, strict=True):
        for name in ("input_ids", "position_ids", "multi_modal_inputs", "advantages"):
            assert_same(
                [row.get(name) for row in rows(again).values()], [row.get(name) for row in rows(first).values()]
            )


def test_position_ids_of_equal_lengths_break_only_on_transfer_queue(runs):
    assert {row["position_ids"].shape for row in runs["ours"]["fresh"][1]["rows"]} == {(4, 128)}
    assert [step["position_faults"] for step in runs["ours"]["fresh"]] == [0, 0, 0]
    assert [step["position_faults"] for step in runs["theirs"]["fresh"]] == [0, 2, 0]


@pytest.mark.parametrize(
    ("name", "module", "buffer"), [("ours", DROP_IN, "streamq"), ("theirs", "transfer_queue", "verl")]
)
def test_a_job_is_wholly_on_one_system(runs, name, module, buffer):
    step = runs[name]["fresh"][0]
    assert [served_by for calls in step["calls"].values() for _, served_by in calls] == [module] * 4
    assert step["buffer"].startswith(buffer)


def test_a_switched_driver_of_a_job_that_is_not_switched_cannot_start(ray, monkeypatch):
    monkeypatch.setattr(switch, "is_active", lambda: True)
    with pytest.raises(UsageError, match="started without the switch"):
        transfer_queue.init()
