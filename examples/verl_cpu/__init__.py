"""Trains a tiny language model on a CPU with veRL 0.9.1's own `main_ppo`. `scripts/verl-demo` runs it.

The launcher is `__main__`, with `variants`, `prepare`, `job`, `nodes` and `results`. The other modules are loaded by
veRL, in the job's processes. Only `streamq run --` before the command decides which system carries the samples.
"""
