"""Control messages. They carry keys, tags, lengths and locations; payload only in `Commit.unit`.

A request with an `id` gets one answer with that id.
"""

import msgspec

from streamq.protocol.messages.base import *
from streamq.protocol.messages.consumers import *
from streamq.protocol.messages.framing import *
from streamq.protocol.messages.places import *
from streamq.protocol.messages.pools import *
from streamq.protocol.messages.reads import *
from streamq.protocol.messages.session import *
from streamq.protocol.messages.streams import *
from streamq.protocol.messages.tables import *
from streamq.protocol.messages.watches import *
from streamq.protocol.messages.writes import *

Request = (
    Attach | Reserve | TakeSlab | Withdraw | GiveBack | Commit | WhyFull | Get | Release | Delete | Finish | Stats
    | Ping | Bye | Consume | Want | Take | Settle | WhyWaiting
    | Advance | Follow | Pace | ListTags | ListDrops | Confirm | Use | Reject
    | Describe | ListLoose | Alarm | Dismiss | ListAbandoned
    | ListStreams | DeleteStream | Scan
    | ClearUnlinked | Inspect
    | Locate | Survey | Claim | Unclaim
    | Suspect | Unreachable | Checkpoint | Restore | Resume
    | HostOnly | OfferPool | Evacuate | CopiedOut | SendRanges
)  # fmt: skip
Notice = (
    Welcome | Reply | Failure | Plan | Lost | Undeliverable | End | Revoke | Recall | CopyOut | Vacated | SendRanges
    | Stalled | StreamDeleted | Part | Declared
)  # fmt: skip

_requests: msgspec.msgpack.Decoder[Request] = msgspec.msgpack.Decoder(Request)
_notices: msgspec.msgpack.Decoder[Notice] = msgspec.msgpack.Decoder(Notice)


def request_deframer() -> Deframer[Request]:
    return Deframer(_requests, MESSAGE_BYTES_MAX)


def notice_deframer() -> Deframer[Notice]:
    return Deframer(_notices, 1 << 32)
