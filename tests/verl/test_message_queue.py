"""The adapter beside the `MessageQueue` of veRL's `fully_async_policy`."""

import inspect
import random
import sys
from unittest import mock

from streamq.compat import switch
from streamq.compat import transfer_queue as tq
from streamq.integrations.verl import message_queue as ours

CALLS = ["put_sample"] * 6 + ["get_sample", "get_sample_sync", "get_queue_size", "get_queue_size_sync"]
CALLS += ["get_statistics", "get_statistics_sync", "put_validate", "get_validate_sync", "clear_queue"]


async def test_random_calls_have_the_same_results(cluster, shared_address):
    from verl.experimental.fully_async_policy import message_queue as theirs

    def methods(module):
        found = inspect.getmembers(module.MessageQueueClient, inspect.isfunction)
        return {
            n: (inspect.iscoroutinefunction(f), list(inspect.signature(f).parameters)) for n, f in found if n[0] != "_"
        }

    assert methods(ours) == methods(theirs)
    config = {"transfer_queue": {"backend": {"StreamQ": {"address": shared_address}}}}
    client = ours.MessageQueueClient(ours.MessageQueue.remote(config, 3))
    queue = theirs.MessageQueue.__ray_actor_class__(config, 3)  # what its client's calls reach
    try:
        for number, name in enumerate([*random.Random(0).choices(CALLS, k=200), "shutdown", *["get_sample"] * 4]):
            if name.startswith("get_sample") and queue.running and not queue.queue:
                continue
            arguments = [[b"%d" % number, None, {"n": number}][number % 3]] * name.startswith("put")
            result = getattr(client, name)(*arguments)
            result = await result if inspect.isawaitable(result) else result
            assert result == await getattr(queue, name.removesuffix("_sync"))(*arguments), name
    finally:
        tq.close()


def test_the_switch_puts_it_in_the_place_of_verls(cluster, monkeypatch):
    import verl.experimental.fully_async_policy as package

    name = f"{package.__name__}.message_queue"
    replaced = switch.environment(["python"], {}, message_queue=True)["STREAMQ_SWITCH"].split(",")
    monkeypatch.setattr(sys, "meta_path", [switch._Replacer(replaced), *sys.meta_path])
    with mock.patch.dict(sys.modules), mock.patch.dict(vars(package)):
        sys.modules.pop(name, None)
        from verl.experimental.fully_async_policy.message_queue import MessageQueue, MessageQueueClient

    assert (MessageQueue, MessageQueueClient) == (ours.MessageQueue, ours.MessageQueueClient)
