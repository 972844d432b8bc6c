"""Token ids as text, by the `tokenizers` library."""

from __future__ import annotations

import os
import re
from typing import Any

import numpy as np
import torch

from streamq.columnar import need
from streamq.errors import UsageError

_NOT_TOKENS = re.compile(r"mask|position|length|_lens?$|grid|shape|expert|index|indices|type_ids", re.IGNORECASE)


class Decoder:
    """Without a name, it decodes nothing."""

    def __init__(self, name: str | None) -> None:
        self._tokenizer: Any = None
        if name is None:
            return
        need("tokenizers", "--tokenizer", "tokenizers")
        from tokenizers import Tokenizer

        try:
            if os.path.exists(path := os.path.expanduser(name)):
                file = os.path.join(path, "tokenizer.json") if os.path.isdir(path) else path
                loaded = Tokenizer.from_file(file)
            else:
                loaded = Tokenizer.from_pretrained(name)
            self._tokenizer = loaded.compile() if hasattr(loaded, "compile") else loaded  # from release 1.0 on
        except Exception as error:  # noqa: BLE001 - the library raises plain exceptions
            raise UsageError(
                f"cannot load the tokenizer {name!r}: give a folder that has tokenizer.json, or a model's name on the "
                f"Hugging Face hub ({error!s:.200})"
            ) from None

    def text(self, field: str, value: Any, most: int | None = None) -> str | None:
        """None unless it is a row of integers in a field that may be tokens. An id that is no token shows as <id>."""
        if self._tokenizer is None or _NOT_TOKENS.search(field):
            return None
        if isinstance(value, torch.Tensor | np.ndarray) and value.ndim == 1:
            value = value[:most].tolist()
        if not isinstance(value, list | tuple) or set(map(type, ids := value[:most])) != {int}:
            return None
        pieces, start = [], 0
        for at, id in enumerate([*ids, -1]):
            if not 0 <= id < 1 << 32 or self._tokenizer.id_to_token(id) is None:
                pieces += [self._tokenizer.decode(ids[start:at], skip_special_tokens=False), f"<{id}>"]
                start = at + 1
        return "".join(pieces[:-1])
