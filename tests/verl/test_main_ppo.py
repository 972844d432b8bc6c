"""veRL's own `main_ppo` trains a real model, by the example in examples/verl_cpu. No test depends on which samples an
asynchronous step happens to get."""

import shutil

import pytest

from examples.verl_cpu.results import REWARD, Results, differences, training_metrics
from streamq.compat.switch import DROP_IN
from tests.support import ROOT, python

_PATIENCE_S = 3000  # it only ends a test that has failed
pytestmark = pytest.mark.timeout(2 * _PATIENCE_S)
ASYNC = ["colocate_async", "images", "spill", "trainer.val_before_train=False", "trainer.test_freq=-1"]
ASYNC += ["trainer.save_freq=2", "actor_rollout_ref.actor.ppo_mini_batch_size=5"]  # so veRL pads 64 rows to 80
# With transformers 5, veRL's Qwen2-VL fails on a micro-batch that has no image, so none may be all padding.
ASYNC += [f"actor_rollout_ref.{name}_micro_batch_size_per_gpu=40" for name in ("actor.ppo", "rollout.log_prob")]


@pytest.fixture(scope="module")
def demo(environment, tmp_path_factory):
    """Runs the example. It gives the finished process, and the folder that it made, if any."""

    def run(*arguments):
        output = tmp_path_factory.mktemp("it's a run, ")
        env = {"PYTHONPATH": f"{ROOT / 'examples'}:{environment['PYTHONPATH']}"}
        done = python("-m", "verl_cpu", "--output", output, *arguments, env=env, timeout=_PATIENCE_S)
        return done, next(output.iterdir(), None)

    return run


def succeeded(done, folder):
    logs = "".join(f"\n{log}:\n{log.read_text(errors='replace')[-5000:]}" for log in folder.glob("*/log.txt"))
    assert done.returncode == 0, done.stdout + done.stderr + logs
    return Results(folder / "streamq")


@pytest.fixture(scope="module")
def sync(demo):
    done, folder = demo("--compare")
    return succeeded(done, folder), Results(folder / "transferqueue"), done.stdout


@pytest.fixture(scope="module")
def colocated(demo):
    return succeeded(*demo(*ASYNC, "--steps", 3))


def test_the_reward_rises(sync):
    ours, _, printed = sync
    rewards = ours.series(REWARD)
    assert len(rewards) == 8 and rewards[0] < 0.1 and rewards[-1] > 0.2
    assert f"step  8  reward {rewards[-1]:.3f}" in printed and str(ours.log) in printed


def test_sync_gives_the_same_replies_and_metrics_on_both_systems(sync):
    ours, theirs, printed = sync
    assert [run.witnessed()[-1]["module"] for run in (ours, theirs)] == [DROP_IN, "transfer_queue"]
    assert ours.replies() == theirs.replies() and len(ours.replies()) == 8 * 64
    assert training_metrics(ours) == pytest.approx(training_metrics(theirs), rel=1e-6, abs=1e-6)
    assert len(training_metrics(ours)) > 500 and "Both systems gave the same 512 replies" in printed


@pytest.mark.parametrize(
    ("file", "old", "new", "reported"),
    [("metrics.jsonl", 'grad_norm":', 'grad_norm":-', "grad_norm"), ("rollouts/3.jsonl", "case", "ease", "replies")],
)
def test_the_comparison_reports_a_difference(sync, tmp_path, file, old, new, reported):
    changed = shutil.copytree(sync[0].folder, tmp_path / "copy") / file
    changed.write_text(changed.read_text().replace(old, new, 1))
    [difference] = differences(sync[0], Results(tmp_path / "copy"))
    assert reported in difference


def assert_trained_on_whole_groups(run, steps):
    assert list(run.metrics()) == steps and min(run.series("actor/grad_norm")) > 0
    prompts = [(step, prompt) for step, prompt, _, _ in run.replies() if "case" in prompt]  # the rest is padding
    assert sorted(step for step, _ in set(prompts)) == sorted(steps * 8)
    assert {prompts.count(each) for each in prompts} == {8}
    # The trainer agrees with the LLM server on each token's probability only if it has the same tokens and image.
    if steps[0] == 1:
        assert run.series("training/rollout_probs_diff_max")[0] < 1e-3


def test_colocate_async_trains_on_images_that_spill_with_streamqs_replay_buffer(colocated):
    assert_trained_on_whole_groups(colocated, [1, 2, 3])
    seen = colocated.witnessed()[-1]
    assert (seen["module"], seen["replay_buffer"]) == (DROP_IN, "streamq.integrations.verl.replay_buffer")
    assert seen["pixel_bytes"] > 64 * 75_000 and seen["stats"]["spill"]["written_bytes"] > 1 << 20


def test_a_resumed_run_takes_up_the_prompts_that_were_in_flight(demo, colocated):
    resumed = succeeded(*demo(*ASYNC, "--steps", 4, "--resume", colocated.folder / "checkpoints/global_step_2"))
    assert_trained_on_whole_groups(resumed, [3, 4])
    assert resumed.witnessed()[0]["prompts_restored"] == colocated.witnessed()[0]["prompts_ahead"] == 8
    before = {prompt for step, prompt, _, _ in colocated.replies() if step <= 2 and "case" in prompt}
    assert len(before | {prompt for _, prompt, _, _ in resumed.replies() if "case" in prompt}) == 4 * 8


@pytest.mark.thorough
def test_a_failure_shows_its_cause(demo):
    done, folder = demo("trainer.no_such_setting=1")
    assert done.returncode == 1 and "no_such_setting" in done.stderr and str(folder) in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["tols"], "choose from"), (["critic", "images"], "cannot be combined"), (["--resume", ROOT], "global_step_4")],
)
def test_bad_arguments_are_refused_at_once(demo, arguments, message):
    done, folder = demo(*arguments)
    assert (done.returncode, folder) == (2, None) and message in done.stderr
