"""SGLang describes its buffers to a back end by their addresses."""

import torch


def view_rows(address: int, size: int, row_bytes: int, device: torch.device) -> torch.Tensor:
    """As `[row, byte]`. The memory stays SGLang's, which keeps it until the process ends."""
    storage = torch._C._construct_storage_from_data_pointer(address, device, size)
    rows = torch.empty(0, dtype=torch.uint8, device=device)
    return rows.set_(storage, 0, (size // row_bytes, row_bytes))
