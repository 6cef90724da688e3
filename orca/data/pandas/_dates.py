"""Reads a column of dates in the form of its first value, so no piece swaps day and month."""

from __future__ import annotations

import re
import warnings
from dataclasses import dataclass
from typing import Any

import pandas as pd
from pandas.tseries.api import guess_datetime_format

from learn.errors import DataError
from orca.data.pandas._shaping import Shaping


@dataclass(frozen=True)
class Dates:
    form: str | None
    dayfirst: bool
    dtype: Any = None

    @staticmethod
    def of(name: Any, first: str | None, shaping: Shaping) -> Dates:
        given = shaping.date_format
        form = given.get(name) if isinstance(given, dict) else given
        if first and not form:
            with warnings.catch_warnings(action="ignore"):
                is_iso = re.match(r"\d{4}-\d\d-\d\d", first)
                form = "ISO8601" if is_iso else guess_datetime_format(first, shaping.dayfirst)
        sample = Dates(form, shaping.dayfirst).parsed(pd.Series([first], name=name))
        return Dates(form, shaping.dayfirst, sample.dtype)

    def parsed(self, column: pd.Series) -> pd.Series:
        if self.dtype is not None and column.isna().all():
            return pd.Series(pd.NaT, column.index, self.dtype)
        try:
            dates = pd.to_datetime(column, format=self.form, dayfirst=self.dayfirst)
            if self.dtype is None or dates.dtype == self.dtype:
                return dates
            alike = dates.astype(self.dtype)
            if (alike != dates)[dates.notna()].any():
                raise ValueError("some are more precise than the first")
            return alike
        except (TypeError, ValueError) as error:
            cause = str(error).splitlines()[0].partition(". ")[0]
            raise DataError(
                f"Column {column.name!r} does not hold dates of one form: {cause}. Pass "
                "date_format, such as date_format='%d/%m/%Y', or convert the column after reading."
            ) from None
