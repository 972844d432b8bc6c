"""A strict stand-in for `torch.cuda` and `torch.npu`, on which device code runs unchanged on a CPU.

    with standin.install("npu") as runtime:     # in a child process, too
        ...
        assert runtime.counts["h2d"] == 1

Work runs as late as the rules allow: only when the host waits for it, or for something ordered after it. So a missing
event wait gives wrong bytes every time. Fresh memory holds `POISON`, written late on the stream that allocated it, as
by a kernel of its previous user. Leaving the `with` block raises if a rule was broken.

An NPU's ordinary streams go through `runtime.queues`, one for each card, which `fail()` breaks as an op that fails to
launch does. `runtime.hung` stops every stream, and `runtime.fault` is a kernel that died.

Not covered: `nn.Module.to`, nested tensors, and operations that change a shape in place.
"""

from tests.standin.patches import install
from tests.standin.runtime import POISON, Runtime

__all__ = ["POISON", "Runtime", "install"]
