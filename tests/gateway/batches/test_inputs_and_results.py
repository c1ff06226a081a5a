import csv
import gzip
import io
import json
from contextlib import closing, contextmanager
from itertools import groupby
from pathlib import Path
from random import Random

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from engines.errors import SetupError
from gateway.batches import input_file
from gateway.batches.file_job import FileJob
from gateway.batches.input_line import (
    CHAT,
    Defaults,
    InputEntry,
    from_api_line,
    from_json,
    json_row,
)
from gateway.batches.models import JobModels
from gateway.batches.output_csv import layout_for
from gateway.batches.output_format import Result
from gateway.batches.results import MixedWeights, Results
from gateway.batches.spool import Spool, SpooledRequest
from gateway.cli.arguments import read_settings
from gateway.config import Settings
from tests.support.cluster import text

PROMPTS = {"1": "Hello, wörld", "b": 'Say "a";\nthen b'}
CSV = 'id,prompt\n1,"Hello, wörld"\nb,"Say ""a"";\nthen b"\n'
JSONL = "".join(json.dumps({"id": key, "prompt": value}) + "\n" for key, value in PROMPTS.items())


def requests(name, content, **defaults):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with FileJob(Path(name), Path("out.jsonl")) as job:
        job.read(Defaults(**defaults))
        return {request.custom_id: json.loads(request.body) for request in job.spool.in_order()}


@contextmanager
def opened(name, models, **defaults):
    with FileJob(Path(name), Path("out.jsonl")) as job:
        job.read(Defaults(**defaults))
        job.open(models)
        yield job


def results_in(name, job_id, count):
    return Results([Path(name)], job_id, count, layout=layout_for(Path(name)))


def prompts(name, content):
    return {key: body["messages"][-1]["content"] for key, body in requests(name, content).items()}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.csv", CSV),
        ("IN.CSV", ("Prompts\n\n" + CSV.replace("id,prompt", " ID , Prompt")).encode("utf-16")),
        (
            "in.csv",
            '\ufeffsep=;\r\nid;prompt;\r\n;;\r\n1;Hello, wörld;\r\nb;"Say ""a"";\nthen b";\r\n',
        ),
        ("in.tsv", 'Custom ID\tnote\tQuestion\n1\t\tHello, wörld\nb\tx\t"Say ""a"";\nthen b"'),
        ("in.jsonl", "\ufeff\r\n" + JSONL.replace("}\n", "}\r\n\r\n")),
        ("no-suffix", JSONL.encode("utf-16")),
        ("unicode.txt", CSV.replace("id,", "id\t").replace(',"', '\t"').encode("utf-16")),
        ("in.csv", "Prompts,\nBy,Ann\n" + CSV),
        ("in.csv", "Prompts\nBy Ann\n" + CSV),
        ("in.csv", "Survey,2024\n" + CSV.replace("prompt", "question")),
    ],
)
def test_files_as_people_save_them(name, content):
    assert prompts(name, content) == PROMPTS


@pytest.mark.parametrize(("name", "head"), [("in.txt", "\n"), ("in.csv", "Prompt\r\n")])
def test_with_one_column_a_comma_is_just_a_comma(name, head):
    assert prompts(name, head + "a, b; c\r\n\r\n{d}") == {"line-2": "a, b; c", "line-4": "{d}"}


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("question,label,note\nWho?,en,text\nApa?,id,text\n", ["Who?", "Apa?"]),
        ("prompt\nFirst\nOf name, id, text\n", ["First", "Of name, id, text"]),
        ("prompt\nFirst\n\nSound, text, or both\n", ["First", "Sound, text, or both"]),
        ("prompt\nDefine it, input, output\n", ["Define it, input, output"]),
    ],
)
def test_a_row_is_never_taken_for_the_header(content, expected):
    assert sorted(prompts("in.csv", content).values()) == sorted(expected)


@pytest.mark.parametrize("name", ["in.csv", "in.txt"])
@pytest.mark.parametrize("label", ['"Note\n(optional)"', '"Note\r\n\r\nor, remark"', '"Note'])
def test_a_wrapped_label_is_no_row_and_a_stray_quote_swallows_none(name, label):
    assert sorted(prompts(name, f"prompt,{label}\nHi,\nHo,\n").values()) == ["Hi", "Ho"]


@pytest.mark.parametrize("line", ["Explain these: model, prompt, token", '{"a": 1} Is it JSON?'])
def test_prose_stays_prose(line):
    assert prompts("in.txt", line) == {"line-1": line}


