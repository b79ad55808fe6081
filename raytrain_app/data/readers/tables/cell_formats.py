"""Writes a workbook's number or date as Excel shows it in English. openpyxl gives only the value and its format."""

import calendar
import re
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from typing import Any

_LITERAL = r'"[^"]*"|\\.|[_*].|\[[^\]]*\]'
_SECTION = re.compile(rf"(?:^|;)((?:{_LITERAL}|[^;])*)")
_NUMBER_PART = re.compile(rf"{_LITERAL}|general|@|e[+-]0+|.", re.IGNORECASE | re.DOTALL)
_DATE_PART = re.compile(rf"{_LITERAL}|am/pm|y+|m+|d+|h+|s+|\.0+|.", re.IGNORECASE | re.DOTALL)
_EXACT = Context(prec=400, rounding=ROUND_HALF_UP)
# Excel shows these two in the reader's regional format, which the file does not record.
_REGIONAL = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd h:mm"}


def shown(value: Any, code: str) -> str:
    if value is None or isinstance(value, bool):
        return "" if value is None else str(value).upper()
    sections = _SECTION.findall(_REGIONAL.get(code, code))
    if isinstance(value, date | time | timedelta):
        return _date(value, sections[0])
    if "/" in re.sub(_LITERAL, "", code) or re.search(r"\[[<>=]", code):  # fractions and conditions are not followed
        return _general(value)
    if value < 0 and len(sections) > 1:
        return _number(-value, sections[1])
    text = _number(abs(value), sections[2] if value == 0 and len(sections) > 2 else sections[0])
    return f"-{text}" if value < 0 and re.search("[1-9]", text) else text


def _general(value: float) -> str:
    """Returns the 15 digits that Excel keeps, as its formula bar does. The cell's own depend on the column's width."""
    return f"{value:.15g}".upper() if value and not 1e-9 <= abs(value) < 1e21 else f"{Decimal(f'{value:.15g}'):f}"


def _literal(part: str) -> str:
    if part.startswith("["):  # a colour, or a currency with its locale, as in [$€-407]
        return part[2:-1].partition("-")[0] if part.startswith("[$") else ""
    return {'"': part[1:-1], "\\": part[1:], "_": "", "*": ""}.get(part[0], part) if len(part) > 1 else part


def _number(value: float, section: str) -> str:
    parts = _NUMBER_PART.findall(section)
    places = [index for index, part in enumerate(parts) if part in ("0", "#", "?")]
    texts = [_general(value) if part.lower() in ("general", "@") else _literal(part) for part in parts]
    if not places:
        return "".join(texts).strip()
    point = parts.index(".") if "." in parts else len(parts)
    whole, decimals = [index for index in places if index < point], [index for index in places if index > point]
    commas = [index for index, part in enumerate(parts) if part == "," and index > places[0]]
    thousands = sum(index > places[-1] or index == point - 1 for index in commas)  # each such comma divides by 1,000
    number = Decimal(f"{value:.15g}").scaleb(2 * parts.count("%") - 3 * thousands)
    for index, part in enumerate(parts):
        if re.fullmatch("e[+-]0+", part, re.IGNORECASE):
            exponent = Context(len(decimals) + 1, ROUND_HALF_UP).plus(number).adjusted() if number else 0
            number, texts[index] = number.scaleb(-exponent), f"E{exponent:+0{len(part) - 1}}"
    digits, _, fraction = f"{_EXACT.quantize(number, Decimal(1).scaleb(-len(decimals))):f}".partition(".")
    digits = digits.lstrip("0").zfill(sum(parts[index] == "0" for index in whole))
    fraction = fraction.rstrip("0").ljust(sum(parts[index] == "0" for index in decimals), "0")
    for index in (*places, *commas):
        texts[index] = ""
    for index, digit in zip(decimals, fraction, strict=False):
        texts[index] = digit
    if len(commas) > thousands:
        digits = re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", digits)
    for index in reversed(whole[1:]):  # text may stand between the digits, as in 000-0000
        digits, texts[index] = digits[:-1], digits[-1:]
    first = whole[0] if whole else point
    texts[first] = digits + texts[first]
    return "".join(texts).strip()


def _date(value: date | time | timedelta, section: str) -> str:
    if isinstance(value, timedelta):
        moment = datetime(1899, 12, 31) + value
    elif isinstance(value, time):
        moment = datetime.combine(date(1899, 12, 31), value)
    else:
        moment = value if isinstance(value, datetime) else datetime.combine(value, time())
    parts = _DATE_PART.findall(section)
    codes = [part.lower() for part in parts]
    if not any(code.startswith(".0") for code in codes):
        moment += timedelta(microseconds=500_000)  # Excel rounds to the second
    seconds = int((moment - datetime(1899, 12, 31)).total_seconds())
    fields = [(index, code.strip("[]")[0]) for index, code in enumerate(codes) if re.fullmatch(r"\[?[ymdhs]+\]?", code)]
    letters = " " + "".join(letter for _, letter in fields) + " "
    minutes = {index for at, (index, _) in enumerate(fields) if letters[at] == "h" or letters[at + 2] == "s"}
    hour = (moment.hour + 11) % 12 + 1 if "am/pm" in codes else moment.hour
    numbers = {"m": moment.month, "d": moment.day, "h": hour, "s": moment.second}
    elapsed = {"h": seconds // 3600, "m": seconds // 60, "s": seconds}
    names = {"m": calendar.month_name[moment.month], "d": calendar.day_name[moment.weekday()]}

    def text(index: int, code: str) -> str:
        if re.fullmatch(r"\[[hms]+\]", code):
            return f"{elapsed[code[1]]:0{len(code) - 2}}"
        if code[0] in names and len(code) > 2:
            return names[code[0]][: {3: 3, 5: 1}.get(len(code))]
        if code[0] in numbers:
            return f"{moment.minute if code[0] == 'm' and index in minutes else numbers[code[0]]:0{min(len(code), 2)}}"
        if code[0] == "y":
            return str(moment.year)[-2 if len(code) <= 2 else 0 :]
        if code.startswith(".0"):
            return f".{moment.microsecond:06}"[: len(code)]
        return ("AM", "PM")[moment.hour >= 12] if code == "am/pm" else _literal(parts[index])

    return "".join(map(text, range(len(codes)), codes)).strip()
