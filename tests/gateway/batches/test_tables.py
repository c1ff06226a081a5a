"""`kvgate batch` with --prompt and --json-schema."""

import asyncio
import csv
import io
import json
from contextlib import contextmanager
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from hypothesis import given
from hypothesis import strategies as st

from engines.errors import SetupError
from gateway.batches.file_job import FileJob
from gateway.batches.input_line import Defaults
from gateway.batches.models import JobModels
from gateway.batches.output_format import Result
from gateway.batches.prompt_template import PromptTemplate
from gateway.batches.reply_schema import ReplySchema
from tests.support.forked import run_kvgate

PAPERS = 'No.,Title,Model\n2,"Ants, bees",-1.5\n2,Quarks,\n'
PROPERTIES = {"topic": {"enum": ["bio", "physics"]}, "score": {"type": "number"}, "tags": {}}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["topic"]}
ADDED = ["answer_status", "answer_error", "answer_id"]


def schema_of(content):
    Path("schema.json").write_text(content if isinstance(content, str) else json.dumps(content))
    return ReplySchema(Path("schema.json"))


@contextmanager
def opened(content=PAPERS, prompt="{Title}", schema=None, name="in.csv", output="out.csv"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    template, schema = prompt and PromptTemplate(prompt), schema and schema_of(schema)
    with FileJob(Path(name), Path(output), template=template, schema=schema) as job:
        job.read(Defaults())
        job.open(JobModels("m", "m", {}, lambda _: None))
        yield job


def reply(text, finish_reason="stop"):
    return {"choices": [{"message": {"content": text}, "finish_reason": finish_reason}]}


def prompt_of(body):
    return body["messages"][-1]["content"]


def table(name="out.csv"):
    with Path(name).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, delimiter="\t" if name.endswith(".tsv") else ","))


def echoed(*arguments, output="out.csv", **options):
    """Answer each prompt with itself, the last first, and return the table up to its answers."""
    with opened(*arguments, output=output, **options) as job:
        for request in job.spool.in_order("number DESC"):
            if not job.results.done[request.number]:
                job.results.add(request, Result(200, reply(prompt_of(json.loads(request.body)))))
        job.finish()
    return [row[: -len(ADDED)] for row in table(output)]


@pytest.mark.parametrize("output", ["out.csv", "out.tsv"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.csv", PAPERS),
        ("in.csv", "Title\n\n" + PAPERS + ",,\n"),
        ("in.csv", "\ufeffsep=;\r\nNo.; Title ;Model\r\n2;Ants, bees;-1.5\r\n2;Quarks\r\n"),
        ("in.txt", "No.\tTitle\tModel\n2\tAnts, bees\t-1.5\n2\tQuarks\t".encode("utf-16")),
        ("in.jsonl", '{"No.":2,"Title":"Ants, bees","Model":-1.5}\n{"Title":"Quarks","No.":2}'),
    ],
)
def test_the_output_is_the_input_in_its_order_with_the_answers(name, content, output):
    assert echoed(content, "{{{no}}} {Title}", name=name, output=output) == [
        ["No.", "Title", "Model", "answer"],
        ["2", "Ants, bees", "-1.5", "{2} Ants, bees"],
        ["2", "Quarks", "", "{2} Quarks"],
    ]


@pytest.mark.parametrize(
    ("name", "content", "prompt", "expected"),
    [
        ("in.txt", "a, text\n\nb", "{text}", [["text"], ["a, text"], ["b"]]),
        ("in.csv", "Title\nA, title, b", "{Title}", [["Title"], ["A, title, b"]]),
        ("in.csv", 'a,"Long\nname"\n1,2', "{long name}", [["a", "Long\nname"], ["1", "2"]]),
        ("in.csv", 'a,"b\n1,2\n3,4', "{a}", [["a", "b"], ["1", "2"], ["3", "4"]]),
        ("in.csv", ",C,C++,\n0,1,2,3", "{C++}", [["", "C", "C++", ""], ["0", "1", "2", "3"]]),
        (
            "in.csv",
            "id,Q1: Age\n1,{id}\n1,b",
            "{Q1: Age}",
            [["id", "Q1: Age"], ["1", "{id}"], ["1", "b"]],
        ),
    ],
)
def test_any_column_can_be_named(name, content, prompt, expected):
    header, *rows = echoed(content, prompt, name=name)
    assert [header[:-1], *(row[:-1] for row in rows)] == expected
    assert all(row[-1] in row[:-1] for row in rows)


