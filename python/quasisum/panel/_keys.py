"""Factorization of a frame's key columns."""

from decimal import Decimal

import numpy as np

from quasisum._inputs import frames
from quasisum._inputs.frames import Series
from quasisum.panel._factorize import FactorizedColumn
from quasisum.panel._key_values import TEXT_DTYPE, build_key_array, format_key_values


def factorize_key(series: Series) -> FactorizedColumn:
    """Factorize a key column by value, so that each frame may have its own categories."""
    nw, series = frames.import_narwhals(), frames.decode_series(series)
    check_no_missing_keys(series)
    dtype = series.dtype
    if dtype.is_integer() and dtype not in (nw.UInt64, nw.Int128, nw.UInt128):
        return FactorizedColumn.factorize(np.asarray(series.to_numpy(), dtype=np.int64))
    if dtype in (nw.Date, nw.Datetime):
        ticks = np.asarray(series.dt.timestamp("us").to_numpy(), dtype=np.int64)
        column = FactorizedColumn.factorize(ticks)
        return FactorizedColumn(column.values.view("datetime64[us]"), column.codes)
    if series.implementation.is_pandas_like():
        indices, uniques = series.to_native().factorize()
        column = FactorizedColumn.factorize_values(build_key_array(uniques.tolist()))
        return FactorizedColumn(column.values, column.codes[indices])
    # Python integers and decimals cannot be converted back to the widest dtypes for the lookup.
    is_wide_number = dtype.is_numeric() and not dtype.is_float()
    series = series.cast(nw.String) if is_wide_number else series
    distinct = series.unique().to_list()
    values = build_key_array(list(map(Decimal, distinct)) if is_wide_number else distinct)
    column = FactorizedColumn.factorize_values(values)
    if column.count <= 1:
        return FactorizedColumn(column.values, np.zeros(len(series), np.int64))
    codes = series.replace_strict(distinct, column.codes.tolist(), return_dtype=nw.Int64)
    return FactorizedColumn(column.values, np.asarray(codes.to_numpy(), dtype=np.int64))


def factorize_nullable_key(series: Series) -> FactorizedColumn:
    """Factorize a key column as text, with "" for a missing value."""
    series = frames.decode_series(series)
    is_valid = frames.get_valid_mask(series)
    values, codes = np.array([], TEXT_DTYPE), np.zeros(len(series), np.int64)
    if is_valid.any():
        valid = factorize_key(series if is_valid.all() else series[np.flatnonzero(is_valid)])
        values = format_key_values(valid.values)
        codes[is_valid] = valid.codes
    if not is_valid.all():
        codes[~is_valid] = len(values)
        values = np.array([*values.tolist(), ""], TEXT_DTYPE)
    column = FactorizedColumn.factorize_values(values)
    return FactorizedColumn(column.values, column.codes[codes])


def check_no_missing_keys(series: Series) -> None:
    if series.null_count() or (series.dtype.is_float() and not frames.get_valid_mask(series).all()):
        row = np.argmin(frames.get_valid_mask(series))
        raise ValueError(
            f"column {series.name!r} is part of the key, but row {row} has no value; "
            "fill it in or drop the row"
        )
