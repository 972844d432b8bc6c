"""torch_npu's task queue: one for each card, through which all threads launch work on ordinary streams."""

import threading

ERROR = "The Inner error is reported as above. The process exits for this inner error"


class TaskQueue:
    """Its `state` goes through these, in order:

    running   work is launched
    failing   an op has failed to launch: what is queued behind it is discarded, and its events count as done
    failed    whichever thread queues next gets the error
    dead      work is dropped in silence, and its events are never done
    """

    def __init__(self):
        self.state = "running"
        self.told = None  # the thread that got the error

    def fail(self):
        self.state = "failing"

    def catch_up(self):
        """The queue's thread has reached the bad op, as it must have once a discarded event is seen to be done."""
        if self.state == "failing":
            self.state = "failed"

    def admit(self):
        """Whether a piece of work is launched."""
        if self.state == "failed":
            self.state, self.told = "dead", threading.current_thread()
            raise RuntimeError(ERROR)
        return self.state == "running"
