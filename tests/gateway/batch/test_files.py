import csv
import io
import json
from contextlib import closing
from itertools import groupby
from pathlib import Path
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engines.errors import SetupError
from gateway.batch import sources
from gateway.batch.results import Outcome, Results
from gateway.batch.work import Defaults, Request, Work
from tests.support.cluster import text

PROMPTS = {"1": "Hello, wörld", "b": 'Say "a";\nthen b'}
CSV = 'id,prompt\n1,"Hello, wörld"\nb,"Say ""a"";\nthen b"\n'
JSONL = "".join(json.dumps({"id": key, "prompt": value}) + "\n" for key, value in PROMPTS.items())


def requests(name, content, **defaults):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with closing(Work(Path(name), sources.read(Path(name)), Defaults(**defaults))) as work:
        return {request.custom_id: json.loads(request.body) for request in work.in_order()}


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
    ],
)
def test_files_as_people_save_them(name, content):
    assert prompts(name, content) == PROMPTS


@pytest.mark.parametrize(("name", "head"), [("in.txt", "\n"), ("in.csv", "Prompt\r\n")])
def test_with_one_column_a_comma_is_just_a_comma(name, head):
    assert prompts(name, head + "a, b; c\r\n\r\n{d}") == {"line-2": "a, b; c", "line-4": "{d}"}


@given(
    st.lists(
        st.text(
            st.characters(exclude_categories=["Cs"], exclude_characters="\0"), min_size=1
        ).filter(str.strip),
        min_size=1,
    ),
    st.sampled_from(",;\t"),
)
def test_whatever_a_csv_writer_writes_is_read_back(texts, delimiter):
    csv.writer(file := io.StringIO(), delimiter=delimiter).writerows(
        [("id", "prompt"), *enumerate(texts)]
    )
    assert prompts("in.csv", file.getvalue()) == {str(n): each for n, each in enumerate(texts)}


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("in.jsonl", JSONL + "\n{", "line 4: this is not JSON"),
        ("in.jsonl", JSONL + '{"id": 1, "prompt": "x"}', 'line 3: the id "1" is that of line 1'),
        ("in.jsonl", '{"url": "/sleep", "body": {"a": 1}}', "line 1: it must POST"),
        ("in.jsonl", '{"promt": "x"}', "line 1: it has no text"),
        ("in.csv", CSV + "c,one, two", "line 5: it has more cells"),
        ("in.csv", CSV + 'c,"unclosed\nd,x', "line 5: unexpected end"),
        ("in.csv", "a,b\n1,2", "no header with a column named prompt"),
        ("in.txt", "fine\ncafé".encode("cp1252"), "line 2: this is not UTF-8"),
        ("in.txt", "\n\n", "holds no request"),
    ],
)
def test_a_bad_line_is_named_by_its_number(name, content, said):
    with pytest.raises(SetupError, match=said):
        requests(name, content)


def test_flags_fill_in_only_what_a_request_leaves_out():
    own = {"messages": [{"role": "system", "content": "own"}], "temperature": 1, "stream": True}
    lines = [
        {"custom_id": "own", "method": "POST", "url": "/v1/chat/completions", "body": own},
        {"custom_id": "embedding", "url": "/v1/embeddings", "body": {"input": "a"}},
        "bare",
    ]
    read = requests(
        "in.jsonl", "\n".join(map(json.dumps, lines)), system="s", sampling={"temperature": 0}
    )
    assert read["own"] == {"messages": own["messages"], "temperature": 1}
    assert read["embedding"] == {"input": "a"}
    assert [message["content"] for message in read["line-3"]["messages"]] == ["s", "bare"]
    assert read["line-3"]["temperature"] == 0


def test_prompts_with_a_shared_prefix_come_together():
    lines = [
        f"{text('rules', 600)}{text(doc, 900)}{text(q, 200)}" for doc in range(9) for q in range(5)
    ]
    Random(0).shuffle(lines)
    documents = [prompt[600:1500] for prompt in prompts("in.txt", "\n".join(lines)).values()]
    assert len(list(groupby(documents))) == 9


def add(results, number):
    reply = {"choices": [{"message": {"content": f'=1+1 "é"\r\n{number}'}}]}
    outcome = Outcome(400, {}, problem="-no") if number == 1 else Outcome(200, reply)
    results.add(Request(number, f"@{number}", "", b"", True), outcome)


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_after_a_cut_at_any_byte_no_line_is_lost_or_doubled(name):
    def finish():
        with closing(Results(Path(name), "job", 3)) as results:
            for number in range(3):
                if not results.done[number]:
                    add(results, number)
            assert results.failed == 1
        return Path(name).read_bytes()

    whole = finish()
    for cut in range(len(whole) + 1):
        Path(name).write_bytes(whole[:cut])
        assert finish() == whole


def test_no_cell_can_become_a_formula():
    with closing(Results(Path("out.csv"), "job", 2)) as results:
        add(results, 0)
        add(results, 1)
    with Path("out.csv").open(encoding="utf-8-sig", newline="") as file:
        good, bad = csv.DictReader(file)
    assert (good["custom_id"], good["text"], bad["error"]) == ("'@0", '\'=1+1 "é"\r\n0', "'-no")


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_what_is_not_this_jobs_is_never_touched(name):
    with closing(Results(Path(name), "other", 1)) as results:
        add(results, 0)
        with pytest.raises(SetupError, match="Another kvgate"):
            Results(Path(name), "other", 1)
    for content in (Path(name).read_bytes(), b"notes", JSONL.encode()):
        Path(name).write_bytes(content)
        with pytest.raises(SetupError, match="other than this job's"):
            Results(Path(name), "job", 1)
        assert Path(name).read_bytes() == content


def test_format_1_is_still_taken_up():
    Path("in.txt").write_text("a\nb")
    Path("out.jsonl").write_text(
        '{"id": "batch_req_v1_fb3763f2b1ba7efd_1", "error": null, "custom_id": "line-2"}\n'
    )
    work = Work(Path("in.txt"), sources.read(Path("in.txt")), Defaults("m", "s", {"seed": 1}))
    with closing(work), closing(Results(Path("out.jsonl"), work.identity, work.count)) as results:
        assert (list(results.done), results.failed) == ([0, 1], 0)
