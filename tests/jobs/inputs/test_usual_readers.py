"""Tables give the rows that pandas, DuckDB and pyarrow give, or an error that names the file and the row."""

import datetime
import itertools

import duckdb
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets.packaged_modules.csv.csv import CsvConfig

import shardmill
from shardmill import DataError
from shardmill.jobs.inputs.hub import _card_options
from shardmill.loaders import Records, TokenDocuments
from tests.helpers import HERE, SAMPLES, expected_ids, run, stored, write_rows, write_texts

QUESTIONS = [
    "Which river runs past the old salt mine?",
    "Which bird builds its nest under the eaves of the mill?",
]


@pytest.fixture
def read(tmp_path):
    numbers = itertools.count()

    def rows_of(inputs, **options):
        return list(Records(shardmill.records(inputs, out=tmp_path / f"out-{next(numbers)}", **options, **HERE).path))

    return rows_of


def by_duckdb(table):
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        result = connection.sql(f"select * from {table}")
        return [dict(zip(result.columns, row, strict=True)) for row in result.fetchall()]


def write_table(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


class TestLeftovers:
    @pytest.mark.parametrize("pattern", ["", "**/*.parquet"])
    @pytest.mark.parametrize("folder", ["_temporary", "_old"])
    def test_a_failed_attempt_is_passed_over_and_named(self, tmp_path, folder, pattern):
        for name in ("part-0", f"{folder}/0/part-0", f"{folder}/1/part-0"):
            write_table(tmp_path / f"in/{name}.parquet", {"text": ["one cat", "un chat"]})
        summary = shardmill.records(tmp_path / "in" / pattern, out=tmp_path / "out", **HERE)
        assert list(Records(summary.path)) == pd.read_parquet(tmp_path / "in").to_dict("records")
        assert summary.passed_over == [f"{tmp_path}/in/{folder}/"]

    def test_other_folders_with_an_underscore_and_one_that_is_named_are_read(self, tmp_path, read):
        write_text(tmp_path / "in/_posts/a.md", "a post")
        write_texts(tmp_path / "in/_temporary/a.jsonl", ["an attempt"])
        assert read(tmp_path / "in") == [{"text": "a post"}]
        assert read(tmp_path / "in/_temporary") == [{"text": "an attempt"}]

    def test_a_delta_table_is_refused_unless_a_pattern_names_its_files(self, tmp_path, read):
        for name in ("part-0", "_delta_log/0.checkpoint"):
            write_table(tmp_path / f"in/{name}.parquet", {"text": [name]})
        with pytest.raises(DataError, match="in is a Delta table"):
            read(tmp_path / "in")
        assert read(tmp_path / "in/**/*.parquet") == [{"text": "part-0"}]


class TestHiveFolders:
    @pytest.fixture
    def hive(self, tmp_path):
        table = {"text": list("abcd"), "year": [999, 2024, 2024, 2024], "lang": ["en", "7", "a/b c", None]}
        pq.write_to_dataset(pa.table(table), tmp_path / "lr=0.1/hive", ["year", "lang"])
        return tmp_path / "lr=0.1/hive"

    @pytest.mark.parametrize("pattern", ["", "*/*/*.parquet"])
    def test_they_give_the_columns_that_pyarrow_gives(self, hive, read, pattern):
        def text(row):
            return row["text"]

        assert sorted(read(hive / pattern), key=text) == sorted(pq.read_table(hive).to_pylist(), key=text)

    def test_their_fields_can_be_kept_and_compared(self, hive, tokenize):
        path = tokenize(hive, keep=["lang", "year"], where="year > 1000 and lang != '7'").path
        assert [TokenDocuments(path).attribute(name).tolist() for name in ("lang", "year")] == [["a/b c"], [2024]]

    @pytest.mark.parametrize(("name", "content"), [("a.csv", "text,m\nrye,x\n"), ("a.jsonl", '{"text": "rye"}')])
    def test_any_format_gets_them_as_in_duckdb(self, tmp_path, read, name, content):
        source = write_text(tmp_path / "n=0/lang=en" / name, content)
        assert read(source, where="n = 0") == by_duckdb(f"'{source}'")

    def test_leading_zeros_and_other_folders_between_are_as_in_duckdb(self, tmp_path, read):
        for id_ in ("007", "7"):
            write_table(tmp_path / f"in/id={id_}/data/a.parquet", {"text": ["rye"]})
        assert (
            read(tmp_path / "in") == read(tmp_path / "in/*/*/a.parquet") == by_duckdb(f"'{tmp_path}/in/*/*/a.parquet'")
        )

    def test_a_files_own_column_comes_first(self, tmp_path, read):
        assert read(write_table(tmp_path / "id=7/a.parquet", {"id": ["007"]})) == [{"id": "007"}]

    def test_one_can_be_the_key_of_annotate(self, tmp_path, tokenize):
        path = tokenize(write_rows(tmp_path / "a.jsonl", [{"text": "a", "lang": "fr"}]), keep="lang").path
        for lang, weight in (("en", 1), ("fr", 2)):
            write_table(tmp_path / f"weights/lang={lang}/0.parquet", {"weight": [weight]})
        shardmill.annotate(path, from_=tmp_path / "weights", on="lang", keep="weight", **HERE)
        assert TokenDocuments(path).attribute("weight").tolist() == [2]


class TestParquet:
    def test_sparks_times_are_right_in_any_year(self, tmp_path, read):
        times = [
            datetime.datetime(9999, 12, 31),
            datetime.datetime(1, 1, 1),
            datetime.datetime(2024, 2, 29, 1, 2, 3, 4),
        ]
        columns = {"until": times, "all": [times] * 3}
        source = write_table(tmp_path / "a.parquet", columns, use_deprecated_int96_timestamps=True, store_schema=False)
        assert read(source) == by_duckdb(f"'{source}'") == pa.table(columns).to_pylist()

    @pytest.mark.parametrize("dry_run", [False, True])
    def test_the_row_groups_count_where_the_footer_says_0_rows(self, tokenize, tiny, dry_run):
        source = SAMPLES / "failing/footer-says-0-rows.parquet"
        expected, summary = expected_ids(tiny, pd.read_parquet(source)["text"]), tokenize(source, dry_run=dry_run)
        if dry_run:
            assert summary.plan["estimated_tokens"] == sum(map(len, expected))
        else:
            assert stored(summary) == expected

    @pytest.mark.parametrize(
        "column",
        [
            pa.array([0, 1_700_000_000_000_000], pa.timestamp("ms")),
            pa.array([0, 2**31 - 1], pa.date32()),
            pa.array([[0], [2**62]], pa.list_(pa.duration("s"))),
            pa.array([None, 0], pa.timestamp("ms", "Mars/Olympus")),
        ],
        ids=lambda column: str(column.type),
    )
    def test_a_value_that_python_cannot_hold_is_a_bad_row(self, tmp_path, read, tokenize, column):
        source = write_table(tmp_path / "a.parquet", {"text": ["a", "b"], "seen": column})
        with pytest.raises(DataError, match="a.parquet, row 2: the column 'seen' holds a"):
            read(source)
        assert [row["text"] for row in read(source, skip_errors=True)] == ["a"]
        assert tokenize(source).ledger["written"] == 2, "a column that is not read costs no row"


class TestCsv:
    SPACED = 'id, lang, note\na1, en, "one, two"\nb2, fr, \nc3, en, x\nd4, de, " y"\n'

    def test_the_space_after_each_comma_is_no_part_of_a_cell(self, tmp_path, read):
        source = write_text(tmp_path / "a.csv", self.SPACED)
        assert read(source) == pd.read_csv(source, skipinitialspace=True, na_filter=False).to_dict("records")
        assert [row["id"] for row in read(source, where="lang != 'en'")] == ["b2", "d4"]

    def test_a_space_that_begins_a_text_stays(self, tmp_path, read):
        rows = [{"prompt": "The capital is", "completion": " Paris"}]
        pd.DataFrame(rows).to_csv(tmp_path / "a.csv", index=False)
        assert read(tmp_path / "a.csv") == rows

    @pytest.mark.parametrize("delimiter", ";\t|")
    def test_the_header_tells_the_delimiter(self, tmp_path, read, delimiter):
        rows = [{"id": "a", "text": "one, two; three"}, {"id": "b", "text": "four"}]
        pd.DataFrame(rows).to_csv(source := tmp_path / "a.csv", index=False, sep=delimiter)
        assert read(source) == by_duckdb(f"read_csv('{source}', header = true)") == rows

    def test_a_header_with_two_possible_delimiters_is_refused(self, tmp_path, read):
        with pytest.raises(DataError, match="a.csv: it is not clear where .* Pass --delimiter"):
            read(write_text(tmp_path / "a.csv", "a;b|c\n1;2|3\n"))


class TestWithoutAHeader:
    @pytest.mark.parametrize("delimiter", ",;")
    def test_the_columns_are_named_as_in_duckdb(self, tmp_path, read, delimiter):
        source = write_text(tmp_path / "a.csv", "rye,x,x\noats,y,z\n".replace(",", delimiter))
        assert read(source, header=False) == by_duckdb(f"read_csv('{source}', header = false)")

    def test_it_is_another_command(self, tmp_path):
        job = "records", write_text(tmp_path / "a.csv", "a,b\nc,d\n"), "--out", tmp_path / "out", "--workers", 0
        run(*job, "--no-header")
        with pytest.raises(DataError, match="header = False"):
            shardmill.records(job[1], out=job[3], **HERE)

    def test_a_dataset_card_can_say_so(self):
        assert _card_options("o/d", "csv", vars(CsvConfig(header=None)))["header"] is False
        assert _card_options("o/d", "csv", vars(CsvConfig(header=0)))["header"] is True
        with pytest.raises(DataError, match="The card of o/d sets 'comment', 'header'"):
            _card_options("o/d", "csv", vars(CsvConfig(header=2, comment="#")))

    def test_sft_reads_it(self, tmp_path, tiny):
        fields = {"prompt_field": "column0", "completion_field": "column1", "header": False, "val_ratio": 0}
        source = write_text(tmp_path / "a.csv", "rye,bread\noats,porridge\n")
        summary = shardmill.sft(source, tokenizer=tiny, max_length=99, out=tmp_path / "out", **fields, **HERE)
        assert summary.ledger["written"] == 2

    def test_annotate_reads_it(self, tmp_path, tokenize):
        path = tokenize(write_rows(tmp_path / "a.jsonl", [{"text": "a", "id": "k"}]), keep="id").path
        source = write_text(tmp_path / "a.csv", "k,5\n")
        shardmill.annotate(path, from_=source, header=False, on="id=column0", keep="score=column1", **HERE)
        assert TokenDocuments(path).attribute("score").tolist() == [5]

    @pytest.mark.parametrize(
        ("line", "header", "options"),
        [
            ("{},Ash,Ash,B", "", {}),
            ('"{}, or not"', "", {}),
            ("{};B", "question;answer\n", {}),
            ("{},B", "", {"header": False, "field": "column0"}),
        ],
    )
    def test_every_test_item_is_found(self, tmp_path, tokenize, line, header, options):
        path = tokenize([*(f"Quiz. {question} Or not?" for question in QUESTIONS), "question answer"]).path
        items = write_text(tmp_path / "items.csv", header + "".join(f"{line.format(text)}\n" for text in QUESTIONS))
        shardmill.decontaminate(path, against=items, **options, **HERE)
        assert TokenDocuments(path).attribute("contaminated").tolist() == [True, True, False]


def test_excels_line_that_names_the_delimiter_is_no_header(tmp_path, read):
    assert read(write_text(tmp_path / "a.csv", "sep=;\nprice, EUR;text\n2,5;hi\n")) == [
        {"price, EUR": "2,5", "text": "hi"}
    ]


def test_a_header_that_another_delimiter_cuts_as_well_is_refused(tmp_path, read):
    with pytest.raises(DataError, match="Pass --delimiter"):
        read(write_text(tmp_path / "a.csv", "id;price, EUR;text\n1;2,5;hi\n"))
