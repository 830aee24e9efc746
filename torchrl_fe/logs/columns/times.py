"""Turns a column of numbers, dates or times of day into a clock."""

import re
from typing import TYPE_CHECKING

import numpy as np

from torchrl_fe.logs.columns import cells
from torchrl_fe.logs.formats.text_layout import MISSING, is_number
from torchrl_fe.logs.table import LogTable

if TYPE_CHECKING:
    import pandas as pd

_ISO_DATE = re.compile(r"\d{4}[-/]\d\d[-/]\d\d")
_MOMENT = re.compile(
    r"^(?P<date>.*?)[\s,T_]*"
    r"(?:(?<![\d:])(?P<first>\d+):(?P<second>[0-5]\d)(?::(?P<third>[0-5]\d))?(?P<fraction>[.,]\d+)?"
    r"\s*(?:(?P<half>[ap])\.?m\.?)?\s*(?:Z|UTC|GMT)?)?$",
    re.IGNORECASE,
)
# With a space in place of any punctuation. Every one that fits all the dates is a possible reading.
_DATE_FORMATS = (
    *("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%y %m %d"),
    *("%d %b %Y", "%d %B %Y", "%d %b %y", "%b %d %Y", "%B %d %Y"),
)
_MINUTE = 60
_HOUR = 3600
_DAY = 86_400
_HALF_DAY = 12
# The years 2000 to 2099, as a spreadsheet counts days.
_FIRST_SERIAL = 36_526
_LAST_SERIAL = 73_050
_SERIALS_COMPARED = 100
# In seconds: what is lost when such a date is saved with eight decimals.
_SERIAL_ROUNDING = 0.002
# A step with no more decimals than this is meant in the clock's own unit.
_ROUND_DECIMALS = 4


def read_times(table: LogTable, name: str) -> np.ndarray:
    """`[n]` numbers, with NaN for empty cells. Dates and times of day count in seconds."""
    column = cells.single(table, name, cells.matrix(table, name))
    if not holds_moments(column):
        values = cells.numbers(table, [name])[:, 0]
        if values.dtype.kind in "iu":  # nanoseconds since 1970 have more digits than a float
            values = values - values.min()
        if _are_serial_dates(values[:_SERIALS_COMPARED]):
            remedy = "these look like a spreadsheet's dates; save them as dates, or subtract the first to count days"
            raise table.cell_error(name, 0, remedy)
        return values.astype(float)
    texts = _texts(column)
    readings = readings_in_seconds(column)
    remedy = "a time must be a number, or written as 2024-01-31 12:00:00.5, 31.01.2024 12:00 or 12:00:00.5"
    cells.refuse(table, name, np.isnan(readings[0]) & (texts != "").to_numpy(), remedy)
    for other in readings[1:]:
        if not np.array_equal(other, readings[0], equal_nan=True):
            row = int(np.nanargmax(abs(other - readings[0]) > 0))
            has_date = _MOMENT.match(texts[row])["date"]  # type: ignore[index]
            doubt = (
                "the day or the month may come first; write dates as 2024-01-31"
                if has_date
                else "it may be hours and minutes or minutes and seconds; write all three, as in 00:01:30"
            )
            raise table.cell_error(name, row, doubt)
    return readings[0]


def holds_moments(column: np.ndarray) -> bool:
    """Whether the first cell that is filled looks like a date or a time of day."""
    if column.dtype.kind in "biuf":
        return False
    filled = (text for cell in column if (text := str(cell).strip()).casefold() not in MISSING)
    first = next(filled, "")
    return not is_number(first) and re.search(r"\d:\d\d|\d[-/. ]\w+[-/. ]\d|\d, \d{4}", first) is not None


