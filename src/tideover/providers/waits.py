"""How long a provider says to wait: in a header, in a field of its error, or in words."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from email.utils import parsedate_to_datetime
from itertools import islice
from zoneinfo import ZoneInfo

from tideover.budgets import DAY, HOUR, MILLISECOND, MINUTE, SECOND
from tideover.wires.payloads import Json, obj, objects

# A printed time of day is rounded, and may be read late. One this little past is today's, not tomorrow's.
_JUST_PAST = 10 * MINUTE
_LONGEST = 366 * DAY
# A provider's time with no zone is read where it comes soonest, so that the wait is never too long.
_EARLIEST_ZONE = timezone(timedelta(seconds=14 * HOUR))
_PACIFIC_WINTER = timezone(timedelta(seconds=-8 * HOUR))

_UNITS = {"ms": MILLISECOND, "mil": MILLISECOND, "s": SECOND, "m": MINUTE, "h": HOUR, "d": DAY}
_NUMBER = r"[0-9]{1,15}(?:\.[0-9]{1,20})?"
_PART = rf"({_NUMBER}) ?(ms|milliseconds?|(?:sec(?:ond)?|min(?:ute)?|hour|hr|day)s?|[smhd])(?![a-z])"
_DURATION = rf"(?:{_PART}(?:,? (?:and )?)?)+"
_ISO_DURATION = rf"P(?=T?[0-9])(?:{_NUMBER}D)?(?:T(?:{_NUMBER}[HMS]){{1,3}})?"
_AGAIN = (
    r"(?:again|retry(?:ing)?(?: \w+ request)?|resets?|available|refresh(?:e[sd])?|renews?|regain access|continue"
    r"|come back|lifted|resumes?)"
)
_WAIT = rf"(?:{_AGAIN}[ -](?:in|after)|wait(?: for| another)?|(?:limited|blocked|cool(?:ing)? ?down) for)"
_ALONE = r"(?=\.?(?:$|\s*[^\w\s.:-]|\s*\n)|\.\s)"  # no unit follows
_WAITS_IN_WORDS = (
    rf"\b{_WAIT}:? (?:about |approximately |at least )?[~*]{{0,2}}({_DURATION}|{_ISO_DURATION}\b)",
    rf"\b{_AGAIN} ({_DURATION}) ?later",
    r"limit reached\|(\d{10})\b",
    # A field or a header that a gateway quotes.
    rf"\bretry[ _-]?(?:after|delay)\W{{1,9}}(?:seconds: )?({_NUMBER}s?|{_ISO_DURATION}){_ALONE}",
    rf"\b{_WAIT}:? ({_NUMBER}){_ALONE}(?!\s*[,/][0-9])",
)
_CJK_UNITS = {"秒": "s", "分": "m", "小时": "h", "時間": "h", "天": "d"}
_CJK_WAIT = rf"(?:{_NUMBER} ?(?:{'|'.join(_CJK_UNITS)})钟? ?){{1,4}}(?=之?[后後])"
_ANY_DATE = (
    r"(?<![\d.])(?<![a-z\d]-)(?:(?P<year>20\d\d)[-/.年년] ?(?P<month>\d\d?)[-/.月월] ?(?P<day>\d\d?)"
    r"|(?P<first>\d\d?)(?P<mark>[-/.])(?P<then>\d\d?)[-/.](?P<last>20\d\d))(?!\d)"
    r"(?:\D{1,12}?(?P<hour>\d\d?)[:h时時点시] ?(?P<minute>\d\d)(?::(?P<second>\d\d)(?:\.\d+)?)?"
    r" ?(?P<half>[ap]m\b)? ?\(?(?P<zone>(?:UTC|GMT)?[+-]\d\d?(?::?\d\d)?|Z\b|UTC|GMT)?)?"
)
_LONGEST_LIMIT = 32 * DAY  # a later date is about something else, such as the end of a model
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_TIME_IN_WORDS = (
    rf"\b(?:{_AGAIN}|until)(?: at| on| after)?:? "
    r"(?:(?P<iso>\d{4}-\d\d-\d\d)(?:T| at | )"
    rf"|(?P<month>{'|'.join(_MONTHS)})[a-z]* (?P<day>\d\d?)(?:st|nd|rd|th)?(?:, (?P<year>\d{{4}}))?(?:,| at)? )?"
    r"(?P<hour>\d\d?)(?=:\d\d|\s?[ap]m)(?::(?P<minute>\d\d))?(?::(?P<second>\d\d)(?:\.\d+)?)?\s?(?P<half>[ap]m)?"
    r" ?\(?(?P<zone>(?:UTC|GMT)?[+-]\d\d?(?::?\d\d)?|Z\b|UTC|GMT|[a-z]+(?:/[\w+-]+){1,2})?"
)
# The name of a field that states a wait, in lower case and without its ``_`` and ``-``.
_FIELD = re.compile(
    "(?:x?ratelimit|quota)?(?:retry(?:after|delay|in|at)|resets?(?:after|delay|in|at|time)?|wait(?:time)?|cooldown)"
    "(?:s|secs?|seconds|(?P<milli>ms|millis|milliseconds))?"
)
_MAX_FIELDS = 100


def in_headers(headers: Mapping[str, str], now: float) -> float | None:
    """``Retry-After`` and its relatives. ``headers`` must find lower-case names."""
    for name in ("retry-after-ms", "x-ms-retry-after-ms"):
        if re.fullmatch(_NUMBER, written := headers.get(name, "").strip()):
            return float(written) * MILLISECOND
    names = ("retry-after", "x-retry-after", "x-ratelimit-retry-after")
    return _longest(_read(headers.get(name), now) for name in names)


def until_reset(headers: Mapping[str, str], now: float) -> float | None:
    """The time until every limit that the rate-limit headers show as spent is reset."""
    if not any("remaining" in name.lower() for name in headers):  # then a single reset can only be of the spent one
        return _read(headers.get("x-ratelimit-reset") or headers.get("ratelimit-reset"), now)
    resets = [
        headers.get(name.lower().replace("remaining", "reset"))
        for name, value in headers.items()
        if re.search("rate-?limit.*remaining", name.lower()) and value.strip() == "0"
    ]
    return _longest(_read(reset, now) for reset in resets)


def until_plan_reset(headers: Mapping[str, str], now: float) -> float | None:
    """The time until the spent limit of a Claude subscription is reset."""
    spent = headers.get("anthropic-ratelimit-unified-status") == "rejected"
    return _read(headers.get("anthropic-ratelimit-unified-reset"), now) if spent else None


def in_error(error: Json, words: str, now: float, zone: tzinfo | None = _EARLIEST_ZONE) -> float | None:
    """A wait in the error's fields, or else in its words. ``zone`` is for a time with none; ``None`` is local."""
    parts = [error, *(obj(error.get(name)) for name in ("details", "detail", "data")), *objects(error.get("details"))]
    parts += [obj(part.get("metadata")) for part in parts]
    parts += [obj(part.get("headers")) for part in parts]
    stated = _longest(_in_field(name, value, now) for part in parts for name, value in fields_in(part).items())
    return _in_words(words, now, zone) if stated is None else stated