def test_it_says_how_it_read_a_file_and_what_it_left_out(caplog):
    caplog.set_level("INFO")
    line = {"category": "a", "input": "b", "answer": "c", "top_k": 1, "topic": ""}
    assert requests("in.txt", json.dumps(line))["line-1"]["top_k"] == 1
    requests("in.csv", "Title\n,prompt,Label\n0,a,5")
    assert caplog.messages == [
        "Read 1 request(s) from in.txt, as JSON lines",
        "These fields of in.txt are not sent to the model: answer,category",
        "Read 1 request(s) from in.csv, as a table whose header is line 2",
        "These fields of in.csv are not sent to the model: label",
    ]


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"question": "Who won?", "context": "Ann won."}, "Ann won.\n\nWho won?"),
        ({"instruction": "Translate.", "text": "Hi"}, "Translate.\n\nHi"),
        ({"instruction": "Copy.", "text": "Hi", "output": "Hi"}, "Copy.\n\nHi"),
        ({"input": "c", "Context": "b", "instruction": "a"}, "a\n\nb\n\nc"),
        ({"prompt": "", "question": "a"}, "a"),
    ],
)
def test_every_part_of_a_question_is_sent(row, prompt):
    assert prompts("in.jsonl", json.dumps(row)) == {"line-1": prompt}
    assert prompts("in.csv", f"{','.join(row)}\n{','.join(row.values())}") == {"line-2": prompt}


def test_options_are_sent_from_json_and_from_a_table_alike():
    options = {"model": "7", "temperature": 0, "max_tokens": 5, "logprobs": True, "stop": " END"}
    options |= {"n": 3, "structured_outputs": {"choice": ["a"]}, "tool_choice": "none"}
    expected = {"messages": [{"role": "user", "content": "Hi"}], **options}
    assert requests("in.jsonl", json.dumps({"prompt": "Hi", **options})) == {"line-1": expected}
    row = 'Hi,7,0,5.0,TRUE," END",3,"{""choice"": [""a""]}",none,'
    assert requests("in.csv", f"prompt,{','.join(options)},seed\n{row}") == {"line-2": expected}


TURNS = [{"role": "system", "content": "own"}, {"role": "user", "content": "a"}]


@pytest.mark.parametrize(
    ("row", "dropped"),
    [
        ({"question": "a", "passage": "b", "choices": ["c"]}, "choices,passage"),
        ({"prompt": "a", "text": "b"}, "text"),
        ({"messages": TURNS, "context": "b"}, "context"),
        ({"prompt": "a", "system": "b", "system_prompt": "c"}, "system_prompt"),
        ({"prompt": "a", "max_tokes": 5}, "max_tokes"),
        ({"url": CHAT, "body": {"messages": TURNS}, "temperature": 0}, "temperature"),
    ],
)
def test_a_field_that_would_be_dropped_stops_the_job_unless_it_is_ignored(row, dropped):
    with pytest.raises(SetupError, match=f"line 2: .* --ignore-fields {dropped}\\.$"):
        requests("in.jsonl", f'"fine"\n{json.dumps(row)}')
    with FileJob(Path("in.jsonl"), Path("out.jsonl")) as job:
        job.read(Defaults(), dropped.split(","))
        assert job.spool.count == 2


def test_a_column_that_only_looks_like_an_option_can_be_ignored():
    Path("in.csv").write_text("prompt,Seed\na,apple")
    assert [entry.body for entry in input_file.read(Path("in.csv"), ["SEED"])] == [{}]


def test_nan_and_half_an_emoji_as_python_writes_them_stop_no_job():
    line = {"id": "\ud83d", "prompt": "Cut \ud83d", "label": float("nan")}
    assert prompts("in.jsonl", json.dumps(line)) == {"\ud83d": "Cut \ud83d"}


def test_a_background_request_is_waited_for():
    line = {"url": "/v1/responses", "body": {"input": "a", "background": True}}
    assert requests("in.jsonl", json.dumps(line))["line-1"]["background"] is False