def readings_in_seconds(column: np.ndarray) -> list[np.ndarray]:
    """Each way to read the moments that fits the most cells, from the earliest, with NaN where it does not."""
    import pandas as pd

    texts = _texts(column)
    if _ISO_DATE.match(next(filter(None, texts), "")):
        moments = pd.to_datetime(texts.str.replace(",", "."), format="ISO8601", utc=True, errors="coerce")
        if 2 * moments.notna().sum() > (texts != "").sum():
            return [(moments - moments.min()).dt.total_seconds().to_numpy()]
    parts = texts.str.extract(_MOMENT).fillna("")
    fractions = _numbers(parts["fraction"].str.replace(",", "."), default=0)
    readings = [day + time for day in _days(parts["date"]) for time in _times_of_day(parts)]
    readings = [np.where(texts == "", np.nan, reading) for reading in readings]
    if (parts["date"] == "").all():
        readings = [_past_midnight(reading) for reading in readings]
    fewest = min(np.isnan(reading).sum() for reading in readings)
    # Fractions come last, since a float has no room for them beside the seconds since 1970.
    return [
        reading - np.nanmin(reading, initial=np.inf) + fractions
        for reading in readings
        if np.isnan(reading).sum() == fewest
    ]


def _past_midnight(seconds: np.ndarray) -> np.ndarray:
    """A time of day that goes from late to early has passed into the next day, and the other way round."""
    strides = np.nan_to_num(np.diff(seconds, prepend=np.nan))
    wraps = -np.sign(strides) * (abs(strides) > _DAY - 2 * _HOUR) * (abs(strides) < _DAY)
    fewer, more = sorted([(strides > 0).sum(), (strides < 0).sum()])
    is_in_order = more > 4 * fewer
    return seconds + _DAY * wraps.cumsum() if is_in_order else seconds


def _are_serial_dates(values: np.ndarray) -> bool:
    """Days since 1900 give themselves away by odd steps that are whole numbers of seconds."""
    steps = abs(np.diff(values.astype(float)))
    steps = steps[steps > 0]
    if len(steps) == 0 or not _FIRST_SERIAL < values[0] < _LAST_SERIAL:
        return False
    are_seconds = np.isclose(steps * _DAY, (steps * _DAY).round().clip(1), rtol=0, atol=_SERIAL_ROUNDING)
    are_round = np.isclose(steps, steps.round(_ROUND_DECIMALS), rtol=0, atol=_SERIAL_ROUNDING / _DAY)
    return bool(2 * (are_seconds & ~are_round).sum() > len(steps))


def _texts(column: np.ndarray) -> "pd.Series[str]":
    import pandas as pd

    texts = pd.Series(column, dtype=object).fillna("").astype(str).str.strip()
    return texts.mask(texts.str.lower().isin(MISSING), "")


def _numbers(texts: "pd.Series[str]", default: float) -> np.ndarray:
    return texts.mask(texts == "", str(default)).to_numpy(float)


def _days(dates: "pd.Series[str]") -> list[np.ndarray]:
    """The seconds from 1970 to each date, in every format."""
    import pandas as pd

    codes, distinct = pd.factorize(dates)
    if 2 * (dates == "").sum() > len(dates):
        return [np.where(dates == "", 0, np.nan)]
    spaced = distinct.str.replace(r"[-/.,\s]+", " ", regex=True).str.strip()
    days = (pd.to_datetime(spaced, format=form, errors="coerce") for form in _DATE_FORMATS)
    return [(each - pd.Timestamp(0)).total_seconds().to_numpy()[codes] for each in days]


def _times_of_day(parts: "pd.DataFrame") -> list[np.ndarray]:
    """The whole seconds since midnight. A stopwatch writes 05:10 for another time than a clock does."""
    first = _numbers(parts["first"], default=0)
    second = _numbers(parts["second"], default=0)
    third = _numbers(parts["third"], default=0)
    half = parts["half"].str.lower()
    hours = np.where(half == "", first, first % _HALF_DAY + _HALF_DAY * (half == "p"))
    on_a_clock = hours * _HOUR + second * _MINUTE + third
    is_pair = (parts["third"] == "") & (parts["date"] == "") & (half == "") & (parts["first"] != "")
    on_a_stopwatch = np.where(is_pair, first * _MINUTE + second, on_a_clock)
    # Only a stopwatch shows fractions after two fields.
    if (is_pair & (parts["fraction"] != "")).any():
        return [on_a_stopwatch]
    return [on_a_clock, on_a_stopwatch] if is_pair.any() else [on_a_clock]
