"""`streamq run` puts this folder first on the path, so that `import transfer_queue` gives the drop-in."""

import sys

from streamq.compat import switch, transfer_queue

sys.modules[__name__] = transfer_queue
switch.activate()
