"""What the text of a header, label or title says: a role, a time, a measure, a site, a unit."""

import functools
import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from difftumor.io import units, values

SIDES = ("length", "width", "height")
SIZES = ("volume", *SIDES)
OTHER = "other"  # the measure of what is neither a size nor a body weight


def _compile_words(words: str) -> re.Pattern[str]:
    return re.compile(rf"(?i)(?<![a-z])(?:{words})(?![a-z])")


_TUMOR = r"(?:(?:tum(?:ou?r)?s?|lesion|caliper)[ _.-]?)?"
_AXIS = r"(?:[ _.]?(?:axis|diam(?:eter)?|side|dim(?:ension)?))"
_MEASURE_WORDS = {
    "length": _compile_words(
        rf"{_TUMOR}(?:leng(?:th|ht)s?|len|(?:long|major|large){_AXIS})"
        r"|l[aä]e?nge|longueur|largo|长径"
    ),
    "width": _compile_words(
        rf"{_TUMOR}(?:wid(?:th|ht)s?|breadth|(?:short|minor|small){_AXIS})"
        r"|breite|largeur|ancho|短径"
    ),
    "height": _compile_words(rf"{_TUMOR}(?:height|depth|thickness)"),
    "volume": _compile_words(
        rf"{_TUMOR}(?:vol(?:ume[ns]?|umn)?s?|sizes?)|g?tv|tvol|tumou?r[ _.]?(?:growth|burden)"
        r"(?: curves?)?|growth curves?|(?:肿瘤|瘤)?体积"
    ),
    "weight": _compile_words(
        r"(?:(?:body|mouse|animal)[ _.]?)?weights?|body[ _.]?(?:mass|wt)|bwt?"
        r"|gewicht|poids|peso|体重"
    ),
}
# Sizes that are no volumes. The word stands in for a unit that the text does not state.
_EXTENT = _compile_words(rf"{_TUMOR}(area|surface|(?:sum of )?(?:longest )?diam(?:eter)?s?|sld)")
_LETTER_MEASURES = {"l": "length", "w": "width", "h": "height", "v": "volume"}
_LETTER = _compile_words("[lwhvr]")
_SITE = _compile_words(r"(left|right)(?:[ _-]?(?:flank|side|tumou?r))?")
_DERIVED = _compile_words(
    r"rel(?:ative)?|rtv|norm(?:ali[sz]ed)?|fold|changes?(?! (?:in|of) )|delta|ratio|percent(?:age)?"
    r"|pct|log|ln|t/c|auc|(?:tgi|growth inhibition)(?! (?:stud|exp|assay|by|of|in))"
    r"|(?:growth|inhibition)[ _.]?rate|weight[ _.]?(?:loss|gain)|tumou?r[ _.]?(?:weights?|mass)"
    r"|(?<![\d.])(?<!\d )%|Δ[a-z]*"
)
_OTHER_QUANTITY = _compile_words(
    r"survival|flux|radiance|(?:bio)?luminescence|bli|photons?|viability|od|absorbance|confluenc[ey]"
    r"|(?:cell )?counts?|cell numbers?|proliferation|expression|intensity|intake|temperature|score"
    r"|concentration|conc|mfi|nodules|incidence|glucose|a\.u|[pnμum]g ?/ ?[mdμu]?l"
)
_STATISTIC = _compile_words(
    r"(?:geo)?means?|averages?|avg|aver?|median|s\.?e\.?m|st(?:an)?d?(?:ard)?\.? ?(?:dev|err)[a-z]*"
    r"|variance|p[ -]?val(?:ue)?s?|t[ .-]?test|平均值?|标准[差误]"
    r"|^(?:grand )?(?:sum|total)(?= ?(?:$|[:(]|of (?!diam|long)))"
)
# Alone, these can be an animal's initials or an arm's name.
_SHORT_STATISTIC = re.compile(
    r"(?i)(?:.*[ _(±])?(?:s\.?[de]\.?|std|n|min|max|cv|count|error|ci|upper|lower|tgi|t/c)[ ()%]*"
)
_LEGEND = _compile_words(r"individual|each|data|are|is|shown|presented|represents?")
_CONTROL = _compile_words(
    r"veh(?:icle)?|controls?|ctrl?|ctl|con|untreated|pbs|saline|placebo|dmso|igg|isotype|mock|sham"
    r"|(?:sh|si|sg)(?:nc|nt|ctrl?|control|scr[a-z]*|gfp|luc)|scr(?:ambled?)?|wt|nc"
    r"|vector|parental|对照组?"
)
PANEL_TAG = re.compile(
    r"(?i)(?<![a-z])(?:fig(?:ure)?|panel)s?[ ._]*(?:S|EV|ED)?\d+[ .-]?[a-z]?(?![a-z])"
)
_BRACKETS = re.compile(r"[(\[]([^()\[\]]*)[)\]]")
_UNIT = re.compile(r"[a-zμ]{1,2}[23]|[mcμu]m|[mk]?g|grams?|in|inch(?:es)?")
_TRAILING_UNIT = re.compile(r"(?i)(?:in ?)?(?<![a-z])([cm]m[ ^.]?[23]|[cm]m|[uμm]l|cc|g)\W*$")
_ATTACHED_UNIT = re.compile(r"(?i)(?<=[a-z])(?=[cm]m[23]$)")
_SAMPLE_SIZE = re.compile(r"(?i)[(,]? ?(?<![a-z])n ?= ?\d+(?: mice)?\)?")
_PERIOD = "|".join(sorted(units.DAYS, key=len, reverse=True))
_SINCE = r"(?:[ _.](?:after|post|since|from|of|on|p\.?i)(?![a-z])\D*?)?"
# R writes the day 3 as X3.
_TIME = re.compile(
    rf"(?i)(?:(?:x|t|tp|j|jour|tag|dia|pid|time(?:[ _]?point)?|visit|measurement){_SINCE}"
    rf"|(?:(?:study|treatment|time|tumou?r)[ _.]?)?(?P<before>{_PERIOD}){_SINCE})?[ _.:#=]*"
    rf"(?P<number>[-−+]?\d+(?:[.,]\d+)?(?:e[+-]\d+)?)(?:st|nd|rd|th)?"
    rf"[ _]?(?P<after>{_PERIOD})?{_SINCE}"
)
_REMARKED_TIME = re.compile(
    r"(?i)((?:day|week|d)[ _]?-?\d+)[ _-]*"
    r"(?:[*†]|\([^()]*\)|baseline|start|end(?:point)?|final|terminal|pre[ -]?(?:dose|treatment)?)"
)
_EMBEDDED_TIME = re.compile(r"(?i)(?<![a-z])(?:day|week|d)[ :]*-?\d+(?:\.\d+)?(?![\w/-])")
_EMBEDDED_DATE = re.compile(
    r"\d{1,4}[./-]\w{1,3}[./-]\d{1,4}|\d\d? [A-Z][a-z]+ \d{4}|[A-Z][a-z]+ \d\d?,? \d{4}"
)

