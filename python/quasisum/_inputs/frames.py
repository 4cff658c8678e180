"""Conversion between NumPy arrays and the columns of pandas, polars and Arrow frames."""

import numbers
from collections.abc import Mapping
from decimal import Decimal
from functools import cache
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

from quasisum._utils import validation
from quasisum._utils.formatting import format_names, format_number_label
from quasisum._utils.imports import import_optional
from quasisum._utils.validation import FloatArray

if TYPE_CHECKING:
    import narwhals

type Frame = narwhals.DataFrame[Any]
type Series = narwhals.Series[Any]

_MATRIX_DTYPE_NAMES = ("float64", "float32", "int64", "int32", "double", "float")
# The last column level of sktime's predict_interval, and its name in flat columns.
INTERVAL_SIDES = {"lower": "lo", "upper": "hi"}


def is_frame(data: object) -> bool:
    return hasattr(type(data), "columns")


def count_column_levels(native: Any) -> int:
    """Return the number of levels of a pandas frame's columns, or 1 for any other frame."""
    return int(getattr(getattr(native, "keys", tuple)(), "nlevels", 1))


@cache
def import_narwhals() -> Any:
    return import_optional("narwhals", extra="frames")


def wrap_frame(native: Any) -> Frame:
    """Return an eager narwhals frame. Columns with several levels get flat names."""
    nw = import_narwhals()
    if nw.dependencies.is_polars_lazyframe(native):
        native = native.collect()
    elif nw.dependencies.is_pandas_dataframe(native) and count_column_levels(native) > 1:
        native = native.set_axis(list(map(_flatten_column_name, native.columns)), axis=1)
    frame = nw.from_native(native, eager_only=True, pass_through=True)
    if not isinstance(frame, nw.DataFrame):
        type_name = f"{type(native).__module__.partition('.')[0]}.{type(native).__name__}"
        raise TypeError(
            f"expected a pandas, polars or Arrow frame, got {type_name.removeprefix('builtins.')}"
        )
    return cast("Frame", frame)


def wrap_series(series: Any) -> Series:
    wrapped: Series = import_narwhals().from_native(series, series_only=True)
    return wrapped


def unwrap_frame(frame: Frame, like: Any) -> Any:
    is_lazy = import_narwhals().dependencies.is_polars_lazyframe(like)
    return (frame.lazy() if is_lazy else frame).to_native()


def build_frame(columns: Mapping[str, NDArray[Any]], backend: str) -> Any:
    converted = {name: _convert_text_array(values) for name, values in columns.items()}
    return import_narwhals().from_dict(converted, backend=backend).to_native()


def create_series(name: str, values: NDArray[Any], like: Frame) -> Series:
    nw = import_narwhals()
    series: Series = nw.new_series(name, _convert_text_array(values), backend=like.implementation)
    return series


def get_column(frame: Frame, name: str, parameter: str) -> Series:
    """Return the decoded column. `parameter` names its purpose in the error message."""
    if name not in frame.columns:
        raise ValueError(
            f"no column {name!r} ({parameter}); the frame has {format_names(frame.columns)}"
        )
    return decode_series(frame.get_column(name))


def decode_series(series: Series) -> Series:
    """Replace a storage type that lacks compute kernels by the plain type of its values."""
    native = series.to_native()
    if series.implementation.is_pyarrow():
        decoded = _decode_arrow_array(native)
    elif hasattr(native, "sparse"):
        decoded = native.sparse.to_dense()
    elif hasattr(native.dtype, "pyarrow_dtype"):
        array = native.array.__arrow_array__()
        plain = _decode_arrow_array(array)
        if plain is array:
            return series
        decoded = type(native)(type(native.array)(plain), index=native.index)
    else:
        return series
    return series if decoded is native else wrap_series(decoded).alias(series.name)


def decode_frame(frame: Frame) -> Frame:
    """Apply `decode_series` to each column, so that rows can be filtered and gathered."""
    decoded = [new for old in frame.iter_columns() if (new := decode_series(old)) is not old]
    return frame.with_columns(decoded) if decoded else frame


def to_float_array(series: Series) -> FloatArray:
    """Return the column with NaN where it is missing. float32 and float64 are not copied."""
    nw, series = import_narwhals(), decode_series(series)
    dtype = series.dtype
    if dtype in (nw.Float64, nw.Float32):
        return np.asarray(series.to_numpy())
    if series.null_count() == len(series):
        return np.full(len(series), np.nan)
    if dtype in (nw.Boolean, nw.Int128, nw.UInt128):
        return np.asarray(series.cast(nw.Float64).to_numpy())
    if dtype == nw.String or dtype.is_temporal() or dtype.is_nested():
        raise TypeError(f"column {series.name!r} must hold numbers, got {dtype}")
    values = np.asarray(series.to_numpy())
    # Nulls arrive as None or NA, or from an Arrow dictionary as an arbitrary value.
    if series.null_count():
        values = np.where(_get_null_mask(series), np.nan, values)
    return validation.as_real_array(f"column {series.name!r}", values).astype(np.float64)


