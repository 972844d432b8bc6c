"""The demo's learning problem: crack a substitution cipher, given only a score for each guess."""

import random
from collections.abc import Sequence
from string import ascii_lowercase

import torch

WORDS = (
    "stream", "reward", "policy", "trainer", "rollout", "batch", "sample", "queue", "buffer", "weights", "gradient",
    "token", "memory", "engine", "lease", "field", "advantage", "trajectory", "zero", "copy", "index", "job",
)  # fmt: skip
_LETTERS = len(ascii_lowercase)
_CIPHER = torch.tensor(random.Random(0).sample(range(_LETTERS), _LETTERS))
_CLIP = 0.2


def encrypt(word: str) -> torch.Tensor:
    return _CIPHER[[ascii_lowercase.index(letter) for letter in word]]


def spell(tokens: torch.Tensor) -> str:
    return "".join(ascii_lowercase[token] for token in tokens.tolist())


def score(guess: torch.Tensor, word: str) -> float:
    """The share of letters that are right."""
    return sum(a == b for a, b in zip(spell(guess), word, strict=True)) / len(word)


def new_policy() -> torch.Tensor:
    """The whole model: for each cipher letter, the logits of the plain letter."""
    return torch.zeros(_LETTERS, _LETTERS, requires_grad=True)


def generate(policy: torch.Tensor, prompt: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """`count` guesses at one encrypted word, and their letters' log-probabilities."""
    log_probs = policy[prompt].log_softmax(-1)
    guesses = log_probs.exp().multinomial(count, replacement=True)
    return guesses.T, log_probs.gather(1, guesses).T


def group_advantages(rewards: torch.Tensor, groups: Sequence[str]) -> torch.Tensor:
    """How much better each guess is than the others at its word."""
    advantages = torch.empty_like(rewards)
    for group in set(groups):
        rows = torch.tensor([other == group for other in groups])
        advantages[rows] = (rewards[rows] - rewards[rows].mean()) / (rewards[rows].std() + 1e-2)
    return advantages


def grpo_loss(log_probs: torch.Tensor, old_log_probs: torch.Tensor, advantages: torch.Tensor) -> torch.Tensor:
    """The clipped policy-gradient loss; each argument has one element per letter."""
    ratio = (log_probs - old_log_probs).exp()
    return -torch.min(ratio * advantages, ratio.clamp(1 - _CLIP, 1 + _CLIP) * advantages).mean()
