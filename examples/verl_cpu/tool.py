"""The tool of the `tools` variant. veRL makes its schema from the docstring."""

import string

from verl.tools.function_tool import function_tool


@function_tool
def digits(count: int) -> str:
    """Say some digits.

    Args:
        count: How many.
    """
    return string.digits[:count]