def test_a_row_that_has_nothing_for_the_prompt_is_kept_and_pointed_out(caplog):
    caplog.set_level("INFO")
    assert echoed("n,Title\n1,a\nTotal,", "Say {Title}")[2] == ["Total", "", "Say "]
    assert caplog.messages == [
        'Line 3 is sent with nothing in "Title"',
        "Read 2 request(s) from in.csv, as a table whose header is line 1",
    ]


def test_a_row_that_is_taken_for_a_second_header_is_pointed_out(caplog):
    assert echoed("Yes,No\nyes!,no!\na,b", "{Yes}")[1:] == [["a", "b", "a"]]
    assert "in.csv, line 2 repeats the header, and is left out" in caplog.messages


CELLS = st.text('ab ,;\t"\r\n{}é').map("x{}".format)


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=5), st.sampled_from(",;"))
def test_every_cell_comes_back_as_it_was(rows, delimiter):
    Path("out.csv").unlink(missing_ok=True)
    csv.writer(file := io.StringIO(), delimiter=delimiter).writerows([("A", "B"), *rows])
    assert echoed(file.getvalue(), "{B}{A}")[1:] == [[a, b, b + a] for a, b in rows]


def test_after_a_cut_at_any_byte_the_table_is_finished_the_same():
    echoed('Title\n"a\n""b"""\nc\n')
    whole = Path("out.csv").read_bytes()
    for cut in range(len(whole) + 1):
        Path("out.csv").write_bytes(whole[:cut])
        echoed('Title\n"a\n""b"""\nc\n')
        assert Path("out.csv").read_bytes() == whole


@pytest.mark.parametrize(
    "change",
    [
        {"prompt": "{Title}?"},
        {"content": PAPERS.replace("-1.5", "7")},
        {"content": PAPERS.replace("Model", "Kind")},
        {"schema": {"type": "string"}},
        {"output": "in.csv"},
    ],
)
def test_another_jobs_table_is_never_touched(change):
    echoed()
    before = Path("out.csv").read_bytes()
    with pytest.raises(SetupError, match="other than this job's"):
        echoed(**change)
    assert Path("out.csv").read_bytes() == before
    assert Path("in.csv").read_text() == change.get("content", PAPERS)


def test_no_label_or_cell_can_become_a_formula_and_no_name_is_used_twice():
    schema = {"properties": {"Title": {}, "+": {}}}
    assert echoed('Title,=A1,Answer\n"{""+"": ""@a""}",-2+3,-2', schema=schema) == [
        ["Title", "'=A1", "Answer", "answer_2", "Title_2", "'+"],
        ['{"+": "@a"}', "'-2+3", "-2", '{"+": "@a"}', "", "'@a"],
    ]


