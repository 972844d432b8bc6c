"""A trainer sends its policy's weights from its card to the cards of several rollout workers, with no host copy.

    python examples/weights_p2p.py --trainer npu:0 --workers npu:1 npu:2 npu:3

The weights of one step are one sample, with one field per parameter. The trainer's `hbm=` budget keeps them on its
card. Each worker is a task of its own, so each sees every version, and a version is freed once all have loaded it.
"""

import argparse
import hashlib

import torch
from torch.multiprocessing import spawn

import streamq
from streamq.devices import list_devices


def make_policy(device: str, width: int) -> dict[str, torch.Tensor]:
    """What `model.state_dict()` would give."""
    shapes = {f"{layer}.{name}": (width,) * rank for layer in range(4) for name, rank in [("weight", 2), ("bias", 1)]}
    return {name: torch.randn(shape, dtype=torch.bfloat16, device=device) for name, shape in shapes.items()}


def digest(policy: dict[str, torch.Tensor]) -> str:
    """Only to show that the weights arrive intact: this does copy them to the host."""
    return hashlib.sha256(b"".join(p.cpu().view(torch.uint8).numpy().tobytes() for p in policy.values())).hexdigest()


def trainer(sq: streamq.sync.Client, args: argparse.Namespace) -> None:
    weights, policy = sq.stream("weights"), make_policy(args.trainer, args.width)
    for version in range(args.steps):
        for parameter in policy.values():
            parameter.add_(torch.randn_like(parameter), alpha=0.01)  # an optimiser's step
        weights.put(f"v{version}", policy, version=version, tags={"digest": digest(policy)})
    weights.finish()


def worker(rank: int, address: str, args: argparse.Namespace) -> None:
    device, task = args.workers[rank], f"worker-{rank}"
    policy = make_policy(device, args.width)
    with (
        streamq.sync.connect(address, paths=args.paths) as sq,
        sq.stream("weights").consume(list(policy), task=task, batch_size=1, device=device) as updates,
    ):
        for update in updates:
            for name, parameter in policy.items():
                parameter.copy_(update[name][0])
            if digest(policy) != update.tags[0]["digest"]:
                raise SystemExit(f"{task} got other weights than the trainer sent")
            path, reason, nbytes = max(update.paths, key=lambda choice: choice.nbytes)
            print(
                f"{task} on {device}: version {update.versions[0]}, {nbytes / 1e6:.1f} MB by {path} ({reason})\n",
                end="",
            )


def main() -> None:
    cards = [str(card) for card in list_devices()] or ["cpu"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trainer", default=cards[0], metavar="DEVICE")
    parser.add_argument("--workers", nargs="+", default=cards[1:] or cards * 2, metavar="DEVICE")
    parser.add_argument("--paths", nargs="+", help="the workers' drivers, such as `collective h2d` to do without IPC")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--width", type=int, default=1024)
    args = parser.parse_args()
    # The trainer's client stays open until the workers are done. Closing it would move the weights to host memory.
    with streamq.sync.start(memory="1GiB", hbm="256MiB") as sq:
        sq.stream("weights", tasks=[f"worker-{rank}" for rank in range(len(args.workers))])
        workers = spawn(worker, (sq.address, args), nprocs=len(args.workers), join=False, daemon=True)
        trainer(sq, args)
        while not workers.join():
            pass
        print(f"{sq.stats()['hbm']['demoted_bytes']} bytes were demoted to host memory.")


if __name__ == "__main__":
    main()
