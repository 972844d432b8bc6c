"""The helpers of TransferQueue that other programs use. Those for its sockets and its encoding are left out."""