@given(
    st.lists(
        st.text(
            st.characters(exclude_categories=["Cs"], exclude_characters="\0"), min_size=1
        ).filter(str.strip),
        min_size=1,
    ),
    st.sampled_from(",;\t"),
)
@example([" a", " a,b"], ",")
def test_whatever_a_csv_writer_writes_is_read_back(texts, delimiter):
    csv.writer(file := io.StringIO(), delimiter=delimiter).writerows(
        [("id", "prompt"), *enumerate(texts)]
    )
    # Spaces that are outside quotes belong to the delimiter, as in `1, Why?`.
    read = [each if set(each) & {delimiter, *'"\r\n'} else each.lstrip(" ") for each in texts]
    assert prompts("in.csv", file.getvalue()) == {str(n): each for n, each in enumerate(read)}


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("in.jsonl", JSONL + "\n{", "line 4: this is not JSON"),
        (
            "in.jsonl",
            JSONL + '{"id": 1, "prompt": "x"}',
            'line 3: the id "1" is also on line 1',
        ),
        ("in.jsonl", '{"url": "/sleep", "body": {"a": 1}}', "line 1: it must POST"),
        ("in.jsonl", '{"promt": "x"}', "line 1: it has no text"),
        ("in.csv", CSV + "c,one, two", "line 5: it has more cells"),
        ("in.csv", CSV + 'c,"unclosed\nd,x', "line 5: unexpected end"),
        ("in.csv", "a,b\n1,2", "no header with a column named prompt"),
        ("in.txt", "fine\ncafé".encode("cp1252"), "line 2: this is not UTF-8"),
        ("in.csv", "query,kind\nWho?,text\nWhy?,text", "no header with a column named prompt"),
        ("in.csv", 'id,prompt\n1,"Hello" in French?', "line 2: .* in quotes as a whole"),
        ("in.txt", '{"prompt": "a",}', "line 1: this is not JSON"),
        ("in.json", '[\n {"prompt": "a"}\n]', "is a JSON array"),
        ("in.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0), "is compressed"),
        ("in.txt", "\n\n", "holds no request"),
        ("in.csv", "prompt,passage\na,\nb,c", "line 3: the model would not get its passage"),
        ("in.csv", "prompt,,\na,,b", "line 2: the model would not get its column_3"),
        ("in.csv", "prompt;temperature\na;0,7", "line 2: its temperature is '0,7'"),
        ("in.csv", "prompt,max_tokens\na,1.000", "line 2: its max_tokens is '1.000'"),
        ("in.jsonl", '{"prompt": "a", "Prompt": "b"}', "two of its fields are named prompt"),
        ("in.jsonl", '{"prompt": "a", "context": ["b"]}', "its context must be text"),
        ("in.jsonl", json.dumps({"messages": TURNS, "system": "b"}), "a system turn"),
        ("in.tsv", 'id\tprompt\nintro\t"To be\nq2\tA nail of 2"', "line 2: a quote joins"),
        ("in.tsv", 'id\tprompt\tsystem\n1\t"To be\n2\tA nail of 2"', "line 2: a quote joins"),
        ("in.tsv", 'prompt\tsystem\n"To be\nA nail of 2"', "line 2: a quote joins"),
        ("in.tsv", 'prompt\n"To be\nA nail of 2"', "line 2: a quote joins"),
        ("in.csv", 'id,prompt\n1,"To be\n2,A nail of 2"', "line 2: a quote joins"),
    ],
)
def test_a_bad_line_is_named_by_its_number(name, content, said):
    with pytest.raises(SetupError, match=said):
        requests(name, content)


@pytest.mark.parametrize(
    "texts",
    [
        ['"Hello', "How are you?", 'A nail of 5"', "Bye"],
        ['"Hello" in French?', '"Never closed', "Bye"],
        ['"Hello', '"Again', 'Say "x" twice'],
    ],
)
def test_a_stray_quote_in_a_tsv_joins_no_rows(texts, caplog):
    rows = "".join(f"q{number}\t{text}\r\n" for number, text in enumerate(texts))
    assert prompts("in.tsv", f"id\tprompt\r\n{rows}") == {f"q{n}": t for n, t in enumerate(texts)}
    assert "line 2: its quotes are read as part of the text" in caplog.text


def test_a_quoted_table_inside_a_csvs_cell_stays_there():
    assert prompts("in.csv", 'id,prompt\n1,"Sum:\napples,3"\n') == {"1": "Sum:\napples,3"}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "in.jsonl",
            '{"instruction": "Translate.", "input": "Hi", "output": "Salut", "text": "Hi Salut"}\n'
            '{"instruction": "Count.", "input": "", "output": "1"}',
        ),
        ("in.jsonl", '{"instruction": "Translate.", "context": "Hi"}\n{"instruction": "Count."}'),
        ("in.csv", "Instruction,Input,Output\nTranslate.,Hi,Salut\nCount.,,1"),
    ],
)
def test_an_instruction_is_sent_before_its_input_and_the_output_never(name, content):
    assert sorted(prompts(name, content).values()) == ["Count.", "Translate.\n\nHi"]