_ID = r"(?:ids?|no|nr|num|number|name|code|tag|label|identifier)?"
_TIME_PREFIX = (
    r"(?:study|treatment|tx|rx|trt|measure(?:ment|d)?|obs(?:ervation)?|scan|visit|imaging|elapsed"
    r"|exp(?:eriment(?:al)?)?|rel(?:ative)?|nominal|actual|tumou?r|post[a-z]+|numberof|noof|t|time(?:in)?)?"
)
_TIME_SUFFIX = (
    r"(?!.*(?:birth|death|sacrif|euthan|endpoint|ofday|ofweek))"
    r"(?:(?:post|after|since|from|of|on|in|following|upon)\w*|number|no|num|elapsed|measured|p[it]"
    rf"|treat\w*|{_PERIOD})?"
)
# For each role, patterns for `heading_key`, from the most to the least specific.
_ROLE_PATTERNS = {
    "subject": [
        rf"(?:u?subj(?:ect)?|mouse|mice|animals?|rats?|eartag|tag){_ID}|id|id(?:mouse|animal)|mid"
        r"|(?:maus|tier)(?:id|nr|nummer)?|souris|rat[oó]n|(?:小鼠|动物)?编号|耳号",
        rf"(?:patient|pt|pat|participant){_ID}|pthashid",
        rf"(?:samples?|individual|ind|rep|replicates?|ear(?:mark|punch|notch)?|unique|host){_ID}"
        r"|no|nr|number|name|sid|uid",
    ],
    "tumor": [
        rf"(?:tumou?r|lesion|flank|side|site|(?:tumou?r|implant)(?:side|site|location)){_ID}"
    ],
    "arm": [
        r"(?:study|treatment|dose|exp(?:erimental)?)?(?:arms?|groups?|grp)(?:name|label)?"
        r"|(?:treatments?|treat|trt|tx|conditions?)(?:name)?|group(?:id|no|nr|num|number)"
        r"|gruppe|behandlung|groupe|traitement|grupo|tratamiento|组别|分组",
        r"(?:(?:drug)?regimen|therapy|drugs?|compound|agent|testarticle|intervention|rx)(?:name)?"
        r"|(?:arm|treatment|trt|drug)(?:id|no|code|type)",
        rf"cohort{_ID}|gr|gp",
    ],
    "time": [
        rf"{_TIME_PREFIX}(?:days?|dpi|dpt){_TIME_SUFFIX}|t?d|timed|tage|jours?|d[ií]as?|天数?",
        rf"{_TIME_PREFIX}(?:times?|timepoints?){_TIME_SUFFIX}|t|时间",
        rf"{_TIME_PREFIX}(?:weeks?|wks?|hours?|hrs?|months?|years?|minutes){_TIME_SUFFIX}",
        rf"{_TIME_PREFIX}(?:dates?|datetime|timestamp){_TIME_SUFFIX}|datum|fecha|日期",
    ],
    "dose": [r"(?:dose|dosage)s?(?:level|mgkg|mpk|mg|c?gy)?|mgkg|mpk"],
    "stratum": [
        rf"(?:(?:tumou?r|pdx|cdx|xenograft|mouse)?(?:model|line)|cell(?:line|type|s)|pdx|xenograft"
        rf"|tumou?rtype|genotype|strain|study|experiment|expt?){_ID}"
    ],
}
_ROLE_REGEXES = {role: list(map(re.compile, patterns)) for role, patterns in _ROLE_PATTERNS.items()}


