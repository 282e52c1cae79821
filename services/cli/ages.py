"""Lengths of time on the command line."""

import re
from datetime import timedelta

from annalis import InvalidInput

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def age_of(option: str, text: str) -> timedelta:
    if not (found := re.fullmatch("([0-9]{1,7}) ?([smhdw])", text)):
        raise InvalidInput(f"{option} takes a number and s, m, h, d or w, such as 90d, not {text!r:.40}.")
    return max(timedelta(**{_UNITS[found[2]]: int(found[1])}), timedelta.resolution)
