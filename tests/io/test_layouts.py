"""One simulated study in many layouts, each of which must give the same measurements."""

import numpy as np
import pytest

from difftumor import InputError
from difftumor.io.volumes import read_volumes

DAYS = [0, 4, 7, 11]
ARMS = {"Vehicle": ["M1", "M2", "M3"], "Drug A": ["M4", "M5", "M6"]}
MICE = [(arm, mouse) for arm, mice in ARMS.items() for mouse in mice]
VOLUMES = {
    "M1": [131, 205, 330, 541],
    "M2": [104, 188, 291, 466],
    "M3": [152, 231, 372, 598],
    "M4": [122, 127, 151, 203],
    "M5": [143, 139, 148, 177],
    "M6": [96, 118, 133, 142],
}
EXPECTED = sorted((arm, list(zip(DAYS, VOLUMES[mouse], strict=True))) for arm, mouse in MICE)
DAY_NAMES = [f"Day {day}" for day in DAYS]
DATES = [f"2024-03-{day + 4:02}" for day in DAYS]
NAMES = [mouse for _, mouse in MICE]
WEIGHTS = [21.5, 20.9, 22.1, 21.7]
BLANK = [""] * 4


def transpose(rows):
    width = max(map(len, rows))
    return [list(row) for row in zip(*(r + [""] * (width - len(r)) for r in rows), strict=True)]


def join_beside(*tables, gap=1):
    return transpose([column for table in tables for column in [*transpose(table), *[[]] * gap]])


def join_below(*tables):
    return [row for table in tables for row in [*table, []]]


def interleave(*columns):
    return [cell for cells in zip(*columns, strict=True) for cell in cells]


def get_first_label(arm, mouse):
    return arm if mouse == ARMS[arm][0] else ""


def list_mice(arm):
    return [[mouse, *VOLUMES[mouse]] for mouse in ARMS[arm]]


def compute_means(arm):
    return np.mean([VOLUMES[mouse] for mouse in ARMS[arm]], axis=0).round(1).tolist()


def list_records(arms=ARMS):
    return [
        [a, m, *pair] for a, m in MICE if a in arms for pair in zip(DAYS, VOLUMES[m], strict=True)
    ]


WIDE = [[arm, mouse, *VOLUMES[mouse]] for arm, mouse in MICE]
SPARSE = [[get_first_label(arm, mouse), mouse, *VOLUMES[mouse]] for arm, mouse in MICE]
HEADED = [["Group", "Mouse", *DAY_NAMES], *WIDE]
RELATIVE = [[*row[:2], *(round(v / row[2], 2) for v in row[2:])] for row in WIDE]
PRISM = transpose([["Days", *DAYS], *([row[0], *row[2:]] for row in SPARSE)])
LONG = [["Group", "Mouse", "Day", "Volume"], *list_records()]
BAR_CHART = [["Vehicle", "Drug A"], [0.61, 0.22], [0.52, 0.19], [0.66, 0.15]]

