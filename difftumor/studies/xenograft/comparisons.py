"""Arms compared by their endpoints. The mouse is the unit: its tumors are not independent."""

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from difftumor.statistics.means import combine_means, divide_means
from difftumor.studies.xenograft import claims, contrasts, endpoints
from difftumor.studies.xenograft.arms import Stratum
from difftumor.studies.xenograft.data import Experiment
from difftumor.studies.xenograft.endpoints import FOLDS, RESPONSES
from difftumor.studies.xenograft.features import ArmFit
from difftumor.studies.xenograft.windows import CommonWindows

_CLAIM_COLUMNS = ["p_adjusted", "different"]
_LOG_RANK_COLUMNS = ["arm", "versus", "endpoint", "z", "p", "with_control"]
_SYNERGY_COLUMNS = ["arm", "first", "second", "t_over_c", "expected", "ratio", "lower", "upper"]


class Comparisons:
    """The tables that compare the arms of each stratum.

    Attributes:
        tables: By file name.
        tests: All tests of the study, from `claims.adjust_tests`.
    """

    def __init__(
        self,
        data: Experiment,
        strata: Sequence[Stratum],
        fits: Mapping[str, ArmFit],
        combinations: Sequence[Sequence[str]] = (),
        until: float | None = None,
        level: float = 0.9,
    ) -> None:
        self._data, self._level = data, level
        self._until = {arm: stratum.until for stratum in strata for arm in stratum.arms}
        self._since = {arm: endpoints.find_baseline_day(data.get_rows(arm)) for arm in self._until}
        self._get_endpoints = functools.cache(self._compute_endpoints)
        rows: dict[str, list[dict[str, Any]]] = {
            "contrasts": [],
            "arm_endpoints": [],
            "log_rank": [],
        }
        for stratum in strata:
            rows["contrasts"] += contrasts.compute_contrasts(
                data, stratum, fits, until or np.inf, level
            )
            rows["arm_endpoints"] += self._summarize_arms(stratum)
            rows["log_rank"] += self._test_log_rank(stratum)
        rows["synergy"] = [self._test_synergy(arms) for arms in combinations]
        tables = {name: _build_table(table_rows) for name, table_rows in rows.items()}
        self.tests = claims.adjust_tests(
            {n: t[t["test"].fillna("") != ""] for n, t in tables.items()}
        )
        for name, table in tables.items():
            results = self.tests[self.tests.index.get_level_values(0) == name].droplevel(0)
            table["p_adjusted"] = results["p_adjusted"]
            table["different"] = table["p_adjusted"] <= claims.ALPHA
        tumors = pd.concat([self._get_endpoints(arm, self._since[arm])[0] for arm in self._since])
        arms = tables["arm_endpoints"].drop(columns=claims.TEST_COLUMNS[1:])
        self.tables = {
            "contrasts": contrasts.link_growth_claims(
                _select_columns(tables["contrasts"], contrasts.COLUMNS)
            ),
            "endpoints": tumors.reset_index(drop=True),
            "arm_endpoints": arms if "t_over_c" in arms else arms.drop(columns=_CLAIM_COLUMNS),
            "log_rank": tables["log_rank"].reindex(columns=_LOG_RANK_COLUMNS + _CLAIM_COLUMNS),
        }
        if len(synergy := tables["synergy"]):
            verdicts = np.where(synergy["ratio"] < 1, "synergy", "antagonism")
            synergy["verdict"] = np.where(synergy["different"], verdicts, "unclear")
            self.tables["synergy"] = synergy[[*_SYNERGY_COLUMNS, "verdict", "p_adjusted"]]

    def get_mice(self, *arms: str) -> list[pd.DataFrame]:
        """The endpoints of each arm's mice, from the latest baseline day among `arms`."""
        since = max(self._since[arm] for arm in arms)
        return [self._get_endpoints(arm, since)[1] for arm in arms]

    def _compute_endpoints(self, arm: str, since: float) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Those of tumors; and of mice, which average theirs, but double with their first."""
        tumors = endpoints.compute_tumor_endpoints(self._data, arm, self._until[arm], since)
        tumors = endpoints.add_weight_changes(tumors, self._data)
        rules = dict.fromkeys(["slope", "auc", "log_fold", "gain"], "mean") | {"last_day": "max"}
        rules |= {name: "min" for name in tumors if str(name).endswith(("ling_day", "_change"))}
        del rules["fold_change"]
        derived = tumors.assign(
            log_fold=np.log(tumors["fold_change"]),
            gain=tumors["end_volume"] - tumors["start_volume"],
        )
        return tumors, derived.groupby("subject").agg(rules)

    def _summarize_arms(self, stratum: Stratum) -> list[dict[str, Any]]:
        """Each arm's slope, area, doubling times and responses; and its T/C and TGI."""
        windows = CommonWindows(self._data, self._data.get_rows(*stratum.arms), stratum.until)
        rows = []
        for arm in stratum.arms:
            tumors, mice = self._get_endpoints(arm, self._since[arm])
            row: dict[str, Any] = {"arm": arm, "mice": len(mice), "tumors": len(tumors)}
            for name in ("slope", "auc"):
                row |= _name_bounds(
                    name, combine_means([mice[name]], [1]).get_interval(self._level)
                )
            if (control := stratum.control) is not None and arm != control:
                treated, reference = self.get_mice(arm, control)
                ratio = combine_means([treated["log_fold"], reference["log_fold"]], [1, -1])
                row |= _name_bounds("t_over_c", 100 * np.exp(ratio.get_interval(self._level)))
                gains = divide_means(treated["gain"], reference["gain"], self._level)
                row |= _name_bounds("tgi", 100 * (1 - gains[[0, 2, 1]]))
                # The test extrapolates no tumor. With equal follow-up it is Welch's test of T/C.
                change, p = windows.compare(arm, control, "change")
                row |= {"versus": control, "kind": "control", "test": "t_over_c"}
                row["p"] = p if change.value * ratio.value > 0 else 1.0
                row |= {"since_day": max(self._since[arm], self._since[control])}
            row["until_day"] = stratum.until
            row |= {f"median_{n}_day": _find_median(get_event_times(mice, n)) for n in FOLDS}
            row |= {name: int((tumors["response"] == name).sum()) for name in RESPONSES}
            rows.append(row | mice.filter(like="weight_change").mean().to_dict())
        return rows

    def _test_log_rank(self, stratum: Stratum) -> list[dict[str, Any]]:
        """Test times to doubling and tripling in all pairs. `z` is negative if `arm` is slower."""

        @functools.cache
        def get_times(arm: str, since: float, name: str) -> stats.CensoredData:
            return get_event_times(self._get_endpoints(arm, since)[1], name)

        rows = []
        for name in FOLDS:
            for arm, versus in stratum.pairs:
                since, with_control = (
                    max(self._since[arm], self._since[versus]),
                    versus == stratum.control,
                )
                with warnings.catch_warnings(action="ignore"):  # with no event, there is no test
                    test = stats.logrank(
                        get_times(arm, since, name), get_times(versus, since, name)
                    )
                values = arm, versus, name, float(test.statistic), float(test.pvalue), with_control
                row = dict(zip(_LOG_RANK_COLUMNS, values, strict=True))
                rows.append(row | {"kind": "control" if with_control else "treated", "test": name})
        return rows

    def _test_synergy(self, arms: Sequence[str]) -> dict[str, Any]:
        """Under Bliss independence, a combination's T/C is the product of its parts'."""
        folds = [mice["log_fold"] for mice in self.get_mice(*arms)]
        both, first, second = (100 * np.exp(x.mean() - folds[3].mean()) for x in folds[:3])
        ratio = combine_means(folds, [1, -1, -1, 1])
        values = *arms[:3], both, first * second / 100, *np.exp(ratio.get_interval(self._level))
        test = {"versus": arms[3], "kind": "synergy", "test": "synergy", "p": ratio.p_value}
        return dict(zip(_SYNERGY_COLUMNS, values, strict=True)) | test


