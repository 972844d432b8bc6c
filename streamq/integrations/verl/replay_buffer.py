"""veRL's replay buffers, woken by the engine. They read what has changed, and leave every decision to veRL's code.

trainer.v1.sampler.custom_sampler.path=pkg://streamq.integrations.verl.replay_buffer
trainer.v1.sampler.custom_sampler.name=ReplayBuffer
"""

from __future__ import annotations

import contextlib
from typing import Any

from verl.trainer.ppo.v1 import replay_buffer as verl

from streamq import TagChanges
from streamq.compat import switch
from streamq.compat.transfer_queue.kv import shown
from streamq.compat.transfer_queue.lifecycle import attached
from streamq.deadlines import Deadline
from streamq.errors import Timeout, UsageError
from streamq.inner.tables import Tables

__all__ = ["ReplayBuffer", "ReplayBufferAsync"]
_IN_FLIGHT = ("pending", "running")


class ReplayBuffer(verl.ReplayBuffer):  # type: ignore[misc]
    """For any `trainer_mode`: with an asynchronous one, calling this class gives a `ReplayBufferAsync`."""

    def __new__(cls, trainer_mode: str = "sync", *args: Any, **options: Any) -> Any:
        return super().__new__(ReplayBufferAsync if cls is ReplayBuffer and trainer_mode != "sync" else cls)

    def __init__(self, trainer_mode: str, *args: Any, **options: Any) -> None:
        if verl.tq.__name__ != switch.DROP_IN:
            raise UsageError("this replay buffer reads streamq, and veRL is on TransferQueue: use `streamq run`")
        trainer = getattr(options.get("refill_fn"), "__self__", None)
        super().__init__(trainer_mode, *args, **_withheld_options(trainer, trainer_mode) | options)
        self._cursors: dict[str, str] = {}

    def _sync_metadata_from_transfer_queue(self) -> None:
        async def read(tables: Tables) -> dict[str, TagChanges]:
            names = dict.fromkeys([*await tables.names(), *self._cursors])
            return {name: await tables.list_tags(name, self._cursors.get(name)) for name in names}

        attachment = attached()
        for partition_id, changes in attachment.bridge.call(read(attachment.tables)).items():
            self._apply(partition_id, changes)

    def _wait_for_next_poll(self, partition_id: str, last_debug_time: float) -> float:
        """Until a group ends or something is removed, which are the changes that can alter a decision."""
        attachment, report = attached(), Deadline(max(verl.VERL_REPLAY_BUFFER_DEBUG_INTERVAL_SECONDS, 1))
        with contextlib.suppress(Timeout):
            while left := report.left_s:
                waiting = attachment.tables.wait_tags(partition_id, self._cursors.get(partition_id), left)
                if self._apply(partition_id, attachment.bridge.call(waiting)):
                    break
        # veRL's method sleeps, then logs. The interval is put back: `separate_async` counts a longer wait as idle.
        interval: float = self.poll_interval
        self.poll_interval: float = 0
        try:
            return super()._wait_for_next_poll(partition_id, last_debug_time)  # type: ignore[no-any-return]
        finally:
            self.poll_interval = interval

    def _apply(self, partition_id: str, changes: TagChanges) -> bool:
        """Bring veRL's view of a partition up to date. Returns whether to look at it again."""
        trajectories, steps = self.partitions[partition_id], self.prompt_global_steps[partition_id]
        prompts = {
            status: getattr(self, f"{status}_keys")[partition_id] for status in (*_IN_FLIGHT, "finished", "failure")
        }

        def forget_prompt(key: str) -> bool:
            for keys in prompts.values():
                keys.discard(key)
            return steps.pop(key, None) is not None

        for view in (trajectories, steps, *prompts.values()) if changes.whole else ():
            view.clear()
        for key in changes.removed:
            if trajectories.pop(key, None) is None:
                forget_prompt(key)
        news = changes.whole or bool(changes.removed)
        for key, tags in shown(changes.tags).items():
            was_prompt = key in steps and forget_prompt(key)
            if not tags.get("is_prompt", False):
                trajectories[key], news = tags, news or was_prompt
                continue
            if tags["status"] not in prompts:
                raise ValueError(f"prompt {key!r} has the unknown status {tags['status']!r}")
            trajectories.pop(key, None)
            steps[key] = tags["global_steps"]
            prompts[tags["status"]].add(key)
            news = news or tags["status"] not in _IN_FLIGHT
        self._cursors[partition_id] = changes.cursor
        return news


class ReplayBufferAsync(ReplayBuffer, verl.ReplayBufferAsync):  # type: ignore[misc]
    pass


def _withheld_options(trainer: Any, trainer_mode: str) -> dict[str, Any]:
    """What veRL gives its own replay buffers and not a custom one. Without them, DAPO filtering would be off."""
    if not hasattr(trainer, "_resolve_filter_groups_metric"):
        return {}
    config, metric = trainer.config, trainer._resolve_filter_groups_metric()
    refills = bool(config.trainer.v1.sampler.get("sync_refill_failed_groups"))
    options = {"filter_groups_metric": metric, "sync_refill_failed_groups": refills}
    if trainer_mode == "sync":
        options["train_batch_size"] = batch_size = config.data.train_batch_size
        options["gen_batch_size"] = 1 if metric or refills else config.data.get("gen_batch_size") or batch_size
        if metric:
            options["max_inflight_gen_batches"] = config.algorithm.filter_groups.get("max_inflight_gen_batches", 1)
    return options
