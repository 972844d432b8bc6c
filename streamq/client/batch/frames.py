"""A batch as another library's table, with one row for each sample. Its values are copies."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from streamq.columnar import need, need_pyarrow, unused
from streamq.columnar.forms import Form, as_numpy, form_of


def to_arrow(own: Mapping[str, list[Any]], fields: Mapping[str, list[Any]]) -> Any:
    need_pyarrow("to_arrow()")
    import pyarrow as pa

    from streamq.columnar.arrays import encode

    fixed = {"key": Form("str"), "version": Form("int")}
    columns = {unused(name, fields): encode(v, fixed.get(name) or form_of(v))[0] for name, v in own.items()}
    return pa.table(columns | {name: encode(values, form_of(values))[0] for name, values in fields.items()})


def to_pandas(own: Mapping[str, list[Any]], fields: Mapping[str, list[Any]]) -> Any:
    need("pandas", "to_pandas()", "pandas")
    import pandas as pd

    columns = {unused(n, fields): pd.Series(v, dtype="Int64" if n == "version" else None) for n, v in own.items()}
    for name, values in fields.items():
        rows = np.fromiter(map(_for_pandas, values), object, len(values))
        columns[name] = pd.Series(rows.tolist() if all(v is None or np.isscalar(v) for v in rows) else rows)
    return pd.DataFrame(columns)


def _for_pandas(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return as_numpy(value).copy() if value.ndim else as_numpy(value)[()]
    return value