def test_azures_urls_get_their_version():
    line = {"custom_id": "a", "method": "POST", "url": "/chat/completions", "body": {"model": "m"}}
    line = json.dumps(line)
    assert (
        from_json(1, json_row(line)).url
        == from_api_line(1, line, "/v1/chat/completions").url
        == CHAT
    )


ALPACA = '{"instruction": "Do", "input": "a"}\n{"input": "b"}\n{"input": "c", "n": 2, "seed": 1}\n'
SQUAD = "question,context,temperature\na,Ann won.,\nb,,\nc,,0\n"


# The ids are those that 0.1.0, and the release after it, gave these jobs.
@pytest.mark.parametrize(
    ("name", "content", "job_id", "kept"),
    [
        ("in.jsonl", ALPACA, "8ed9fbc035354350", [0, 1, 0]),
        ("in.jsonl", ALPACA, "cea76300b25bb25c", [1, 1, 0]),
        ("in.csv", SQUAD, "76bf503181b07b13", [0, 1, 0]),
    ],
)
def test_what_an_earlier_release_asked_only_in_part_is_asked_again(name, content, job_id, kept):
    Path(name).write_text(content)
    records = [{"id": f"batch_req_v1_{job_id}_{number}", "error": None} for number in range(3)]
    Path("out.jsonl").write_text(before := "".join(f"{json.dumps(each)}\n" for each in records))
    models = JobModels("m", "m", {}, lambda _: None)
    with opened(name, models) as job:
        assert list(job.results.done) == kept
        add(job.results, 2)
    with opened(name, models) as job:
        assert list(job.results.done) == [*kept[:2], 1]
    assert Path("out.jsonl.format-1").read_text() == before


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_results_never_mix_two_sets_of_weights_of_one_model(name):
    def answer(results, number, model, weights):
        results.add(SpooledRequest(number, "id", "", b"", model), Result(200, {}, weights=weights))

    with closing(results_in(name, "job", 3)) as results:
        answer(results, 0, "a", "old")
        answer(results, 1, "b", "other")
    before = Path(name).read_bytes()
    with closing(results_in(name, "job", 3)) as results:
        with pytest.raises(MixedWeights, match="weights of a"):
            answer(results, 2, "a", "other")
        assert (results.left, Path(name).read_bytes()) == (1, before)
        answer(results, 2, "a", "old")


def test_flags_fill_in_only_what_a_request_leaves_out():
    own = {"messages": [{"role": "system", "content": "own"}], "temperature": 1, "stream": True}
    lines = [
        {"custom_id": "own", "method": "POST", "url": "/v1/chat/completions", "body": own},
        {"custom_id": "embedding", "url": "/v1/embeddings", "body": {"input": "a"}},
        "bare",
        {"custom_id": "null", "url": "/v1/completions", "body": {"temperature": None, "n": None}},
    ]
    read = requests(
        "in.jsonl", "\n".join(map(json.dumps, lines)), system="s", sampling={"temperature": 0}
    )
    assert read["own"] == {"messages": own["messages"], "temperature": 1}
    assert read["embedding"] == {"input": "a"}
    assert [message["content"] for message in read["line-3"]["messages"]] == ["s", "bare"]
    assert read["line-3"]["temperature"] == 0
    assert read["null"] == {"temperature": 0, "n": None}


@pytest.mark.parametrize(
    ("url", "added"),
    [
        ("/v1/responses", {"instructions": "s", "max_output_tokens": 5}),
        ("/v1/messages", {"system": "s", "max_tokens": 5}),
    ],
)
def test_flags_are_spelt_as_each_route_has_them(url, added):
    line = json.dumps({"url": url, "body": {"messages": []}})
    read = requests("in.jsonl", line, system="s", sampling={"max_tokens": 5})
    assert read["line-1"] == {"messages": [], **added}


def test_prompts_with_a_shared_prefix_come_together():
    lines = [
        f"{text('rules', 600)}{text(doc, 900)}{text(q, 200)}" for doc in range(9) for q in range(5)
    ]
    Random(0).shuffle(lines)
    documents = [prompt[600:1500] for prompt in prompts("in.txt", "\n".join(lines)).values()]
    assert len(list(groupby(documents))) == 9


