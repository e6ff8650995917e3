"""Lists and ranges as the table reader's messages print them."""

import itertools
from collections.abc import Iterable


def format_list(items: Iterable[object], max_count: int = 20) -> str:
    """Quote the distinct `items`, and count those past `max_count`."""
    texts = [repr(text[:60]) for text in dict.fromkeys(map(str, items))]
    return join_texts(texts, max_count)


def format_numbers(numbers: Iterable[int], max_count: int = 20) -> str:
    """Row numbers with their runs shortened: `4, 7–9`."""
    pairs = enumerate(sorted(set(numbers)))
    runs = [[n for _, n in run] for _, run in itertools.groupby(pairs, lambda p: p[1] - p[0])]
    texts = [f"{run[0]}–{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    return join_texts(texts, max_count)


def join_texts(texts: list[str], max_count: int = 20) -> str:
    """Join `texts` with commas, and count those past `max_count`."""
    remainder = len(texts) - max_count
    return ", ".join(texts[:max_count]) + f" and {remainder} more" * (remainder > 0)