def has_only_numeric_columns(native: Any) -> bool:
    """Return whether `to_matrix` applies, which is faster than converting each column."""
    if import_narwhals().dependencies.is_pyarrow_table(native):
        dtypes = native.schema.types
    elif hasattr(native, "to_numpy") and hasattr(native, "dtypes"):
        dtypes = native.dtypes if count_column_levels(native) == 1 else ()
    else:
        return False
    return len(dtypes) > 0 and all(str(d).lower() in _MATRIX_DTYPE_NAMES for d in set(dtypes))


def to_matrix(native: Any) -> NDArray[Any]:
    """Return a numeric frame as an array of shape (rows, columns), NaN where it is missing."""
    if import_narwhals().dependencies.is_pyarrow_table(native):
        return np.array([column.to_numpy() for column in native.columns]).T
    # Nullable pandas dtypes would otherwise be converted to objects.
    is_nullable = any(hasattr(dtype, "na_value") for dtype in set(native.dtypes))
    return np.asarray(native.to_numpy(float, na_value=np.nan) if is_nullable else native.to_numpy())


def is_numeric(series: Series) -> bool:
    """Return whether the column holds real numbers, in any dtype other than boolean.

    Categories of integers are labels, not numbers.
    """
    nw, dtype = import_narwhals(), series.dtype
    if dtype not in (nw.Object, nw.Unknown, nw.Categorical, nw.Enum):
        return dtype.is_numeric()
    number_type = (float if dtype in (nw.Categorical, nw.Enum) else numbers.Real) | Decimal

    def has_only_numbers(values: list[Any]) -> bool:
        types = set(map(type, values))
        return bool(types) and all(issubclass(t, number_type) and t is not bool for t in types)

    if not has_only_numbers(sample_valid_values(series, 1)):
        return False
    return dtype != nw.Object or has_only_numbers(series.drop_nulls().to_list())


def sample_valid_values(series: Series, count: int) -> list[Any]:
    """Return the first `count` non-null values, as Python objects."""
    values = decode_series(series.head(count)).drop_nulls()
    if len(values) < min(count, len(series)):
        values = decode_series(series).drop_nulls().head(count)
    return values.to_list()


def get_valid_mask(series: Series) -> NDArray[np.bool_]:
    """Return a mask of the entries that are neither null nor NaN."""
    if series.dtype.is_float():
        return ~np.isnan(to_float_array(series))
    return ~_get_null_mask(series)


def _get_null_mask(series: Series) -> NDArray[np.bool_]:
    return np.asarray(series.is_null().to_numpy(), dtype=bool)


def _decode_arrow_array(array: Any) -> Any:
    import pyarrow as pa

    if pa.types.is_run_end_encoded(array.type):
        import pyarrow.compute

        return _decode_arrow_array(pyarrow.compute.run_end_decode(array))
    if pa.types.is_dictionary(array.type) and pa.types.is_string_view(array.type.value_type):
        return array.cast(pa.dictionary(array.type.index_type, pa.large_string()))
    if pa.types.is_string_view(array.type):
        return array.cast(pa.large_string())
    if pa.types.is_decimal32(array.type) or pa.types.is_decimal64(array.type):
        return array.cast(pa.decimal128(array.type.precision, array.type.scale))
    return array


def _convert_text_array(values: NDArray[Any]) -> Any:
    """Return variable-width text as a list, which every backend reads as strings."""
    if values.dtype.kind != "T":
        return values
    return values.tolist() if len(values) else np.empty(0, str)


def _flatten_column_name(parts: tuple[Any, ...]) -> str:
    """Join the levels of a column name, writing sktime's levels as quantile suffixes."""
    *prefix, last = [part for part in parts if part != ""] or [""]
    if last in INTERVAL_SIDES and len(prefix) > 1 and isinstance(prefix[-1], float):
        suffix = f"-{INTERVAL_SIDES[last]}-{format_number_label(100 * prefix.pop())}"
    elif prefix and isinstance(last, float) and 0 < last < 1:
        suffix = f"_q{format_number_label(last)}"
    else:
        return "_".join(map(str, [*prefix, last]))
    return "_".join(map(str, prefix)) + suffix
