"""The partial-rollout example, run as its users run it."""

from tests import support


def test_a_response_is_finished_by_the_next_version():
    done = support.python(support.ROOT / "examples/partial_rollout.py")
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines() == [
        *(f"p0-1 grew by {list(range(at, at + 4))} at version {at // 12}" for at in range(0, 20, 4)),
        f"p0-0 has tokens {list(range(8))} of versions {[0] * 8}",
        f"p0-1 has tokens {list(range(20))} of versions {[0] * 12 + [1] * 8}",
    ]
