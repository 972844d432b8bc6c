"""That the benchmarks run, check their results and report them. No test here looks at a time."""

import json
import re

import pytest

from streamq.bench import charts, data, heavy, report, runner, systems
from streamq.bench.data import ROUNDTRIP_BYTES
from streamq.bench.results import Figure, Settings
from tests import support


def test_a_run_shows_progress_writes_figures_and_draws_them(tmp_path):
    options = ["--quick", "--systems", "streamq", "--workloads", "roundtrip", "rollout", "--json", "run.json"]
    done = support.python(
        "-m", "streamq", "bench", *options, cwd=tmp_path, env={"STREAMQ_DATA_DIR": str(tmp_path / "d")}
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "streamq: roundtrip, 40 MB:" in done.stderr
    assert re.search(r"^\| roundtrip, ms +\| 32 KB +\|.* 40 MB +\|\n\|-+\|", done.stdout, re.M)
    assert "\x1b" not in done.stdout + done.stderr
    figures = json.loads((tmp_path / "run.json").read_text())["figures"]
    assert [figure["case"] for figure in figures if figure["system"] == "streamq"] == [
        *ROUNDTRIP_BYTES,
        "48 KB samples",
    ]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["roundtrip-throughput.png", "run.json"]


def test_systems_take_turns_at_a_sample_workload_and_streamq_tells_its_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(runner.signal, "signal", lambda *_: None)
    run = runner.run(["streamq", "copies"], ["lone"], Settings(True, str(tmp_path), None, None))
    assert not run.failures
    cases = [(systems.STREAMQ, "speed"), (systems.STREAMQ, "memory held"), (systems.COPIES, "speed")]
    assert [(figure.system, figure.case) for figure in run.figures] == cases
    assert 10 < run.figures[1].value < 150
    assert [path.name for path in charts.draw(run, tmp_path)] == ["samples.png"]


def test_images_are_equal_only_within_a_group_of_one_round():
    def images(workload, seed):
        return [sample["multi_modal_inputs"] for sample in heavy.Recipe(workload, 1, seed).samples()]

    def first_pixels(inputs):
        return [float(each["pixel_values"][0, 0]) for each in inputs]

    shared = images("vision", 0)
    assert len({each["pixel_values"].data_ptr() for each in shared}) == 32
    assert len(set(first_pixels(shared[:8]))) == 1
    assert len(set(first_pixels(shared) + first_pixels(images("vision", 1)))) == 8
    assert len(set(first_pixels(images("vision_distinct", 0)))) == 32
    data.check_rows({"image": shared[:1]}, {"image": shared[1:2]})
    shared[1]["pixel_values"][-1, -1] += 1
    with pytest.raises(data.WrongResult):
        data.check_rows({"image": shared[:1]}, {"image": shared[1:2]})


def test_an_absent_peer_is_left_out_with_the_reason():
    assert "no_such_peer" in runner.why_not(systems.System([], {}, ("json", "no_such_peer")), has_sandbox=True)
    assert "namespace" in runner.why_not(systems.System([], {}, ("json",)), has_sandbox=False)
    assert runner.why_not(systems.SYSTEMS["streamq"], has_sandbox=False) is None


def test_a_peer_counts_at_its_better_setting(tmp_path):
    run = runner.new_run(Settings(True, str(tmp_path), None, None))
    times = {systems.STREAMQ: 1.0, systems.TRANSFER_QUEUE: 20.0, systems.TRANSFER_QUEUE_SHARDED: 11.0}
    run.figures = [Figure.of("roundtrip", system, "1 MB", "ms", [ms]) for system, ms in times.items()]
    assert [(target.measured, target.met) for target in report.targets(run.figures)] == [(11.0, False)]
    assert [path.read_bytes()[:4] for path in charts.draw(run, tmp_path)] == [b"\x89PNG"] * 2


def test_stale_bytes_and_missing_samples_are_wrong_results():
    table = data.Table(samples=2, fields=2, width=4)
    stale = {name: column.clone() for name, column in table.columns.items()}
    table.check(stale)
    table.advance()
    with pytest.raises(data.WrongResult, match="row 0 of field 'f0'"):
        table.check(stale)
    samples = data.trajectories(3, seed=0)
    with pytest.raises(data.WrongResult, match="missing"):
        data.check_batches(samples, [data.by_field(samples[:2])])