class Header(NamedTuple):
    """The parts of a text such as `Day 7 left length (mm)`; each is empty if absent.

    Attributes:
        time: A date, `baseline`, or a number with its unit of time if it has one.
        measure: One of `SIZES`, `weight` or `OTHER`.
        remainder: The text that is none of the other parts.
    """

    time: str = ""
    measure: str = ""
    site: str = ""
    unit: str = ""
    remainder: str = ""


def heading_key(heading: str) -> str:
    """A heading without its case, spaces, punctuation and unit."""
    return units.word_key(units.split_heading(heading)[0])


def match_role(heading: str, selected: Mapping[str, str]) -> tuple[str, int]:
    """The role that a label column's heading names, and its rank (lowest is best); or `("", 0)`.

    Args:
        selected: The user's choice of heading for some roles, which excludes other headings.
    """
    for role, name in selected.items():
        if heading and (heading == name or heading_key(heading) == heading_key(name) != ""):
            return role, -2 if heading == name else -1
    role, rank = match_default_role(heading)
    return ("", 0) if role in selected else (role, rank)


@functools.lru_cache(maxsize=2**16)
def match_default_role(heading: str) -> tuple[str, int]:
    """As `match_role`, without a choice by the user."""
    key = heading_key(heading)
    for role, patterns in _ROLE_REGEXES.items():
        for rank, pattern in enumerate(patterns):
            if pattern.fullmatch(key):
                return role, rank
    if units.word_key(units.split_heading(heading)[1]) in ("d", "days", "weeks") and re.search(
        r"(?i)post|after|since|elapsed|duration|follow", heading
    ):
        return "time", 1
    return ("subject", 2) if heading == "#" else ("", 0)


def parse_headers(texts: Iterable[str]) -> list[Header]:
    """Parse the texts of one row or column, which together settle what L, W, H, V and R mean."""
    texts = list(texts)
    distinct = [text for text in dict.fromkeys(texts) if text]
    letters = {letter.lower() for text in distinct for letter in _LETTER.findall(text)}
    if {"l", "w"} <= letters:
        enabled = "lwhv"
    elif {"l", "r"} <= letters:
        enabled = "lr"
    else:
        is_volume = [bool(re.match(r"V(?![A-Za-z])", text)) for text in distinct]
        others = [text for text, flag in zip(distinct, is_volume, strict=True) if not flag]
        is_measure = all(text == "W" or parse_header(text).measure for text in others)
        enabled = "vw" if any(is_volume) and is_measure else ""
    return [parse_header(text, enabled) for text in texts]


