import copy
import subprocess
import sys
from typing import Literal

import numpy as np
import pandas as pd
import pytest
import torch
from pydantic import ValidationError

from netsim.core.errors import InputError
from netsim.learning.data import Dataset, Loaded, arrays
from netsim.learning.data.base import Data
from netsim.learning.data.kinds import Arrays, Csv, Digits, Npz, QoeSynthetic

CPU = torch.device("cpu")
X, Y = np.arange(20.0).reshape(10, 2), np.arange(10) % 2


def assert_same(first, second, nodes=2):
    first, second = (data.federate(0, 0, nodes, CPU) for data in (first, second))
    assert torch.equal(first.samples.x, second.samples.x) and torch.equal(first.samples.y, second.samples.y)
    assert [rows.tolist() for rows in (*first.train, *first.test)] == [
        r.tolist() for r in (*second.train, *second.test)
    ]
    assert first.names == second.names


def test_kinds_register_and_digits_load_without_slow_imports():
    code = """
import sys
from netsim.learning.data.base import Data
assert {"mnist", "fashion_mnist", "cifar10", "digits", "npz", "csv", "qoe_synthetic", "arrays"} <= set(Data.kinds)
Data.model_validate("digits").pool()
assert not {"torch", "pandas", "sklearn", "scipy"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_digits_equal_scikit_learn():
    from sklearn.datasets import load_digits

    samples, digits = Digits().federate(0, 0, 1, CPU).samples, load_digits()
    np.testing.assert_array_equal(samples.x, digits.images[:, None] / 16)
    np.testing.assert_array_equal(samples.y, digits.target)
    assert (samples.x.dtype, samples.y.dtype, samples.classes, samples.row_bytes) == (
        torch.float32,
        torch.int64,
        10,
        65,
    )


def test_repetitions_and_partitions_share_their_samples():
    assert Digits().federate(0, 0, 3, CPU).samples is Digits(partition="shards").federate(5, 1, 9, CPU).samples


@pytest.mark.parametrize("standardise", [False, True])
def test_samples_lie_on_the_device(standardise):
    samples = Digits(standardise=standardise).federate(0, 0, 2, torch.device("meta")).samples
    assert samples.x.is_meta and samples.y.is_meta


def test_gpu_samples_equal_cpu_samples(cuda):
    assert torch.equal(Digits().federate(0, 0, 2, cuda).samples.x.cpu(), Digits().federate(0, 0, 2, CPU).samples.x)


def test_scaling_uses_the_training_rows_only():
    from sklearn.preprocessing import StandardScaler

    x = np.c_[np.random.default_rng(0).lognormal(size=50), np.full(50, 0.1), 1e9 + np.arange(50)]
    federation = Arrays(x=x, y=np.arange(50) % 2, standardise=True, train_rows=30).federate(0, 3, 4, CPU)
    expected = StandardScaler().fit(x[np.concatenate(federation.train)]).transform(x)
    np.testing.assert_allclose(federation.samples.x, expected, atol=1e-5)
    assert federation.samples.row_bytes == 3 * 4 + 1


def test_a_plug_in_implements_one_method_and_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(Data, "kinds", dict(Data.kinds))
    loads = []

    class Parity(Dataset):
        kind: Literal["parity"] = "parity"
        rows: int = 10

        def load(self):
            loads.append(self.rows)
            return Loaded(np.arange(self.rows), np.arange(self.rows) % 2)

    for rows in (10, 10, 20, 10, 30, 40, 10):
        federation = Data.model_validate({"kind": "parity", "rows": rows}).federate(0, 0, 2, CPU)
        assert federation.samples.x.shape == (rows, 1)
    assert loads == [10, 20, 30, 40, 10]


def test_synthetic_qoe_has_the_statistics_of_table_2():
    x, y, _, _, groups, *_ = QoeSynthetic().load()
    members = [x[groups == group] for group in range(3)]
    assert [len(rows) for rows in members] == [160, 136, 122]
    means, deviations = [rows.mean(0) for rows in members], [rows.std(0, ddof=1) for rows in members]
    np.testing.assert_allclose(means, [[376, 161.2, 15.8], [361.4, 165, 15.8], [365.1, 158, 16.4]], atol=0.05)
    np.testing.assert_allclose(deviations, [[347.9, 19.4, 7.2], [351.7, 12.9, 9.9], [353.7, 11.5, 9.5]], atol=0.05)
    assert [rows.min(0).tolist() for rows in members] == [[32, 3, 6], [32, 138, 6], [32, 126, 5]]
    assert [rows.max(0).tolist() for rows in members] == [[1024, 247, 49], [1024, 214, 77], [1024, 214, 73]]
    np.testing.assert_allclose([y[groups == group].mean() for group in range(3)], [0.5, 0.6, 0.7], atol=0.005)
    assert [len(rows) for rows in QoeSynthetic(test_share=0.4).federate(0, 0, 3, CPU).train] == [96, 82, 73]
    assert "synthetic" in QoeSynthetic.label


@pytest.mark.parametrize("split", [{}, {"x_test": X[:4], "y_test": Y[:4], "groups_test": list("abab")}])
def test_saved_arrays_read_back_alike(tmp_path, split):
    data = Arrays(x=torch.tensor(X, requires_grad=True), y=Y, groups=list("aaaaabbbbb"), test_share=0.4, **split)
    assert_same(data, data.save(tmp_path / "rows.npz"))
    assert data.federate(0, 0, 2, CPU).names == ["a", "b"]


def test_arrays_are_copied_and_serialise_as_digests():
    x = X.copy()
    data = Arrays(x=x, y=Y)
    x[0, 0] = 7
    assert data == Arrays(x=X, y=Y) != Arrays(x=x, y=Y)
    assert data.federate(0, 0, 1, CPU).samples.x[0, 0] == 0
    np.testing.assert_array_equal(Data.model_validate(copy.deepcopy(data.model_dump())).load().x, X)
    with pytest.raises(ValidationError, match="npz"):
        Data.model_validate(data.model_dump(mode="json"))


def test_npz_with_long_doubles_byte_labels_and_names_in_two_cases(tmp_path):
    x = np.arange(4, dtype=np.longdouble)
    np.savez(tmp_path / "a.npz", x=x, X=-x, y=np.char.encode(["été", "hiver", "hiver", "été"], "utf-8"))
    samples = Npz(path=tmp_path / "a.npz").pool().samples(CPU)
    assert samples.x.flatten().tolist() == [0, 1, 2, 3] and samples.y.tolist() == [1, 0, 0, 1]


def test_npz_images_and_labels(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(9, 5, 6, 3), dtype=np.uint8)
    labels = np.array([[5], [1], [3]] * 3)
    np.savez(tmp_path / "a.npz", X_train=images[:6], y_train=labels[:6], X_test=images[6:], y_test=labels[6:])
    federation = Npz(path=tmp_path / "a.npz").federate(0, 0, 1, CPU)
    np.testing.assert_allclose(federation.samples.x, images.transpose(0, 3, 1, 2) / 255, rtol=1e-6)
    assert federation.samples.x.is_contiguous()
    assert federation.samples.y.tolist() == [2, 0, 1] * 3
    assert sorted(federation.test[0]) == [6, 7, 8]


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({"x": X, "labels": Y}, "no array y; it holds x, labels"),
        ({"x_train": X, "y_train": Y, "x_test": X}, "no array y_test"),
        ({"x": X, "y": Y[:9]}, "one value for each of 10 rows"),
        ({"x": X, "y": np.eye(2)[Y]}, r"y has shape \(10, 2\)"),
        ({"x": np.where(X == 7, np.nan, X), "y": Y}, r"x\[3, 1\] is nan"),
        ({"x": X * 1e300, "y": Y}, r"x\[0, 1\].*no finite float32"),
        ({"x": X.astype(str), "y": Y}, "real numbers"),
        ({"x": X[:0], "y": Y[:0]}, "x has shape"),
        ({"x": X, "y": Y / 2}, "label 0.5 is no class"),
        ({"x": X, "y": Y * 0}, "two classes"),
        ({"x": X, "y": Y.astype(object)}, "Python objects"),
        ({"x": X, "y": Y, "x_test": X[:, :1], "y_test": Y}, "but test rows are"),
        ({"x": X, "y": Y, "x_test": X.astype(np.uint8), "y_test": Y}, "but test rows are uint8"),
    ],
)
def test_bad_archives_are_refused(tmp_path, stored, message):
    np.savez(tmp_path / "a.npz", **stored)
    with pytest.raises(InputError, match=rf"a\.npz.*{message}"):
        Npz(path=tmp_path / "a.npz").pool()


def test_damaged_and_oversized_archives_are_refused(tmp_path, monkeypatch):
    path = tmp_path / "a.npz"
    np.savez(path, x=X, y=Y)
    monkeypatch.setattr(arrays, "MAX_BYTES", 100)
    with pytest.raises(InputError, match="over the limit"):
        Npz(path=path).pool()
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(InputError, match="damaged"):
        Npz(path=path).pool()


RATINGS = "user,rate,stall time,MOS\n" + "".join(
    f"{row % 4},{row}.25,{row * row},{row % 9 / 2 + 1}\n" for row in range(20)
)


def ratings(folder, content=RATINGS, name="r.csv", **keys):
    (folder / name).write_bytes(content.encode())
    return Csv(**{"path": folder / name, "label": "MOS", "threshold": 3.5, "group": "user"} | keys)


def test_csv_columns_become_features_labels_and_groups(tmp_path):
    federation = ratings(tmp_path, standardise=False).federate(0, 0, 2, CPU)
    assert federation.samples.x.tolist() == [[row + 0.25, row * row] for row in range(20)]
    assert federation.samples.y.tolist() == [row % 9 >= 5 for row in range(20)]
    assert federation.names == ["0 to 1", "2 to 3"]
    assert ratings(tmp_path, partition="iid").federate(0, 0, 9, CPU).names is None


@pytest.mark.parametrize(
    "content",
    [
        RATINGS.replace(",", ";").replace(".", ","),
        RATINGS.replace(",", "\t"),
        "\ufeff" + RATINGS.replace("\n", "\r\n"),
        RATINGS.replace("user,rate,stall time,MOS", " User ,RATE,Stall_Time, mos"),
        "Ratings, spring\n\n" + RATINGS.replace("\n", "\n\n,,,\n"),
    ],
)
@pytest.mark.parametrize("features", [None, ["rate", "stall time"]])
def test_saved_forms_of_a_csv_give_the_same_federation(tmp_path, content, features):
    assert_same(ratings(tmp_path), ratings(tmp_path, content, "saved.csv", features=features))


@pytest.mark.parametrize(
    ("content", "keys", "message"),
    [
        (RATINGS, {"features": ["rat"]}, "row 1: unknown column 'rat'; did you mean 'rate'"),
        (RATINGS.replace("\n2,2.25", "\n2,"), {}, "row 4, column 'rate': the cell is empty"),
        (RATINGS.replace("\n2,2.25", "\n2,fast"), {}, "row 4, column 'rate': 'fast' is not a number"),
        (RATINGS.replace("\n2,2.25", "\n2,1e99"), {}, "row 4, column 'rate': .*too large"),
        (RATINGS, {"threshold": None}, "row 3, column 'MOS': 1.5 is no class; set threshold"),
        (RATINGS, {"threshold": 35}, "leaves one class only, since 'MOS' runs from 1 to 5"),
        (RATINGS, {"features": ["rate", "mos"]}, "the label 'MOS' is among the features"),
        ("user,MOS\n1,2\n", {}, "no column is left"),
        ("user,a,MOS\n1,1,good\n1,2,Good\n1,3,good\n", {"threshold": None}, "row 3.*'Good' is written 'good'"),
    ],
)
def test_csv_faults_name_their_place(tmp_path, content, keys, message):
    with pytest.raises(InputError, match=rf"r\.csv.*{message}"):
        ratings(tmp_path, content, **keys).pool()


def test_a_changed_file_is_read_again(tmp_path):
    data = ratings(tmp_path)
    assert data.pool() is data.pool()
    data.path.write_text(RATINGS + "0,1,1,1\n")
    assert len(data.pool().y) == 21


def test_real_ratings_equal_pandas(shared_data):
    import pandas as pd

    path, features = shared_data / "qoe" / "poqemon.csv", ["QoA_VLCbitrate", "QoA_BUFFERINGtime", "QoS_type"]
    data, frame = Csv(path=path, label="MOS", threshold=3.5, features=features, group="user_id"), pd.read_csv(path)
    np.testing.assert_allclose(data.pool().x, frame[features])
    np.testing.assert_array_equal(data.pool().y, frame.MOS >= 3.5)
    federation = data.federate(0, 0, 3, CPU)
    users = [frame.user_id[np.r_[rows]] for rows in zip(federation.train, federation.test, strict=True)]
    assert users[0].max() < users[1].min() and users[1].max() < users[2].min()
    assert all(abs(len(rows) - 1543 / 3) <= frame.user_id.value_counts().max() for rows in users)


@pytest.mark.parametrize("gap", [None, np.nan, pd.NA])
@pytest.mark.parametrize("holder", [list, pd.Series])
def test_a_missing_text_label_is_no_class_of_its_own(gap, holder):
    with pytest.raises(ValidationError, match=r"the value at \[8\] is missing"):
        Arrays(x=X, y=holder(["a", "b"] * 4 + [gap, "b"]))


def test_arrays_of_bfloat16_and_of_dates():
    days = np.datetime64("2020-01-01") + (np.arange(10) // 5).astype("timedelta64[D]")
    federation = Arrays(x=torch.tensor(X).bfloat16(), y=Y, groups=days).federate(0, 0, 2, CPU)
    np.testing.assert_array_equal(federation.samples.x, X)
    assert federation.names == ["2020-01-01", "2020-01-02"]
