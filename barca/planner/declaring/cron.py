"""Cron expressions: five fields, or six with the seconds first."""

import re
from datetime import datetime

from croniter import CroniterError, croniter


def cron_fault(cron: object) -> str | None:
    """Why the expression cannot be used, if it cannot."""
    if not isinstance(cron, str) or len(cron.split()) not in (5, 6):
        return "does not have five or six fields"
    if re.search(r"\b[RH]\b", cron, re.IGNORECASE):
        return "has a random field"
    try:
        next_fire(cron, datetime(2000, 1, 1))
    except CroniterError as error:
        return f"is not valid, or never fires: {error}"
    return None


def next_fire(cron: str, after: datetime) -> datetime:
    # croniter reads a range with equal ends, such as 5-5, as "every".
    plain = re.sub(r"\b(\w+)-\1\b(/\d+)?", r"\1", cron)
    fire: datetime = croniter(plain, after, second_at_beginning=True).get_next(datetime)
    return fire
