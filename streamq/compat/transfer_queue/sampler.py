"""TransferQueue's own samplers. Here they only name a policy, which the engine carries out."""

from __future__ import annotations

from typing import Any

from streamq.compat.unoffered import BACKEND_HINT
from streamq.errors import UsageError


class BaseSampler:
    """So that a program which defines a sampler can be imported. `init` refuses to use that sampler."""

    def __init__(self) -> None:
        self._states: dict[Any, Any] = {}


class SequentialSampler(BaseSampler):
    """The oldest rows that are ready."""


class RankAwareSampler(BaseSampler):
    """Likewise, and callers with the same `dp_rank` and `batch_index` get the same rows."""


class GRPOGroupNSampler(BaseSampler):
    """Runs of `n_samples_per_prompt` rows that were created one after another. Callers with a `dp_rank` share them."""

    def __init__(self, n_samples_per_prompt: int = 1) -> None:
        super().__init__()
        if n_samples_per_prompt < 1:
            raise UsageError(f"n_samples_per_prompt must be 1 or more, not {n_samples_per_prompt}")
        self.n_samples_per_prompt = n_samples_per_prompt


_OFFERED = {kind.__name__: kind for kind in (SequentialSampler, RankAwareSampler, GRPOGroupNSampler)}


def policy_of(sampler: Any) -> dict[str, Any]:
    """The `Conventions` for a config's `controller.sampler`, which is a name, a class or an instance."""
    kind = (
        _OFFERED.get(sampler) if isinstance(sampler, str) else sampler if isinstance(sampler, type) else type(sampler)
    )
    if kind is None or kind not in _OFFERED.values():
        raise UsageError(
            f"streamq's drop-in for TransferQueue has the samplers {', '.join(_OFFERED)}, and not {sampler!r:.80}: "
            f"others stay with the storage backend. {BACKEND_HINT}"
        )
    return {"sampler": kind.__name__, "group": int(getattr(sampler, "n_samples_per_prompt", 1))}
