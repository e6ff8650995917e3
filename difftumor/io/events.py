"""Step 3 of reading sizes: the columns of NONMEM and Monolix tables, and their dose rows."""

from dataclasses import replace

import numpy as np
import pandas as pd

from difftumor.io import values
from difftumor.io.headers import heading_key
from difftumor.io.messages import format_list
from difftumor.io.tables import Table, build_ambiguity_error, build_missing_error

MAX_DOSE_COUNT = 1_000_000
_ZERO = r"0*[.,]?0*"
_KEYS = {
    "amount": ("amt", "amount"),
    "evid": ("evid", "eventid"),
    "mdv": ("mdv",),
    "addl": ("addl",),
    "cens": ("cens",),
    "dvid": ("dvid", "ytype", "observationid", "obsid"),
}
# In a table without any of the above, these headings can mean something else.
_DEPENDENT_KEYS = {
    "ii": ("ii",),
    "rate": ("rate",),
    "duration": ("tinf", "dur"),
    "cmt": ("cmt", "adm", "admid"),
    "limit": ("limit",),
    "ss": ("ss",),
    "occasion": ("occ", "occasion"),
    "comment": ("c",),
}
EVENT_ROLES = (*_KEYS, *_DEPENDENT_KEYS)


def map_event_roles(table: Table, selected: dict[str, str], value_heading: str) -> dict[str, str]:
    """The columns of the format's roles, if the table has any."""
    mapping = {}
    free = [heading for heading in table.cells.columns if heading not in table.mapping.values()]
    for role, keys in (_KEYS | _DEPENDENT_KEYS).items():
        if role in selected:
            matches = [
                h for h in table.cells.columns if heading_key(h) == heading_key(selected[role])
            ]
            if not matches:
                raise build_missing_error(
                    table.name, list(table.cells.columns), role, selected[role]
                )
        elif role in _KEYS or mapping or heading_key(value_heading) in ("dv", "y"):
            matches = [heading for heading in free if heading_key(heading) in keys]
        else:
            continue
        if len(matches) > 1:
            raise build_ambiguity_error(table.name, role, matches)
        mapping |= {role: matches[0]} if matches else {}
    return mapping


def read_event_column(table: Table, role: str, default: float = 0.0) -> pd.Series:
    """The numbers of `role`, with `default` for a missing cell or column."""
    if role not in table.mapping:
        return pd.Series(default, table.cells.index)
    return table.numbers(role).fillna(default)


def find_observations(table: Table, text: pd.Series) -> pd.Series:
    """Which of the value cells `text` are observations, by EVID, MDV and AMT."""
    is_observation = (read_event_column(table, "evid") == 0) & (
        read_event_column(table, "mdv") == 0
    )
    if "amount" in table.mapping and "evid" not in table.mapping:
        is_observation &= ~((read_event_column(table, "amount") > 0) & text.str.fullmatch(_ZERO))
    return is_observation


def check_observations(
    table: Table, text: pd.Series, is_observation: pd.Series, notes: list[str]
) -> None:
    """Reject resets and mixed types of observation, and note the values that are not observed."""
    evid = read_event_column(table, "evid")
    cause = "resets the subject, which is not supported. Give each occasion an ID of its own."
    table.check(evid.isin([3, 4]), "evid", cause)
    table.check(~evid.isin([0, 1, 2]), "evid", "is not supported. Use 0, 1 or 2.")
    ignored = text[~is_observation]
    if count := int((~ignored.str.fullmatch(_ZERO) & ~values.is_missing(ignored)).sum()):
        notes.append(f"{count} values are left out, because EVID or MDV is not 0 in their rows.")
    is_valued = is_observation & ~values.is_missing(text)
    role = "dvid" if "dvid" in table.mapping else "cmt"
    if role in table.mapping:
        types = table.text(role)[is_valued]
        if len(types := sorted(set(types[~values.is_missing(types)]))) > 1:
            raise table.refusal(
                f"the observations are of several types: {format_list(types)}. Select the sizes "
                f"with --where {table.mapping[role]}={types[0]}.",
                column=role,
            )


def read_dose_events(table: Table, days: pd.Series, role: str) -> pd.DataFrame:
    """One row per dose, with the index of the row that states it. ADDL is expanded.

    Args:
        role: That of the column with the amounts.
    """
    amount, evid = read_event_column(table, role), read_event_column(table, "evid", np.nan)
    table.check(amount < 0, role, "is a negative dose. Correct it.")
    cause = "is a dose in a row whose EVID is not 1. Correct one of them."
    table.check((amount > 0) & evid.isin([0, 2]), role, cause)
    table = replace(table, cells=table.cells[amount > 0])
    amount, days = amount[amount > 0], days[amount > 0]
    cause = "gives a steady state (SS), which is not supported. List the doses with ADDL and II."
    table.check(read_event_column(table, "ss") != 0, "ss", cause)
    rate, duration = (read_event_column(table, own) for own in ("rate", "duration"))
    cause = "asks for a modelled rate or duration, which is not supported. Give the RATE itself."
    table.check(rate < 0, "rate", cause)
    table.check(duration < 0, "duration", "is a negative duration. Correct it.")
    additional, interval = (read_event_column(table, own) for own in ("addl", "ii"))
    table.check((additional < 0) | (additional % 1 != 0), "addl", "is no count of doses.")
    table.check((additional > 0) & (interval <= 0), "addl", "needs an interval over 0 under II.")
    cause = f"makes over {MAX_DOSE_COUNT:,} doses in all. Check it."
    table.check(additional.cumsum() > MAX_DOSE_COUNT, "addl", cause)
    days_per_unit = table.get_days_per_unit("time") or 1.0
    doses = pd.DataFrame(
        {
            "day": days,
            "amount": amount,
            "duration": duration.mask(rate > 0, amount / rate) * days_per_unit,
            "compartment": read_event_column(table, "cmt", np.nan),
            "interval": interval * days_per_unit,
        }
    )
    doses = doses.loc[doses.index.repeat(additional.astype(int) + 1)]
    repeat_index = doses.groupby(level=0).cumcount()
    doses["day"] = (
        doses["day"].to_numpy() + doses.pop("interval") * repeat_index.to_numpy()
    ).round(9)
    return doses.assign(is_additional=repeat_index.to_numpy() > 0)