def until_any_date(words: str, now: float) -> float | None:
    """The time until the soonest date in figures that lies ahead, in any language. Only a limit's words are read so."""
    found = []
    for match in islice(re.finditer(_ANY_DATE, words, re.IGNORECASE), _MAX_FIELDS):
        days = [match.group("year", "month", "day")] if match["year"] else [match.group("last", "then", "first")]
        if match["mark"] in ("/", "-"):  # the month may come first
            days.append(match.group("last", "first", "then"))
        zone, readings = _zone(match["zone"] or "") or _EARLIEST_ZONE, []
        for year, month, day in days:
            with suppress(ValueError):
                readings.append(_at(match, datetime(int(year), int(month), int(day), tzinfo=zone)).timestamp() - now)
        found.append(min(readings, default=0))
    return min((wait for wait in found if 0 < wait < _LONGEST_LIMIT), default=None)


def fields_in(part: Json) -> Json:
    """The fields of an object that state a wait."""
    return {name: value for name, value in islice(part.items(), _MAX_FIELDS) if _as_field(name)}


def until_pacific_midnight(now: float) -> float:
    """When Google's daily quotas are reset."""
    today = datetime.fromtimestamp(now, _zone("America/Los_Angeles") or _PACIFIC_WINTER)
    return (today.replace(hour=0, minute=0, second=0, microsecond=0) + timedelta(seconds=DAY)).timestamp() - now