def test_a_schema_alone_keeps_the_table_too_and_a_bare_word_loses_its_quotes():
    rows = echoed('id,prompt,label\n1,"""yes""",no', None, {"enum": ["yes", "no"]})
    assert rows == [["id", "prompt", "label", "answer"], ["1", '"yes"', "no", "yes"]]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"prompt": "{Titel}"}, 'no column "Titel" .* Line 1 has "No.", "Title", "Model"'),
        ({"prompt": '{Title} as {"model": 1}'}, r"no column .* write \{\{"),
        ({"prompt": "{Title"}, "around no name"),
        ({"prompt": "{{Title}}"}, "names no column"),
        ({"prompt": "{Model}"}, 'line 3: its "Model" is empty'),
        ({"content": "Title,Title\na,b"}, 'two columns are named "Title"'),
        ({"content": '{"Title": "a"}\n{"Name": "b"}'}, 'line 2: it has no "Title"'),
        ({"content": "Title" + ",a" * 2000 + "\nb"}, "over 2000 columns"),
        ({"content": ""}, "is empty"),
        ({"output": "out.xlsx"}, "can't go to"),
        (
            {"content": '{"prompt": "a", "response_format": {"type": "text"}}', "prompt": None},
            "response_format of its own",
        ),
        ({"content": '{"url": "/v1/embeddings", "body": {"a": 1}}', "prompt": None}, "for chats"),
    ],
)
def test_what_cannot_work_is_said_before_anything_is_written(options, said):
    with pytest.raises(SetupError, match=said):
        echoed(schema=SCHEMA, **options)
    assert not Path("out.csv").exists()


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + json.dumps(SCHEMA, indent=2).replace("\n", "\r\n"),
        {"name": "paper", "schema": SCHEMA},
        {"type": "json_schema", "json_schema": {"name": "paper", "schema": SCHEMA}},
        {"$ref": "#/$defs/Paper", "$defs": {"Paper": SCHEMA}},
        {"$schema": "http://json-schema.org/draft-07/schema#", "allOf": [SCHEMA]},
    ],
)
def test_schemas_as_people_have_them(content):
    schema = schema_of(content)
    assert schema.fields == list(PROPERTIES)
    assert schema.check('{"topic": "bio"}') == ({"topic": "bio"}, None)
    assert "'topic' is a required property" in schema.check("{}")[1]


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ('{\n"type": "object",\n}', "line [23]: this is not JSON"),
        ({"topic": "string"}, "not a JSON Schema: it has no type"),
        ({"properties": {"topic": "string"}}, r"not a JSON Schema: at \$.properties.topic"),
        ({"type": "string", "$schema": {}}, "not a JSON Schema"),
        ('{"type": "string", "type": "object"}', 'has "type" twice'),
        ({"properties": {"a": {"$ref": "#/$defs/Gone"}}}, "Gone, which is not in it"),
        ({"$ref": "file:schema.json"}, "which is not in it"),
        ('{"type": "number", "maximum": NaN}', "has NaN"),
        ({"$ref": "#"}, "nested too deeply"),
    ],
)
def test_a_bad_schema_is_explained(content, said):
    with pytest.raises(SetupError, match=said):
        schema_of(content)


@pytest.mark.parametrize("output", ["out.csv", "out.jsonl"])
async def test_the_command_counts_replies_that_are_cut_off_or_do_not_fit(output):
    good = '{"topic": "bio", "score": -1, "tags": ["é"]}'
    replies = {"a": reply(good), "b": reply('{"to', "length"), "c": reply('{"topic": "art"}')}
    asked = []

    async def engine(request):
        if request.path == "/v1/models":
            return web.json_response({"data": [{"id": "m"}]})
        if request.method == "POST":
            asked.append(body := await request.json())
            if answer := replies.get(prompt_of(body).removeprefix("Classify: ")):
                return web.json_response(answer)
        return web.json_response({"error": {"message": "Too long."}}, status=400)

    Path("in.csv").write_text("Title\na\nb\nc\nd\n")
    schema_of(SCHEMA)
    async with RawTestServer(engine) as server:
        command = [
            "batch",
            "--url",
            f"http://127.0.0.1:{server.port}",
            "-i",
            "in.csv",
            "-o",
            output,
        ]
        command += ["--prompt", "Classify: {Title}", "--json-schema", "schema.json"]
        for _ in range(2):
            done = await asyncio.to_thread(run_kvgate, *command)
            assert "1 were cut off at the token limit, and 1 do not fit the schema." in done.stderr
            assert (done.returncode, len(asked)) == (3, 4)
        assert asked[0]["response_format"]["json_schema"]["schema"] == SCHEMA
        unfit = "The reply does not fit: at $.topic, 'art' is not one of ['bio', 'physics']."
        if output == "out.csv":
            assert [row[:-1] for row in table()] == [
                ["Title", "answer", *PROPERTIES, *ADDED[:-1]],
                ["a", good, "bio", "-1", '["é"]', "ok", ""],
                ["b", '{"to', "", "", "", "cut_off", "The reply is not JSON."],
                ["c", '{"topic": "art"}', "", "", "", "unfit", unfit],
                ["d", "", "", "", "", "failed", "Too long."],
            ]
        else:
            results = map(json.loads, Path(output).read_text().splitlines())
            errors = {result["custom_id"]: result.get("schema_error") for result in results}
            assert (errors["line-2"], errors["line-4"]) == (None, unfit)

        replies |= {"c": reply(good), "d": reply(good)}
        done = await asyncio.to_thread(run_kvgate, *command, "--retry-failed")
        assert (done.returncode, len(asked), "and 0 do not fit" in done.stderr) == (0, 6, True)
