"""IBSI phantom.

The digital phantom goes through `run_glioblastoma_features`, with its stored voxels and its six
grey levels. A value passes within the IBSI's tolerance, or at three significant digits where that
is 0. Wavelet features have no reference value for this phantom.
"""

import pandas as pd

from benchmarks.harness import Row, data
from difftumor.studies.glioblastoma import run_glioblastoma_features

# For each family: the form of the reference table's tags, and the tag of each IBSI code.
TAGS = {
    "MORPHOLOGY": (
        "morph_{}",
        """RNU0:volume YEKZ:vol_approx C0JK:area_mesh 2PR5:av SKGS:comp_1 BQWJ:comp_2 KRCK:sph_dispr
        QCFX:sphericity 25C7:asphericity L0JK:diam TDIC:pca_maj_axis P9VJ:pca_min_axis
        7J51:pca_least_axis Q3CK:pca_elongation N17B:pca_flatness PBX1:vol_dens_aabb
        R59B:area_dens_aabb ZH1A:vol_dens_ombb IQYR:area_dens_ombb 6BDE:vol_dens_aee
        RDD2:area_dens_aee SWZ1:vol_dens_mvee BRI8:area_dens_mvee R3ER:vol_dens_conv_hull
        7T7F:area_dens_conv_hull""",
    ),
    "INTENSITY": (
        "stat_{}",
        """Q4LE:mean ECT3:var KE2A:skew IPH6:kurt Y12H:median 1GSF:min QG58:p10 8DWT:p90 84IY:max
        SALO:iqr 2OJQ:range 4FUA:mad 1128:rmad N72L:medad 7TET:cov 9S40:qcod N8CA:energy
        5ZWQ:rms""",
    ),
    "HISTOGRAM": (
        "ih_{}",
        """X6K6:mean CH89:var 88K1:skew C3I7:kurt WIFQ:median 1PR8:min 1PR:p10 GPMT:p90 3NCY:max
        AMMC:mode WR0O:iqr 5Z3W:range D2ZX:mad WRZB:rmad 4RNL:medad CWYJ:cov SLWD:qcod TLU2:entropy
        BJ5W:uniformity 12CE:max_grad 8E6O:max_grad_g VQB3:min_grad RHQZ:min_grad_g""",
    ),
    "GLCM": (
        "cm_{}_3D_comb",
        """GYBY:joint_max 60VM:joint_avg UR99:joint_var TU9B:joint_entr TF7R:diff_avg D3YU:diff_var
        NTRS:diff_entr ZGXS:sum_avg OEEB:sum_var P6QZ:sum_entr 8ZQL:energy ACUI:contrast
        8S9J:dissimilarity IB1Z:inv_diff NDRX:inv_diff_norm WF0Z:inv_diff_mom
        1QCO:inv_diff_mom_norm E8JP:inv_var NI2N:corr QWB0:auto_corr DG8W:clust_tend
        7NFM:clust_shade AE86:clust_prom R8DG:info_corr1 JN9H:info_corr2""",
    ),
    "GLRLM": (
        "rlm_{}_3D_comb",
        """22OV:sre W4KF:lre V3SW:lgre G3QZ:hgre HTZT:srlge GD3A:srhge IVPO:lrlge 3KUM:lrhge
        R5YN:glnu OVBL:glnu_norm W92Y:rlnu IC23:rlnu_norm 9ZK5:r_perc 8CE5:gl_var SXLW:rl_var
        HJ9O:rl_entr""",
    ),
    "GLSZM": (
        "szm_{}_3D",
        """P001:sze 48P8:lze XMSY:lgze 5GN9:hgze 5RAI:szlge HW1V:szhge YH51:lzlge J17V:lzhge
        JNSA:glnu Y1RO:glnu_norm 4JP3:zsnu VB3A:zsnu_norm P30P:z_perc BYLV:gl_var 3NSA:zs_var
        GU8N:zs_entr""",
    ),
    "NGTDM": (
        "ngt_{}_3D",
        "QCDE:coarseness 65HE:contrast NQ30:busyness HDEZ:complexity 1X9X:strength",
    ),
}


def compare(folder):
    """Whether each feature with a reference value passes. An unknown feature raises KeyError."""
    case = {"t1": folder / "phantom.nii.gz", "mask": folder / "mask.nii.gz"}
    result = run_glioblastoma_features(case, voxel_size=0, bins=6, normalize=False, workers=1)
    reference = pd.read_csv(folder / "reference_values.csv", index_col="tag")
    passed = {}
    for name, value in result.tables["features"].iloc[0].items():
        family, *_, code = name.split("_") * 2
        if family in ("case", "HISTO", "WAVELET"):
            continue
        form, pairs = TAGS.get(family, ("morph_{}", "WT:vol_approx"))
        tag = form.format(dict(pair.split(":") for pair in pairs.split())[code])
        expected, tolerance = reference.loc[tag, ["reference value", "tolerance"]]
        if tolerance > 0:
            passed[name] = abs(value - expected) <= tolerance
        elif pd.notna(expected):
            passed[name] = f"{value:.3g}" == f"{expected:.3g}"
    return pd.Series(passed)


def run():
    passed = compare(data("glioblastoma", "ibsi"))
    yield Row(
        "features that match their reference value", f"{passed.sum()} of {len(passed)}", "all"
    )