def _as_field(name: str) -> re.Match[str] | None:
    return _FIELD.fullmatch(name[:_MAX_FIELDS].lower().replace("_", "").replace("-", ""))


def _in_field(name: str, value: object, now: float) -> float | None:
    if isinstance(value, dict):  # a protobuf Duration
        return _read(value.get("seconds"), now)
    in_milliseconds = (match := _as_field(name)) and match["milli"] and type(value) in (int, float, str)
    # A Unix time in milliseconds is known by its size.
    return _read(f"{value}ms" if in_milliseconds and not re.match("[0-9]{13}", str(value)) else value, now)


def _in_words(words: str, now: float, zone: tzinfo | None) -> float | None:
    in_figures = re.sub(r"\b(?:an?|one) (?=second|minute|hour)", "1 ", words, flags=re.IGNORECASE)
    for pattern in _WAITS_IN_WORDS:
        if match := re.search(pattern, in_figures, re.IGNORECASE):
            return _read(match[1], now)
    if match := re.search(_CJK_WAIT, words):
        return _read(re.sub("|".join(_CJK_UNITS), lambda unit: _CJK_UNITS[unit[0]], match[0].replace("钟", "")), now)
    if match := re.search(_TIME_IN_WORDS, words, re.IGNORECASE):
        with suppress(ValueError, OverflowError):
            return _until(_moment(match, now, _zone(match["zone"] or "") or zone), now)
    return None


def _moment(match: re.Match[str], now: float, zone: tzinfo | None) -> float:
    """The time that the words name. What they leave out is filled in so that it is the next such time."""
    day = datetime.fromtimestamp(now - _JUST_PAST, zone)
    if match["iso"]:
        day = datetime.fromisoformat(match["iso"]).replace(tzinfo=zone)
    elif match["month"]:
        month = _MONTHS.index(match["month"].lower()) + 1
        day = day.replace(int(match["year"] or day.year + (day.month - month > 6)), month, int(match["day"]))
    moment = _at(match, day)
    if moment < day and not (match["iso"] or match["month"]):
        moment += timedelta(seconds=DAY)
    return moment.timestamp()


def _at(match: re.Match[str], day: datetime) -> datetime:
    hour = int(match["hour"] or 0)
    if match["half"]:
        hour = hour % 12 + 12 * (match["half"].lower() == "pm")
    return day.replace(hour=hour, minute=int(match["minute"] or 0), second=int(match["second"] or 0), microsecond=0)


def _zone(name: str) -> tzinfo | None:
    if name.upper() in ("Z", "UTC", "GMT"):
        return UTC
    with suppress(LookupError, ValueError, OSError):
        if offset := re.search(r"^(?:UTC|GMT)?([+-])(\d\d?):?(\d\d)?$", name):
            size = timedelta(hours=int(offset[2]), minutes=int(offset[3] or 0))
            return timezone(size if offset[1] == "+" else -size)
        return ZoneInfo(name) if name else None
    return None


def _read(value: object, now: float) -> float | None:
    """A wait from seconds, a Unix time in seconds or milliseconds, a duration with units, or a date."""
    if type(value) not in (str, int, float):
        return None
    written = str(value)[:100].strip(" ,").removesuffix(" and")
    if re.fullmatch(_NUMBER, written):
        number = float(written)
        return min(number, _LONGEST) if number < 1e9 else _until(number if number < 1e12 else number * MILLISECOND, now)
    if re.fullmatch(_ISO_DURATION, written, re.IGNORECASE):
        written = re.sub("[PTpt]", "", written)
    if re.fullmatch(_DURATION, written.lower()):
        return min(sum(_parts(written.lower())), _LONGEST)
    for parse in (datetime.fromisoformat, parsedate_to_datetime):
        with suppress(ValueError, OverflowError):
            moment = parse(written)
            return _until(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp(), now)
    return None


def _parts(duration: str) -> Iterator[float]:
    for number, unit in re.findall(_PART, duration):
        yield float(number) * (_UNITS.get(unit[:3]) or _UNITS[unit[0]])


def _until(moment: float, now: float) -> float:
    return min(max(moment - now, 0), _LONGEST)


def _longest(waits: Iterator[float | None]) -> float | None:
    return max((wait for wait in waits if wait is not None), default=None)