# These are also read with rows and columns exchanged.
CROSS_TABLES = {
    "headed": HEADED,
    "sparse arms": [["Group", "Mouse", *DAYS], *SPARSE],
    "no headings": [["", "", *DAY_NAMES], *SPARSE],
    "no names": [["Days after injection", *DAYS], *([row[0], *row[2:]] for row in SPARSE)],
    "no caption": [["", *DAYS], *([row[0], *row[2:]] for row in SPARSE)],
    "measure in the corner": [["Tumor volume (mm3)", *DAYS], *([r[0], *r[2:]] for r in WIDE)],
    "numbered arms": [
        ["Day", *DAYS],
        *([f"{a}_{i % 3 + 1}", *v] for i, (a, _, *v) in enumerate(WIDE)),
    ],
    "names before arms": [["", "Day", *DAYS], *([m, a, *v] for a, m, *v in WIDE)],
    "reused numbers": [
        ["", "Day", *DAYS],
        *([a, i % 3 + 1, *v] for i, (a, _, *v) in enumerate(SPARSE)),
    ],
    "names like times": [
        ["Group", "Mouse", *DAYS],
        *([a, m.replace("M", a[0]), *v] for a, m, *v in WIDE),
    ],
    "names like times, no headings": [
        ["", "Day", *DAYS],
        *([a, m.replace("M", "T"), *v] for a, m, *v in SPARSE),
    ],
    "ear tags": [
        ["", "Day", *DAYS],
        *([a, 501 + 3 * i, *v] for i, (a, _, *v) in enumerate(SPARSE)),
    ],
    "dates over days": [["", "Date", *DATES], ["", "Day", *DAYS], *SPARSE],
    "days over dates": [["Group", "Mouse", *DAY_NAMES], ["", "", *DATES], *WIDE],
    "dates over bare days": [["", "", *DATES], ["Group", "Mouse", *DAYS], *WIDE],
    "days over headings": [["", "Study day", *DAYS], ["Group", "Animal ID", *BLANK], *SPARSE],
    "units under days": [["Group", "Mouse", *DAY_NAMES], ["", "", *["mm³"] * 4], *WIDE],
    "sample sizes": [["", "Day", *DAYS], *([a and f"{a} (n=3)", *r] for a, *r in SPARSE)],
    "gap between arms": [["", "Day", *DAYS], *SPARSE[:3], [], *SPARSE[3:]],
    "centred arms": [
        ["", "Day", *DAYS],
        *join_below(
            *([[arm * (i == 1), *r] for i, r in enumerate(list_mice(arm))] for arm in ARMS)
        ),
    ],
    "summaries": [
        ["", "Day", *DAYS],
        *SPARSE[:3],
        *(["", name, *compute_means("Vehicle")] for name in ("Mean", "SD", "n")),
        *SPARSE[3:],
        *(["", name, *compute_means("Drug A")] for name in ("Mean", "SD", "n")),
    ],
    "summaries of unnamed mice": [
        ["", "Day", *DAYS],
        *(
            row
            for arm in ARMS
            for row in [
                *([get_first_label(arm, m), "", *VOLUMES[m]] for m in ARMS[arm]),
                ["", "Mean", *compute_means(arm)],
                ["", "SEM", 3.1, 5.2, 8.8, 12.4],
            ]
        ),
    ],
    "unlabelled means": [
        ["Group", "Mouse", *DAY_NAMES],
        *SPARSE[:3],
        ["", "", *compute_means("Vehicle")],
        ["", "", 3.1, 5.2, 8.8, 12.4],
        *SPARSE[3:],
        ["", "", *compute_means("Drug A")],
    ],
    "measures in rows": [
        ["Group", "Mouse", "", *DAY_NAMES],
        *(
            row
            for arm, mouse, *volumes in SPARSE
            for row in [
                [arm, mouse, "L", 7, 8, 9, 10],
                ["", "", "W", 5, 6, 7, 8],
                ["", "", "V", *volumes],
            ]
        ),
    ],
    "measures under days": [
        ["", "", *interleave(DAY_NAMES, BLANK, BLANK, BLANK)],
        ["Group", "Mouse", *["Length", "Width", "Volume", "BW"] * 4],
        *([a, m, *interleave([7] * 4, [5] * 4, v, WEIGHTS)] for a, m, *v in WIDE),
    ],
    "days centred over measures": [
        ["", "", *interleave(BLANK, DAY_NAMES, BLANK)],
        ["Group", "Mouse", *["Volume", "Length", "Width"] * 4],
        *([a, m, *interleave(v, [7] * 4, [5] * 4)] for a, m, *v in WIDE),
    ],
    "changes between days": [
        ["Group", "Mouse", *interleave(DAY_NAMES, ["% change"] * 4)],
        *([a, m, *interleave(v, [0, 3.5, 12.1, 40.2])] for a, m, *v in WIDE),
    ],
    "replicates under days": [
        ["", *interleave(DAY_NAMES, BLANK, BLANK)],
        *([arm, *interleave(*map(VOLUMES.get, mice))] for arm, mice in ARMS.items()),
    ],
    "numbered replicates": [
        ["Day", *interleave(DAYS, BLANK, BLANK)],
        ["", *[1, 2, 3] * 4],
        *([arm, *interleave(*map(VOLUMES.get, mice))] for arm, mice in ARMS.items()),
    ],
    "arms over repeated days": [
        ["", "Vehicle", "", "", "", "Drug A"],
        ["Day", *DAYS, *DAYS],
        *([f"Mouse {i + 1}", *VOLUMES[NAMES[i]], *VOLUMES[NAMES[i + 3]]] for i in range(3)),
    ],
    "weights in the same rows": [
        ["", "", "Tumor volume", "", "", "", "", "Body weight (g)"],
        ["Group", "Mouse", *DAY_NAMES, "", *DAY_NAMES],
        *([*row, "", *WEIGHTS] for row in WIDE),
    ],
    "relative volumes after": [
        ["", "Day", *DAYS],
        *(["Tumor volume" * (i == 0), r[0], *r[2:]] for i, r in enumerate(SPARSE)),
        *(["Fold change" * (i == 0), r[0], *r[2:]] for i, r in enumerate(RELATIVE)),
    ],
}
DAYS_IN_ROWS = {arm: transpose([["Day", *DAYS], *list_mice(arm)]) for arm in ARMS}
DAYS_IN_COLUMNS = {arm: [["Mouse", *DAY_NAMES], *list_mice(arm)] for arm in ARMS}
RECORDS = {arm: [LONG[0][1:], *(row[1:] for row in list_records([arm]))] for arm in ARMS}
VISITS = [
    [[f"Day {day}"], ["Group", "Mouse", "Volume"], *([a, m, VOLUMES[m][i]] for a, m in MICE)]
    for i, day in enumerate(DAYS)
]
LAYOUTS = {
    **CROSS_TABLES,
    **{f"{name}, transposed": transpose(rows) for name, rows in CROSS_TABLES.items()},
    **{
        f"{name} per arm, {join.__name__}": join(*([[arm], *tables[arm]] for arm in ARMS))
        for name, tables in {
            "rows": DAYS_IN_ROWS,
            "columns": DAYS_IN_COLUMNS,
            "records": RECORDS,
        }.items()
        for join in (join_below, join_beside)
    },
    "arms in the corners": join_below(*([[arm, *DAYS], *list_mice(arm)] for arm in ARMS)),
    "arms in the corners, days in rows": join_beside(
        *(transpose([[arm, *DAY_NAMES], *list_mice(arm)]) for arm in ARMS)
    ),
    "arms over animals": join_beside(*([["", arm], *DAYS_IN_ROWS[arm]] for arm in ARMS), gap=0),
    "sections": [["Mouse", *DAYS], *(r for arm in ARMS for r in [[arm], *list_mice(arm)])],
    "first section as title": [
        ["Vehicle"],
        *DAYS_IN_COLUMNS["Vehicle"],
        [],
        ["Drug A"],
        *list_mice("Drug A"),
    ],
    "sections of days": [
        ["Day", "Mouse 1", "Mouse 2", "Mouse 3"],
        *(r for arm in ARMS for r in [[arm], *DAYS_IN_ROWS[arm][1:]]),
    ],
    "sections of records": [
        LONG[0][1:],
        *(r for a in ARMS for r in [[f"Group: {a}"], *RECORDS[a][1:]]),
    ],
    "arm beside days": [
        ["Group", "Day", "Mouse 1", "Mouse 2", "Mouse 3"],
        *([arm, *row] for arm in ARMS for row in DAYS_IN_ROWS[arm][1:]),
    ],
    "a column per arm": [
        ["Day", "Mouse", *ARMS],
        *(
            [day, i + 1, VOLUMES[NAMES[i]][k], VOLUMES[NAMES[i + 3]][k]]
            for k, day in enumerate(DAYS)
            for i in range(3)
        ),
    ],
    "caption over days": [["", "", "Days after treatment"], ["Group", "No.", *DAYS], *SPARSE],
    "arm after days": [["ID", *DAYS, "Treatment"], *([m, *v, a] for a, m, *v in WIDE)],
    "covariates before days": [
        ["Cage", "Mouse", "Sex", "Start date", "Weight", "Group", *DAYS],
        *([7, m, "F", DATES[i % 4], 20.5 + i, a, *v] for i, (a, m, *v) in enumerate(WIDE)),
    ],
    "visits below": join_below(*VISITS),
    "visits beside": join_beside(*VISITS),
    "visits as sections": [
        VISITS[0][1],
        *(r for d, v in zip(DATES, VISITS, strict=True) for r in [[d], *v[2:]]),
    ],
    "a block per mouse": join_beside(
        *([[a], [m], ["Day", "Volume"], *transpose([DAYS, v])] for a, m, *v in WIDE)
    ),
    "pairs": [
        ["Group", "Mouse", *["Day", "Volume"] * 4],
        *([a, m, *interleave(DAYS, v)] for a, m, *v in WIDE),
    ],
    "sparse records": [
        LONG[0],
        *([get_first_label(a, m) * (d == 0), m * (d == 0), d, v] for a, m, d, v in LONG[1:]),
    ],
    "equivalent columns": [
        ["", "Group", "Treatment", "Ear tag", "Animal", "Date", "Study day", "Tumor.Vol..mm3."],
        *(
            [i, len(a), a, f"T{m}", m, DATES[DAYS.index(d)], d, v]
            for i, (a, m, d, v) in enumerate(LONG[1:])
        ),
    ],
    "unknown headings": [["Gruppe", "Tier", "Day", "Volume"], *LONG[1:]],
    "numbers within cages": [
        ["Group", "Cage", "Mouse", "Day", "Volume"],
        *([a, NAMES.index(m) // 2, NAMES.index(m) % 2 + 1, d, v] for a, m, d, v in LONG[1:]),
    ],
    "measure column": [
        ["Group", "Mouse", "Day", "Parameter", "Value"],
        *([*r[:3], *pair] for r in LONG[1:] for pair in [("TV", r[3]), ("BW", 21), ("Score", 1)]),
    ],
    "measure and unit columns": [
        ["Group", "Mouse", "Day", "Parameter", "Value", "Unit"],
        *([*r[:3], *own] for r in LONG[1:] for own in [("Size", r[3], "mm3"), ("Weight", 21, "g")]),
    ],
    "records over means": join_below(
        LONG, [["Mean", *DAY_NAMES], *([a, *compute_means(a)] for a in ARMS)]
    ),
    "records beside means": join_beside(
        LONG, [["Group", "Day", "Mean", "SEM"], ["Vehicle", 0, 129, 13.9]]
    ),
    "means below": join_below(HEADED, [["Mean"], *([a, "", *compute_means(a)] for a in ARMS)]),
    "means beside": join_beside(
        PRISM, transpose([["Days", *DAYS], *([a, *compute_means(a)] for a in ARMS)])
    ),
    "weights and ratios below": join_below(
        [
            ["Study 7"],
            ["Operator:", "AB", "Start:", "2024-03-04"],
            [],
            ["Tumor volume (mm3)"],
            *HEADED,
        ],
        [["Body weight (g)"], HEADED[0], *([*row[:2], *WEIGHTS] for row in WIDE)],
        [["Relative tumor volume"], HEADED[0], *RELATIVE],
    ),
    **{
        f"panels, {join.__name__}": join(
            [
                ["Fig. 2a", "Cell viability"],
                ["Hours", "Vehicle", "", "Drug A"],
                [0, 1, 1, 1, 1],
                [24, 2.2, 2.1, 1.2, 1.4],
            ],
            [["Fig. 2b", "Tumor growth"], *PRISM],
            [["Fig. 2c", "Tumor weight (g)"], *BAR_CHART],
        )
        for join in (join_below, join_beside)
    },
    "metadata over days in rows": [["Study:", "X1", "Date:", DATES[0], "Operator:", "AB"], *PRISM],
    "untitled ratios beside": join_beside(HEADED, [HEADED[0], *RELATIVE]),
    "another quantity below": join_below(
        [["MC38 tumor volume"], *HEADED],
        [["Lactate"], HEADED[0], *([*r[:2], *WEIGHTS] for r in WIDE)],
    ),
    "days under any heading": [
        ["Group", "Mouse", "variable", "value"],
        *([a, m, f"Day.{d}", v] for a, m, d, v in LONG[1:]),
    ],
    "untitled chart below": join_below(HEADED, BAR_CHART),
    "titled chart beside": join_beside(
        [["Tumor volume"], *PRISM], [["Tumor weight (g)"], *BAR_CHART]
    ),
}


@pytest.fixture
def read_rows(tmp_path):
    def read_rows(rows, **options):
        lines = [",".join(map(str, row)) for row in transpose(transpose(rows))]
        (tmp_path / "study.csv").write_text("\n".join(lines), "utf-8")
        return read_volumes(tmp_path / "study.csv", **options)

    return read_rows


def list_series(volumes):
    groups = volumes.frame.groupby(["arm", "subject", "tumor"])
    return sorted((key[0], list(zip(g["day"], g["volume"], strict=True))) for key, g in groups)


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_the_study(read_rows, name):
    assert list_series(read_rows(LAYOUTS[name])) == EXPECTED


@pytest.mark.parametrize(
    "arms",
    [["0", "10"], ["D", "T"], ["+/+", "-/-"], ["Drug 1", "Drug 2"], ["Control", "Treatment"]],
)
@pytest.mark.parametrize("name", ["sparse arms", "no names, transposed", "sections of records"])
def test_arms_may_be_named_like_headings_or_numbers(read_rows, name, arms):
    def rename_arms(text):
        return str(text).replace("Vehicle", arms[0]).replace("Drug A", arms[1])

    volumes = read_rows([list(map(rename_arms, row)) for row in LAYOUTS[name]])
    assert list_series(volumes) == sorted((rename_arms(arm), own) for arm, own in EXPECTED)


def double_volumes(rows, first_column):
    return [[*row[:first_column], *(2 * v for v in row[first_column:])] for row in rows]


TWO_MODELS = {
    "column": [
        ["Cell line", *LONG[0]],
        *(["MC38", *row] for row in LONG[1:]),
        *(["B16", *row] for row in double_volumes(LONG[1:], 3)),
    ],
    "titles": join_beside([["MC38"], *PRISM], [["B16"], PRISM[0], *double_volumes(PRISM[1:], 1)]),
    "outer labels": [
        ["", "", "", *DAY_NAMES],
        *(["MC38" * (i == 0), *row] for i, row in enumerate(SPARSE)),
        *(["B16" * (i == 0), *row] for i, row in enumerate(double_volumes(SPARSE, 2))),
    ],
}


@pytest.mark.parametrize("name", TWO_MODELS)
def test_tumor_models_are_kept_apart_unless_pooled(read_rows, name):
    totals = read_rows(TWO_MODELS[name]).frame.groupby(["stratum", "treatment", "arm"])["volume"]
    assert totals.sum().to_dict() == {
        (model, arm, f"{model}: {arm}"): factor * sum(sum(VOLUMES[m]) for m in mice)
        for model, factor in (("MC38", 1), ("B16", 2))
        for arm, mice in ARMS.items()
    }
    pooled = read_rows(TWO_MODELS[name], by="none")
    assert pooled.frame.groupby("arm")["subject"].nunique().to_dict() == dict.fromkeys(ARMS, 6)
    assert "divides the animals" in pooled.cautions[0]


def test_a_dividing_column_is_named_and_can_select_or_stratify(read_rows):
    rows = [["Sex", *HEADED[0]], *(["FM"[i % 2], *row] for i, row in enumerate(WIDE))]
    assert "'Sex' divides the animals" in read_rows(rows).cautions[0]
    assert set(read_rows(rows, by="sex").frame["stratum"]) == {"F", "M"}
    selected = read_rows(rows, where={"sex": "f", "Mouse!": "M1,M2"})
    assert set(selected.frame["subject"]) == {"M3", "M5"} and not selected.cautions
    assert "Left out by --where: Sex = 'M'." in selected.notes
    with pytest.raises(InputError, match=r"no row has 'X'. Use one of 'F', 'M'"):
        read_rows(rows, where={"Sex": "X"})


def test_a_dose_column_divides_only_the_arms_with_several_doses(read_rows):
    doses = [0, 0, 10, 10, 50, 50]
    rows = [["Drug" if d else "Vehicle", d, *row[1:]] for d, row in zip(doses, WIDE, strict=True)]
    volumes = read_rows([["Treatment", "Dose (mg/kg)", "Mouse", *DAYS], *rows])
    arms = volumes.frame.groupby("arm")["dose"].first().to_dict()
    assert arms == {"Vehicle": 0, "Drug 10 mg/kg": 10, "Drug 50 mg/kg": 50}
    assert volumes.dose_unit == "mg/kg"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("summaries", "row 5, row 6, row 7, row 11, row 12, row 13"),
        ("summaries, transposed", "column E, column F, column G"),
        ("weights and ratios below", "A23:F29 ('Relative tumor volume') is left out"),
        ("untitled chart below", "The numbers in A9:B12"),
        ("covariates before days", "not used: 'Cage', 'Sex', 'Start date', 'Weight'"),
        ("no caption", "have no heading, and are read as days"),
    ],
)
def test_what_is_left_out_or_assumed_is_named(read_rows, name, message):
    volumes = read_rows(LAYOUTS[name])
    assert message in " ".join(volumes.notes + volumes.cautions)


