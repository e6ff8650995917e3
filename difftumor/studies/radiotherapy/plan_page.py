"""The report of a plan."""

from difftumor.io.courses import Cohort
from difftumor.report import courses as plots
from difftumor.report.page import Listing, Page, Plot, Section
from difftumor.report.plots import labelled
from difftumor.studies.radiotherapy.pages import (
    Tables,
    describe_methods,
    describe_truncation,
    format_interval,
    format_unit,
)
from difftumor.studies.radiotherapy.population import Population

WARNING = (
    "This is a research tool, not a medical device. Differences between schedules follow from the "
    "model, and no backtest checks them: data at one fraction size cannot identify α/β, and data "
    "from one timetable say little about regrowth."
)
_MAX_PATIENTS = 6


def describe_plans(tables: Tables, cohort: Cohort, level: float) -> list[str]:
    name = cohort.names[0]
    plans, every = (t[t["patient"] == name] for t in (tables["plans"], tables["alpha_beta"]))
    sentences = [
        f"Patient {name}, volume{format_unit(cohort)} on day {plans['day'].iloc[0]:g}, assuming "
        f"α/β = {plans['alpha_beta'].iloc[0]:g} Gy:"
    ]
    sentences += [
        f"{row['schedule']}: "
        f"{format_interval(row['predicted'], row['lower'], row['upper'], level)}, "
        f"with {10 ** row['log10_living']:.2g} times the living volume of current, "
        f"at a BED to normal tissue of {row['normal_tissue_bed']:.0f} Gy."
        for row in plans.to_dict("records")
    ]
    if plans["log10_living"].iloc[-1] == 0:
        sentences.append("On the current days and under the cap, no doses beat the current ones.")
    offered = every[every["schedule"] != every["schedule"].iloc[-1]]
    best = offered.loc[offered.groupby("alpha_beta")["log10_living"].idxmin()]
    winners = ", ".join(
        f"{r['schedule']} at {r['alpha_beta']:g} Gy" for r in best.to_dict("records")
    )
    sentences.append(f"Before optimising, the least living volume by α/β: {winners}.")
    return sentences + [f"{len(cohort) - 1} more tumors are in plans.csv."] * (len(cohort) > 1)


def build_page(
    tables: Tables, cohort: Cohort, population: Population, normal: float, level: float
) -> Page:
    headers = {"schedule": "schedule", "fractions": "fractions", "total_dose": "dose (Gy)"}
    headers |= {"normal_tissue_bed": "BED to normal tissue (Gy)"}
    headers |= {"predicted": labelled("volume", cohort.unit), "lower": "lower", "upper": "upper"}
    headers |= {"change": "minus current", "change_lower": "lower", "change_upper": "upper"}
    headers |= {"log10_living": "living over current (log₁₀)"}
    optimised = (
        "Fractions that leave the least living volume under the cap on normal tissue. Where tumor "
        f"and normal tissue have the same α/β ({normal:g} Gy), fraction size hardly matters."
    )
    sections = []
    for number, name in enumerate(cohort.names[:_MAX_PATIENTS], 1):
        own = {key: table[table["patient"] == name] for key, table in tables.items()}
        caption = f"Medians and {level:.0%} intervals, and how they move with the tumor's α/β."
        caption += describe_truncation(_MAX_PATIENTS, len(cohort)) * (number == 1)
        blocks = [
            Plot(f"plans_{number}", plots.plot_plans(own["alpha_beta"], cohort.unit), caption),
            Listing(own["plans"], headers, f"At α/β = {own['plans']['alpha_beta'].iloc[0]:g} Gy."),
            Plot(
                f"optimised_{number}",
                plots.plot_doses(own["optimised"], cohort.day_label),
                optimised,
            ),
        ]
        sections.append(Section(f"Patient {name}", blocks))
    methods = (
        f"{describe_methods(population)} Schedules were compared under "
        f"{population.names[population.best]} on the same draws of each patient. For other values "
        "of α/β, α was rescaled to keep the effect of the cohort's fraction of "
        f"{population.source.fraction_gy:.3g} Gy. Doses were optimised by gradient descent "
        "on the mean log living volume, under a cap on the biologically effective dose (BED) to "
        f"normal tissue that gets the full dose and has α/β = {normal:g} Gy."
    )
    return Page("Radiotherapy: schedules compared", sections, methods)
