"""Writes a workbook's number or date as Excel shows it in English. openpyxl gives only the value and its format.

calamine gives no more, and `ssf` does not work with current Babel releases.
"""

import calendar
import re
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from itertools import pairwise

_LITERAL = r'"[^"]*"|\\.|[_*].|\[[^\]]*\]'
_SECTION = re.compile(rf"(?:^|;)((?:{_LITERAL}|[^;])*)")
_NUMBER_PART = re.compile(rf"{_LITERAL}|general|@|e[+-]0+|.", re.IGNORECASE | re.DOTALL)
_DATE_PART = re.compile(rf"{_LITERAL}|am/pm|y+|m+|d+|h+|s+|\.0+|.", re.IGNORECASE | re.DOTALL)
_EXACT = Context(prec=400, rounding=ROUND_HALF_UP)
# Excel shows these two in the reader's regional format, which the file does not record.
_REGIONAL = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd h:mm"}
_DAY_ZERO = datetime(1899, 12, 31)


def format_cell(value: float | date | time | timedelta | None, code: str) -> str:
    """Returns a cell's value as text. `code` is its number format, such as `#,##0.00`."""
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if code == "General" and isinstance(value, date | time):  # Strict Open XML stores a date as a date
        return str(value).removesuffix(" 00:00:00")
    sections = _SECTION.findall(_REGIONAL.get(code, code))  # for positive numbers, negative numbers and zero
    if isinstance(value, date | time | timedelta):
        return _format_date(value, sections[0])
    is_fraction = "/" in re.sub(_LITERAL, "", code)
    is_conditional = re.search(r"\[[<>=]", code)
    if is_fraction or is_conditional:  # neither is supported
        return _format_general(value)
    if value < 0 and len(sections) > 1:
        return _format_number(-value, sections[1])
    section = sections[2] if value == 0 and len(sections) > 2 else sections[0]
    text = _format_number(abs(value), section)
    return f"-{text}" if value < 0 and re.search("[1-9]", text) else text


def _format_general(value: float) -> str:
    """Returns the 15 digits that Excel's formula bar shows. The cell's digits depend on the column's width."""
    digits = f"{value:.15g}"
    if value and not 1e-9 <= abs(value) < 1e21:
        return digits.upper()
    return f"{Decimal(digits):f}"


def _literal(part: str) -> str:
    """Returns the text that a literal part of a format shows."""
    if part.startswith("[$"):  # a currency with its locale, as in [$€-407]
        return part[2:-1].partition("-")[0]
    if part.startswith("["):  # a colour
        return ""
    if len(part) == 1:
        return part
    if part.startswith('"'):
        return part[1:-1]
    if part.startswith("\\"):
        return part[1:]
    if part.startswith(("_", "*")):  # padding
        return ""
    return part


def _format_number(value: float, section: str) -> str:
    """Formats a number that is not negative, by writing its digits into the section's placeholders."""
    parts = _NUMBER_PART.findall(section)
    texts = [_format_general(value) if part.lower() in ("general", "@") else _literal(part) for part in parts]
    placeholders = [index for index, part in enumerate(parts) if part in ("0", "#", "?")]
    if not placeholders:
        return "".join(texts).strip()
    point = parts.index(".") if "." in parts else len(parts)
    whole = [index for index in placeholders if index < point]
    decimals = [index for index in placeholders if index > point]
    commas = [index for index, part in enumerate(parts) if part == "," and index > placeholders[0]]
    # A comma after the digits divides by 1,000. Any other comma groups the digits.
    scaling_commas = [index for index in commas if index > placeholders[-1] or index == point - 1]

    number = Decimal(f"{value:.15g}").scaleb(2 * parts.count("%") - 3 * len(scaling_commas))
    for index, part in enumerate(parts):
        if re.fullmatch("e[+-]0+", part, re.IGNORECASE):
            rounded = Context(len(decimals) + 1, ROUND_HALF_UP).plus(number)
            exponent = rounded.adjusted() if number else 0
            number = number.scaleb(-exponent)
            texts[index] = f"E{exponent:+0{len(part) - 1}}"
    number = _EXACT.quantize(number, Decimal(1).scaleb(-len(decimals)))
    digits, _, fraction = f"{number:f}".partition(".")
    digits = digits.lstrip("0").zfill([parts[index] for index in whole].count("0"))
    fraction = fraction.rstrip("0").ljust([parts[index] for index in decimals].count("0"), "0")

    for index in (*placeholders, *commas):
        texts[index] = ""
    for index, digit in zip(decimals, fraction, strict=False):
        texts[index] = digit
    if len(commas) > len(scaling_commas):
        digits = re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", digits)
    for index in reversed(whole[1:]):  # text may stand between the digits, as in 000-0000
        texts[index] = digits[-1:]
        digits = digits[:-1]
    first = whole[0] if whole else point
    texts[first] = digits + texts[first]
    return "".join(texts).strip()


def _as_datetime(value: date | time | timedelta) -> datetime:
    if isinstance(value, timedelta):
        return _DAY_ZERO + value
    if isinstance(value, time):
        return datetime.combine(_DAY_ZERO, value)
    if isinstance(value, datetime):
        return value
    return datetime.combine(value, time())


def _minute_indices(codes: list[str]) -> set[int]:
    """Returns the indices at which `m` would mean minutes: after the hours, or before the seconds."""
    indices = [index for index, code in enumerate(codes) if re.fullmatch(r"\[?[ymdhs]+\]?", code)]
    minutes = set()
    for earlier, later in pairwise(indices):
        if codes[earlier].lstrip("[").startswith("h"):
            minutes.add(later)
        if codes[later].lstrip("[").startswith("s"):
            minutes.add(earlier)
    return minutes


def _format_date(value: date | time | timedelta, section: str) -> str:
    moment = _as_datetime(value)
    parts = _DATE_PART.findall(section)
    codes = [part.lower() for part in parts]
    if not any(code.startswith(".0") for code in codes):
        moment += timedelta(microseconds=500_000)  # Excel rounds to the second
    seconds = int((moment - _DAY_ZERO).total_seconds())
    minute_indices = _minute_indices(codes)
    hour = (moment.hour + 11) % 12 + 1 if "am/pm" in codes else moment.hour
    numbers = {"m": moment.month, "d": moment.day, "h": hour, "s": moment.second}
    elapsed = {"h": seconds // 3600, "m": seconds // 60, "s": seconds}
    names = {"m": calendar.month_name[moment.month], "d": calendar.day_name[moment.weekday()]}

    def format_part(index: int, code: str) -> str:
        letter = code[0]
        if re.fullmatch(r"\[[hms]+\]", code):
            return f"{elapsed[code[1]]:0{len(code) - 2}}"
        if letter in names and len(code) > 2:
            length = {3: 3, 5: 1}.get(len(code))  # mmm is "Mar", mmmmm is "M", and mmmm is the whole name
            return names[letter][:length]
        if letter in numbers:
            is_minute = letter == "m" and index in minute_indices
            number = moment.minute if is_minute else numbers[letter]
            return f"{number:0{min(len(code), 2)}}"
        if letter == "y":
            year = str(moment.year)
            return year[-2:] if len(code) <= 2 else year
        if code.startswith(".0"):
            return f".{moment.microsecond:06}"[: len(code)]
        if code == "am/pm":
            return "PM" if moment.hour >= 12 else "AM"
        return _literal(parts[index])

    return "".join(format_part(index, code) for index, code in enumerate(codes)).strip()