@pytest.mark.parametrize(
    "name", ["measures under days", "weights in the same rows", "weights and ratios below"]
)
def test_weights_join_their_animals(read_rows, name):
    weights = read_rows(LAYOUTS[name]).weights.groupby(["arm", "subject"])["weight"].agg(list)
    assert weights.to_dict() == dict.fromkeys(MICE, WEIGHTS)


def test_flanks_are_two_tumors_of_one_animal(read_rows):
    rows = [["", "Day", "", *DAYS]]
    for arm, mouse, *volumes in SPARSE:
        rows += [[arm, mouse, "L", *volumes], ["", "", "R", *volumes[::-1]]]
    frame = read_rows(transpose(rows)).frame
    assert frame.groupby("subject")["tumor"].nunique().to_dict() == dict.fromkeys(NAMES, 2)
    assert (
        list(frame.query("subject == 'M5' and tumor == 'right'")["volume"]) == VOLUMES["M5"][::-1]
    )


def test_a_range_selects_one_of_two_untitled_panels(read_rows):
    doubled = [PRISM[0], *double_volumes(PRISM[1:], 1)]
    rows = join_beside([["Fig. 1a"], *doubled], [["Fig. 1b"], *PRISM])
    with pytest.raises(InputError, match=r"fig1a \(A2:G6\), fig1b \(I2:O6\).*--sheet"):
        read_rows(rows)
    assert list_series(read_rows(rows, sheet="I2:O6")) == EXPECTED


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([["Day", "Vehicle", ""], ["", "Mean", "SEM"], [0, 99, 5], [4, 150, 9]], "only means"),
        ([["Tumor area (mm2)"], *PRISM], "unit 'mm2' is unknown"),
        ([["Relative tumor volume"], *PRISM], "titled 'Relative tumor volume'"),
        (join_below(PRISM, [PRISM[0], *double_volumes(PRISM[1:], 1)]), "two tables, select one"),
        ([["Group", "Day", "Volume"], *([a, d, v] for a, _, d, v in LONG[1:])], "like the subject"),
        ([["Mouse", "Day"], *(row[1:3] for row in LONG[1:])], "like the volume"),
        ([["Group", "Mouse", "Initial", *DAYS[1:]], *WIDE], "'Initial'.*its day is unclear"),
        ([[*LONG[0], "Arm"], *([*r, r[1] in "M1M4"] for r in LONG[1:])], "could both be the arm"),
    ],
)
def test_an_ambiguous_layout_is_rejected_with_its_cause(read_rows, rows, message):
    with pytest.raises(InputError, match=message):
        read_rows(rows)
