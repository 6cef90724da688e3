"""Spark's time zones, as Arrow must be given them."""

import re

_OFFSET = re.compile(r"(?:GMT|UTC?)?([+-])(\d\d?):?(\d\d)?")


def for_arrow(zone: str) -> str:
    """Java also writes an offset as "GMT+8" or "-0330". Arrow knows only "+08:00" and names."""
    if offset := _OFFSET.fullmatch(zone):
        return f"{offset[1]}{int(offset[2]):02}:{offset[3] or '00'}"
    return "UTC" if zone in ("Z", "UT") else zone