def add(results, number):
    reply = {"choices": [{"message": {"content": f'=1+1 "é"\r\n{number}'}}]}
    outcome = Result(400, {}, problem="-no") if number == 1 else Result(200, reply)
    results.add(SpooledRequest(number, f"@{number}", "", b"", "m"), outcome)


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_after_a_cut_at_any_byte_no_line_is_lost_or_doubled(name):
    def finish():
        with closing(results_in(name, "job", 3)) as results:
            for number in range(3):
                if not results.done[number]:
                    add(results, number)
            assert results.failed == 1
        return Path(name).read_bytes()

    whole = finish()
    for cut in range(len(whole) + 1):
        Path(name).write_bytes(whole[:cut])
        assert finish() == whole


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_failures_can_be_forgotten_and_nothing_else_is(name):
    with closing(results_in(name, "job", 4)) as results:
        for number in range(3):
            add(results, number)
    before = Path(name).read_bytes()
    Path(name).write_bytes(before + b"\n")  # as an editor may leave it
    Path(name).chmod(0o600)
    with closing(results_in(name, "job", 4)) as results:
        results.discard(lambda record: not record.succeeded)
        assert (list(results.done), results.failed) == ([1, 0, 1, 0], 0)
        with pytest.raises(SetupError, match="Another kvgate"):
            results_in(name, "job", 4)
        add(results, 1)
    assert sorted(Path(name).read_bytes().splitlines()) == sorted(before.splitlines())
    assert (Path(name).stat().st_mode & 0o777, list(Path().iterdir())) == (0o600, [Path(name)])


def test_the_summary_of_a_failure_leaves_out_the_engines_words():
    with closing(results_in("out.jsonl", "job", 2)) as results:
        add(results, 1)
        assert results.first_failure == "@1: HTTP 400"


def test_no_cell_can_become_a_formula():
    with closing(results_in("out.csv", "job", 2)) as results:
        add(results, 0)
        add(results, 1)
    with Path("out.csv").open(encoding="utf-8-sig", newline="") as file:
        good, bad = csv.DictReader(file)
    assert (good["custom_id"], good["text"], bad["error"]) == ("'@0", '\'=1+1 "é"\r\n0', "'-no")


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_what_is_not_this_jobs_is_never_touched(name):
    with closing(results_in(name, "other", 1)) as results:
        add(results, 0)
        with pytest.raises(SetupError, match="Another kvgate"):
            results_in(name, "other", 1)
    for content in (Path(name).read_bytes(), b"notes", JSONL.encode()):
        Path(name).write_bytes(content)
        with pytest.raises(SetupError, match="other than this job's"):
            results_in(name, "job", 1)
        assert Path(name).read_bytes() == content


def test_format_1_is_still_taken_up():
    Path("in.txt").write_text("a\nb")
    Path("out.jsonl").write_text(
        '{"id": "batch_req_v1_fb3763f2b1ba7efd_1", "error": null, "custom_id": "line-2"}\n'
    )
    models = JobModels.to_be_launched(Settings(model="m"))
    with opened("in.txt", models, system="s", sampling={"seed": 1}) as job:
        assert (list(job.results.done), job.results.failed) == ([0, 1], 0)


def test_other_weights_make_another_job_and_other_capacity_does_not():
    def identity(*words):
        with closing(Spool(Path())) as spool:
            spool.add(InputEntry(1, "a"), {"model": "gpt"} if "--aliases" in words else {})
            return JobModels.to_be_launched(read_settings(words)).job_id(spool)

    Path("two.yaml").write_text("models: [{model: a}, {model: b}]")
    assert len({identity("--config", "two.yaml", "--aliases", f"gpt={m}") for m in "ab"}) == 2

    first = identity("a/m", "--revision", "v1", "--dtype", "half")
    same = identity("a/m/", "--dtype=half", "--revision=v1", "--max-model-len", "9", "-dp", "3")
    assert same == first != identity("a/m", "--revision", "v2", "--dtype", "half")


@pytest.mark.parametrize(
    ("line", "system", "said"),
    [
        ({"instruction": "Summarize the notes.", "notes": "a"}, None, "its notes"),
        ({"question": "2+2?", "response": "five"}, "Grade the response.", "its response"),
    ],
)
def test_nothing_that_may_be_part_of_the_question_is_dropped(line, system, said):
    with pytest.raises(SetupError, match=said):
        requests("in.jsonl", json.dumps(line), system=system)