@functools.lru_cache(maxsize=2**16)
def parse_header(text: str, letters: str = "") -> Header:
    """Split `text` into its parts. `letters` are the single letters that count as words."""
    text = _SAMPLE_SIZE.sub("", unicodedata.normalize("NFKC", text[:300]))
    text = _ATTACHED_UNIT.sub(" ", re.sub(r"(?<=[a-z]{3})(?=[A-Z][a-z])", " ", text))
    text, unit, period = _extract_brackets(re.sub(r"第?(\d+)天", r"day \1", text))
    measures = [measure for measure, words in _MEASURE_WORDS.items() if words.search(text)]
    is_cubic = measures == ["volume"] and "vol" in text.lower()
    is_derived = bool(_DERIVED.search(text))
    for measure in measures:
        text = _MEASURE_WORDS[measure].sub(" ", text)
    if extent := None if measures else _EXTENT.search(text):
        measures, text = ["volume"], _EXTENT.sub(" ", text)
    site = match[1].lower() if (match := _SITE.search(text)) else ""
    text = _SITE.sub(" ", text)
    if (match := _TRAILING_UNIT.search(text)) and (measures or match[1][-1] == "3" or letters):
        text, unit = text[: match.start()], unit or match[1]
    for letter in {letter.lower() for letter in _LETTER.findall(text)} & set(letters):
        text = _compile_words(letter).sub(" ", text)
        if letters == "lr":
            site = "left" if letter == "l" else "right"
        else:
            measures.append(
                "weight" if (letters, letter) == ("vw", "w") else _LETTER_MEASURES[letter]
            )
    measure = _select_measure(measures, units.word_key(unit))
    if is_derived or (measure != "volume" and _OTHER_QUANTITY.search(text)):
        measure = OTHER
    remainder = re.sub(r"\(\W*\)", " ", text)
    remainder = re.sub(r"^(?:[ _.:,/]|[-–] |at |on |of )+|[ _.:,/–-]+$", "", remainder)
    remainder = " ".join(remainder.split())
    time = _parse_time(remainder, period)
    if is_cubic and measure == "volume" and unit.lower() == "mm":  # the superscript was lost
        unit = "mm3"
    unit = unit or (extent[1] if extent else "")
    return Header(time, measure, site, unit, "" if time else remainder)


def find_title_time(title: str) -> str:
    """The time in a title such as `Measured on 2024-01-31` or `Calipers, day 7`."""
    if (time := parse_header(title).time) and not values.NUMBER.fullmatch(time):
        return time
    matches = _EMBEDDED_TIME.findall(title) or _EMBEDDED_DATE.findall(title)
    return parse_header(matches[0]).time if len(matches) == 1 else ""


def find_panel(text: str) -> str:
    """The key of the figure panel that a text such as `Fig. 2a` names."""
    match = PANEL_TAG.search(text)
    return re.sub(r"^figure", "fig", units.word_key(match[0])) if match else ""


def find_statistics(texts: Iterable[str]) -> set[str]:
    """Those labels of one row or column that name a summary, such as `Mean` and `SD`."""
    distinct = set(texts)
    certain = {text for text in filter(_STATISTIC.search, distinct) if not _LEGEND.search(text)}
    distinct -= {"N"} if {"L", "R"} <= distinct else set()  # ear marks: left, right, none
    return certain | set(filter(_SHORT_STATISTIC.fullmatch, distinct if certain else ()))


def has_control(texts: Iterable[str]) -> bool:
    """Whether any of `texts` is named like a control arm."""
    return any(map(_CONTROL.search, set(texts)))


def remove_sample_size(text: str) -> str:
    """`Vehicle (n = 8)` as `Vehicle`."""
    return _SAMPLE_SIZE.sub("", text).strip()


def _extract_brackets(text: str) -> tuple[str, str, str]:
    """Remove units, formulas and dates in brackets. Return the text, its unit and unit of time."""
    unit = period = ""
    for content in _BRACKETS.findall(text):
        key = units.word_key(content).removeprefix("in") or units.word_key(content)
        if key in units.DAYS and content not in ("W", "H"):
            period = key
        elif key in units.KNOWN or _UNIT.fullmatch(key):
            unit = key
        elif _UNIT.fullmatch(units.word_key(content)):
            unit = content
        elif _EMBEDDED_TIME.fullmatch(content):
            text = _EMBEDDED_DATE.sub("", text).replace(f"({content})", f" {content} ")
            continue
        elif "%" in content or not re.search(r"^[\d\W]*$|[×*^=]| x ", content):
            continue
        text = re.sub(rf"[(\[]{re.escape(content)}[)\]]", " ", text)
    return text, unit, period


def _select_measure(measures: list[str], unit: str) -> str:
    """A single side takes precedence, because `Tumor volume` can stand over `Length`."""
    sides = {measure for measure in measures if measure in SIDES}
    if len(sides) == 1:
        return sides.pop()
    if sides or "volume" in measures or (unit in units.MM3 and unit.endswith("3")):
        return "volume"
    return "weight" if measures else ""


def _parse_time(text: str, period: str) -> str:
    if text.lower() == "baseline":
        return "baseline"
    if not re.search(r"\d", text):
        return ""
    remarked = _REMARKED_TIME.fullmatch(text)
    if not (match := _TIME.fullmatch(remarked[1] if remarked else text)):
        if len(days := _EMBEDDED_TIME.findall(text)) == 1 and _EMBEDDED_DATE.search(text):
            return _parse_time(days[0], period)
        return text if values.looks_like_date(text) and len(text) < 33 else ""
    period = match["before"] or match["after"] or period
    separator = "" if re.search(r"(?i)[a-z]-\d", text) else " "  # `Day-3` stays ambiguous
    return f"{period}{separator}{match['number']}".strip()
