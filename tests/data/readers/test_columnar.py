import pickle
import random
from datetime import date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest
from pyarrow import feather, parquet

from raytrain_app import JobError
from raytrain_app.data.rows import Struct
from tests.data.readers.reading import ROWS, opened, read


def test_values_become_those_of_json(tmp_path):
    columns = {
        "turns": [[{"on": date(2024, 1, 2)}, {"cost": Decimal("1.50")}]],
        "at": [datetime(2024, 1, 2, 3, 4)],
        "small": pa.array([0.1], pa.float32()),
        "map": pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int8())),
        "label": pa.array(["a"]).dictionary_encode(),
        "mixed": pa.array(['{"a": [1]}'], pa.json_()),
        "raw": [b"\xff"],
    }
    parquet.write_table(pa.table(columns), tmp_path / "a")
    (row,) = pickle.loads(pickle.dumps(list(opened(tmp_path / "a").rows())))
    turns = [{"on": "2024-01-02", "cost": None}, {"on": None, "cost": "1.50"}]
    assert list(row.columns.values()) == [turns, "2024-01-02 03:04:00", 0.1, {"k": 1}, "a", {"a": [1]}, b"\xff"]
    assert type(row.columns["turns"][0]) is Struct and row.place.endswith("a, row 1")


@pytest.mark.parametrize("seed", range(6))
def test_random_rows_come_back_in_order(tmp_path, seed):
    rng = random.Random(seed)
    table = [{"text": rng.choice([None, "é", str(n)]), "ids": [n] * rng.randrange(3)} for n in range(700)]
    if seed % 2:
        parquet.write_table(pa.Table.from_pylist(table), tmp_path / "a", row_group_size=rng.randint(1, 700))
    else:
        feather.write_feather(pa.Table.from_pylist(table), tmp_path / "a", chunksize=rng.randint(1, 700))
    assert read(tmp_path / "a") == table


def test_a_file_cut_short_is_refused(tmp_path):
    parquet.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    (tmp_path / "a.parquet").write_bytes((tmp_path / "a.parquet").read_bytes()[:-20])
    with pytest.raises(JobError, match="cut short, damaged or not Parquet"):
        read(tmp_path / "a.parquet")


def test_folders_saved_by_datasets(tmp_path):
    from datasets import Dataset, DatasetDict

    splits = DatasetDict(train=Dataset.from_list(ROWS), test=Dataset.from_list(ROWS[:1]))
    splits.save_to_disk(tmp_path, num_shards={"train": 2, "test": 1})
    Dataset.load_from_disk(tmp_path / "train").map(dict)  # leaves a cache file beside the data
    assert read(tmp_path) == read(tmp_path / "train") == ROWS
    assert read(tmp_path, split="test") == ROWS[:1]
    with pytest.raises(JobError, match=r"data\.eval: .* has several splits; choose train or test"):
        read(tmp_path, key="data.eval")
    with pytest.raises(JobError, match="has no split tset; did you mean test"):
        read(tmp_path, split="tset")
