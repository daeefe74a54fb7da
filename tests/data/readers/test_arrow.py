import io
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tpukit.errors import UsageError


def parquet(columns, **options):
    content = io.BytesIO()
    pq.write_table(pa.table(columns), content, **options)
    return content.getvalue()


@pytest.mark.parametrize("name", ["a.parquet", "a.parquet.gz", "train-00000-of-00001.parquet"])
def test_rows_come_in_order_across_row_groups(read, write, name):
    texts = [f"é{number}" for number in range(2500)]
    labels = [None, *range(1, 2500)]
    path = write(name, parquet({"label": labels, "text": texts}, row_group_size=700))
    examples = read(path)
    assert examples == list(zip(texts, labels, strict=True))
    assert {type(label) for _, label in examples[1:]} == {int}


def test_lists_and_categories(read, write):
    columns = {"input_ids": [[1, 2], [3]], "label": pa.array(["b", "a"]).dictionary_encode()}
    assert read(write("a.parquet", parquet(columns))) == [([1, 2], "b"), ([3], "a")]


def test_a_null_text_is_empty(read, write):
    assert read(write("a.parquet", parquet({"text": ["a", None]}))) == [("a",), ("",)]


def test_pandas_name_for_compressed_pages_is_not_taken_for_gzip(read, write):
    assert read(write("a.parquet.gzip", parquet({"text": ["a"]}, compression="gzip"))) == [("a",)]


def test_a_damaged_file_is_named(read, write):
    whole = parquet({"text": [str(number) for number in range(1000)]})
    for content in (b"", whole[:-10], whole[:4] + b"\xff" * 40 + whole[44:]):
        with pytest.raises(UsageError, match=r"a\.parquet is corrupt or cut off"):
            read(write("a.parquet", content))


def test_a_databases_decimals_are_numbers(read, tmp_path):
    table = pa.table({"text": ["a", "b"], "label": [Decimal("4.50"), Decimal("1.00")]})
    pq.write_table(table, tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet", form="number") == [("a", 4.5), ("b", 1.0)]
    assert read(table.slice(1).to_pandas()) == [("b", 1)]
