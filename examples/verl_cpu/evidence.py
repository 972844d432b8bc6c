"""For each variant: whether a run on streamq really used its feature, and the figures that show it."""

from typing import Any

from .results import Results


def _witnessed(run: Results, name: str) -> int:
    return max(seen[name] for seen in run.witnessed())


def _nodes(run: Results) -> list[dict[str, Any]]:
    """The stores' counters at the last checkpoint."""
    return list(run.witnessed()[-1]["stats"]["cluster"]["nodes"].values())


def ran_ahead(run: Results) -> tuple[bool, str]:
    prompts = _witnessed(run, "prompts_ahead")
    return prompts > 0, f"a checkpoint held {prompts} prompts that were started ahead of the trainer"


def trained_a_critic(run: Results) -> tuple[bool, str]:
    losses = run.series("critic/vf_loss")
    return any(losses), f"the value loss was {', '.join(f'{loss:.2g}' for loss in losses) or 'never computed'}"


def called_tools(run: Results) -> tuple[bool, str]:
    tokens, turns = _witnessed(run, "tool_tokens"), max(run.series("num_turns/max"))
    return tokens > 0, f"the store held {tokens} tokens of tools' answers, and a trajectory had up to {turns:g} turns"


def stored_pixels(run: Results) -> tuple[bool, str]:
    size = _witnessed(run, "pixel_bytes")
    return size > 0, f"{size:,} bytes of pixel_values were read back from the store"


def filtered_groups(run: Results) -> tuple[bool, str]:
    evicted, surplus = (
        sum(run.series(f"training/filter_groups/{name}_samples")) for name in ("evicted", "discarded_surplus")
    )
    return evicted > 0, f"{evicted:g} groups were filtered out, and {surplus:g} discarded as surplus"


def spilled(run: Results) -> tuple[bool, str]:
    written = sum(node["spill"]["written_bytes"] for node in _nodes(run))
    return written > 0, f"{written:,} bytes were spilled"


def used_both_nodes(run: Results) -> tuple[bool, str]:
    held = [node["memory"]["used_bytes"] for node in _nodes(run)]
    return sum(map(bool, held)) == 2, f"the stores held {held} bytes"