def get_event_times(mice: pd.DataFrame, name: str) -> stats.CensoredData:
    """The days to doubling or tripling, censored at the last day."""
    days = mice[f"{name}_day"]
    return stats.CensoredData.right_censored(days.fillna(mice["last_day"]), days.isna())


def _build_table(rows: list[dict[str, Any]]) -> pd.DataFrame:
    """A table with the column order of its fullest row, and with the `TEST_COLUMNS`."""
    table = pd.DataFrame(rows)
    columns = [*max(rows, key=len, default=[]), *table, *claims.TEST_COLUMNS]
    table = table.reindex(columns=list(dict.fromkeys(columns)))
    return table.astype({"test": object})


def _select_columns(table: pd.DataFrame, columns: Sequence[str]) -> pd.DataFrame:
    """`table` with at least `columns`, which a study of one arm has no rows to bring."""
    return table.reindex(columns=list(dict.fromkeys([*table, *columns])))


def _find_median(times: stats.CensoredData) -> float:
    curve = stats.ecdf(times).sf
    return float(np.append(curve.quantiles[curve.probabilities <= 0.5 + 1e-9], np.nan)[0])


def _name_bounds(name: str, values: np.ndarray) -> dict[str, float]:
    return dict(zip((name, f"{name}_lower", f"{name}_upper"), values, strict=True))
