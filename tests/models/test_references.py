"""Against R's pls, MASS, mixOmics and sparseLDA, SIMCA-P, and published Tennessee Eastman rates."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from softsense.models import LDA, MLR, PCA, PCR, PLS, PLSDA, SparseLDA, SparsePLSDA, cross_validate
from softsense.models.limits import t2_limit


def assert_close(actual, expected, tolerance=1e-8):
    assert_allclose(np.squeeze(actual), np.squeeze(expected), atol=tolerance * np.abs(expected).max(), rtol=0)


def assert_close_up_to_sign(actual, expected, tolerance=1e-8):
    actual, expected = np.asarray(actual), np.reshape(expected, np.shape(actual))
    assert_close(actual * np.sign((actual * expected).sum(0)), expected, tolerance)


@pytest.mark.parametrize("scaling", ["centred", "scaled"])
@pytest.mark.parametrize("name", ["gasoline", "yarn", "oliveoil"])
@pytest.mark.parametrize("method", ["kernelpls", "oscorespls", "simpls", "pcr_svdpc"])
def test_r_pls(reference, name, scaling, method):
    r_output, table = reference(f"r_pls_{name}_{scaling}")
    y = table[np.ravel(r_output["y"])]
    x = table.drop(columns=[*y, "train"], errors="ignore").select_dtypes("number")
    method_output = r_output["methods"][method]

    def create_model(n_components):
        algorithm = {"kernelpls": "kernel", "oscorespls": "nipals", "simpls": "simpls"}.get(method)
        if algorithm:
            return PLS(n_components, scale=r_output["scale_x"], scale_y=False, algorithm=algorithm)
        return PCR(n_components, scale=r_output["scale_x"])

    for n_components, fitted in method_output["fitted"].items():
        assert_close(create_model(int(n_components)).fit(x, y).predict(x), fitted, 1e-7)
    for split, segments in (("blocks", "consecutive"), ("interleaved", "interleaved")):
        validation = cross_validate(create_model(r_output["ncomp"]), x, y, split=split)
        expected = method_output["cv"][segments]
        assert_close(validation.press.T, expected["press"], 1e-6)
        assert_close(validation.q2.T, np.atleast_2d(expected["r2_cv"])[:, 1:], 1e-6)
        for n_components, variances in expected.get("var_jack", {}).items() if scaling == "centred" else ():
            assert_close(
                validation.jackknife(int(n_components)).coefficients.standard_error ** 2, variances, 1e-6
            )


def test_r_lm(reference):
    r_output, table = reference("r_lm_cheddar")
    x, y = table[r_output["terms"][1:]], table["Taste"]
    model = MLR().fit(x, y)
    assert_close(
        model.summary()[["estimate", "standard_error", "p"]].T,
        [r_output["estimate"], r_output["std_error"], r_output["p"]],
    )
    assert_close([model.standard_error_, model.score(x, y)], [r_output["sigma"], r_output["r2"]])
    assert_close(cross_validate(MLR(), x, y, folds=len(x)).press.loc[3], r_output["press_loo"])


@pytest.mark.parametrize("name", ["iris", "fgl"])
def test_r_lda(reference, name):
    r_output, table = reference(f"r_lda_{name}")
    x = table[r_output["x"]]
    model = LDA(shrinkage=0).fit(x, table[r_output["label"]])
    assert_close(
        pd.DataFrame(model.predict_proba(x), columns=model.classes_)[r_output["classes"]],
        r_output["posterior"],
    )
    assert_close_up_to_sign(model.transform(x), r_output["scores"])
    assert_close(np.sqrt(model.f_statistics_), r_output["svd"])


def test_mixomics_pls_da(reference):
    r_output, table = reference("r_mixomics_plsda_srbct")
    x, y = table.drop(columns="class"), table["class"]
    model = PLSDA(3, rule="largest").fit(x, y)
    assert_close_up_to_sign(model.transform(x), r_output["scores"], 1e-5)
    assert_close(model.vip_, r_output["vip_ncomp3"], 1e-5)
    assert_close(
        pd.DataFrame(model.predict_indicators(x), columns=model.classes_)[r_output["classes"]],
        r_output["yhat_ncomp3"],
        1e-5,
    )
    predicted = cross_validate(model, x, y, split="interleaved").predictions.idxmax(axis=1)
    assert list(predicted) == r_output["cv"]["max.dist"]["class_ncomp3"]


def test_mixomics_sparse_pls_da(reference):
    r_output, table = reference("r_mixomics_splsda_srbct")
    x, y = table.drop(columns="class"), table["class"]
    for expected in r_output["models"]:
        model = SparsePLSDA(3, keep=expected["keepX"]).fit(x, y)
        assert_close_up_to_sign(model.transform(x), expected["scores"], 1e-5)
        for (_, weights), selected in zip(model.weights_.items(), expected["selected"], strict=True):
            assert set(weights.index[weights != 0]) == set(selected["name"])


def test_r_sparse_lda_error_counts(reference, shared_data):
    for expected in reference("r_sparselda")[0]["models"]:
        table = pd.read_csv(shared_data / expected["data"])
        x, y = table.select_dtypes("number"), table.select_dtypes(exclude="number").iloc[:, 0]
        test = np.arange(len(x)) % 3 == 2
        model = SparseLDA(keep=-expected["stop"]).fit(x[~test], y[~test])
        assert (model.predict(x[test]) != y[test]).sum() <= max(
            run["test_errors"] for run in expected["runs"]
        ) + 1


@pytest.mark.parametrize("algorithm", ["kernel", "nipals"])
def test_simca_on_ldpe(reference, shared_data, algorithm):
    def read_simca_matrix(name):
        return np.loadtxt(shared_data / f"reference/simca_ldpe/{name}.csv", delimiter=",")

    table = pd.read_csv(shared_data / "openmv/LDPE.csv", index_col=0)
    x, y, expected = table.iloc[:, :14], table.iloc[:, 14:], reference("simca")[0]["ldpe"]
    model = PLS(6, algorithm=algorithm).fit(x, y)
    matrices = {"W": model.weights_, "P": model.loadings_, "R": model.rotations_, "C": model.y_loadings_}
    for name, values in (matrices | {"T": model.transform(x), "U": model.y_scores(x, y)}).items():
        assert_close_up_to_sign(values, read_simca_matrix(name), 1e-4)
    assert_allclose(model.predict(x), read_simca_matrix("Yhat_A6"), rtol=1e-4)
    assert_close(model.diagnose(x).t2, read_simca_matrix("Hotellings_T2_A6"), 1e-4)
    assert_close(PLS(3).fit(x, y).diagnose(x).t2, read_simca_matrix("Hotellings_T2_A3"), 1e-4)
    assert_close(np.sqrt(model.score_variances_), expected["sd_t"], 1e-5)
    limits = [t2_limit(6, 54, confidence, new=False) for confidence in (0.95, 0.99)]
    assert_close(limits, [expected["t2_limit_95"], expected["t2_limit_99"]], 1e-5)
    assert_close(model.vip_, np.array(reference("r_mixomics_vip_ldpe")[0]["vip"])[:, 5], 1e-5)


def test_simca_on_small_cases(reference):
    cases = reference("simca")[0]
    for name, n_components in (("model_simca_1_component", 1), ("simca_2_components", 2)):
        case = cases[name]
        model = PLS(n_components).fit(case["X"], case["y"])
        assert_close(model.predict(case["X"]), case["expected_y_predicted"], 1e-4)
        assert_close(model.diagnose(case["X"]).t2, case["Tsq"], 1e-4)
        assert_allclose([model.r2x_, model.r2y_], np.reshape([case["R2X"], case["R2Y"]], (2, -1)), atol=1e-5)
    case = cases["vip_calculation"]
    x, y = np.array(case["X"])[:, :4], np.array(case["X"])[:, 4]
    for a in range(3):
        model = PLS(a + 1).fit(x, y)
        assert_close(model.vip_, case["expected_vip"][a], 1e-5)
        assert_close(model.coef_, case["expected_coefficiencts_unscaled"][a], 1e-5)
        assert_close(model.r2x_by_variable_[:, a], case["r2_per_variable"][a], 1e-5)


def test_pca_on_spectra_and_on_wolds_example(reference, shared_data):
    cases = reference("simca")[0]
    spectra = pd.read_csv(shared_data / "openmv/tablet-spectra.csv", header=None)
    assert_close(
        np.sqrt(PCA(4).fit(spectra.iloc[:, 1:]).score_variances_),
        cases["tablet_spectra_R_prcomp"]["sdev"],
        1e-5,
    )
    assert_close(PCA(2).fit(cases["wold1987"]["X"]).loadings_.T, cases["wold1987"]["loadings"], 1e-4)


def test_textbook_pca_gives_yins_rates_on_tennessee_eastman(reference, shared_data):
    def read_run(name):
        return pd.read_csv(shared_data / f"tep/{name}.csv.gz").filter(regex=r"xmv|xmeas_(1?\d|2[012])$")

    def compute_alarm_percent(rows):
        return 100 * (model.diagnose(rows, 0.99, "textbook").status == "abnormal").mean()

    yin, model = reference("published_tep")[0]["yin2012"], PCA(9).fit(read_run("d00"))
    rates = [compute_alarm_percent(read_run(f"d{fault:02d}_te")[160:]) for fault in range(1, 22)]
    assert model.n_features_in_ == 33
    assert_allclose(rates, yin["detection_percent"]["pca"], atol=1)
    assert compute_alarm_percent(read_run("d00_te")[160:]) == pytest.approx(
        yin["false_alarm_percent"]["pca"], abs=0.01
    )
