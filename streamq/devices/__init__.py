"""One interface over `torch.npu` and `torch.cuda`. Nothing outside this package names a vendor."""

from streamq.devices.device import (
    Device,
    DeviceFailed,
    DeviceFull,
    DeviceLate,
    Event,
    Stream,
    list_devices,
    open_device,
)
from streamq.devices.ipc import Handle, SharedBlock, export_block, import_block
from streamq.devices.pinning import PAGE_BYTES, Staging, host_view, register_host, unregister_host
from streamq.devices.vendors import cards_in_use

__all__ = [
    "PAGE_BYTES",
    "Device",
    "DeviceFailed",
    "DeviceFull",
    "DeviceLate",
    "Event",
    "Handle",
    "SharedBlock",
    "Staging",
    "Stream",
    "cards_in_use",
    "export_block",
    "host_view",
    "import_block",
    "list_devices",
    "open_device",
    "register_host",
    "unregister_host",
]
