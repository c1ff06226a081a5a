import re
from email import message_from_bytes, policy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.errors import BadRequest, TooManyValues
from gateway.request.form import MAX_FIELDS, find_field
from tests.support.cluster import named_key, using

TYPE = b'multipart/form-data; boundary="edge"'
MODEL = b'Content-Disposition: form-data; name="model"'
FILE = b'Content-Disposition: form-data; name="file"; filename="model"\r\nContent-Type: audio/wav'
# Some parser reads each of these as the field `model`.
SPELLINGS = [
    MODEL,
    b"content-disposition:form-data;NAME=model",
    b'Content-Type: text/plain\r\nContent-Disposition: form-data; x=";"; name="model";',
    b"Content-Disposition: form-data; name = model",
    b"Content-Disposition: form-data; name*=utf-8''%6dodel",
    b'Content-Disposition: form-data; name="a"; name="model"',
    b'Content-Disposition: form-data; name="mo\\del"',
    b'Content-Disposition: form-data; name="a"; x="\\\\"; name="model"',
    b'Content-Disposition: form-data; name="a"\r\n' + MODEL,
    b'Content-Disposition: form-data;\r\n name="model"',
    b"X: " + b"a" * 2000 + b"\r\n" + MODEL,
    b"X: a\n" + MODEL,
]
FRAGMENTS = [b"\r\n", b"\n", b"\r", b"--", b"--edge", b"\r\n--edge", b'"', b";", b" ", b"\\", MODEL]

values = st.lists(st.binary(max_size=5) | st.sampled_from(FRAGMENTS), max_size=5).map(b"".join)


def form(*fields):
    return b"".join(b"--edge\r\n%b\r\n\r\n%b\r\n" % field for field in fields) + b"--edge--\r\n"


def model_of(raw, content_type=TYPE):
    span = find_field(raw, content_type, "model")
    return span and raw[span]


@pytest.mark.parametrize("line_end", [b"\n", b"\r"])
def test_a_model_behind_half_a_line_end_is_refused(line_end):
    hidden = b"a%b--edge\r\n%b\r\n\r\ntheirs" % (line_end, MODEL)
    with pytest.raises(BadRequest, match="does not follow CRLF"):
        model_of(form((MODEL, b"mine"), (FILE, hidden)))


@given(values.filter(lambda audio: not re.search(rb"(^|[\r\n])--edge", audio)), st.booleans())
def test_the_model_is_found_whatever_the_file_holds(audio, model_first):
    fields = [(MODEL, b"mine"), (FILE, audio)]
    assert model_of(form(*(fields if model_first else fields[::-1]))) == b"mine"


@given(
    st.lists(st.sampled_from([FILE, *SPELLINGS[:3]]), min_size=1, max_size=3),
    st.lists(st.tuples(st.integers(0, 300), st.integers(0, 3), values), max_size=2),
)
def test_a_damaged_form_is_refused_or_read_as_another_parser_reads_it(heads, edits):
    raw = form(*((head, b"value %d" % number) for number, head in enumerate(heads)))
    for position, removed, inserted in edits:
        raw = raw[:position] + inserted + raw[position + removed :]
    try:
        ours = model_of(raw)
    except BadRequest:
        return
    message = message_from_bytes(
        b"Content-Type: %b\r\n\r\n%b" % (TYPE, raw), policy=policy.compat32
    )
    theirs = [
        part.get_payload(decode=True)
        for part in message.walk()
        if part.get_param("name", header="content-disposition") == "model"
    ]
    assert theirs == ([] if ours is None else [ours])


@pytest.mark.parametrize("second", SPELLINGS)
def test_a_second_model_is_refused_however_it_is_spelt(second):
    with pytest.raises(BadRequest):
        model_of(form((MODEL, b"mine"), (second, b"theirs")))


@pytest.mark.parametrize(
    "raw",
    [
        form((MODEL, b"mine")) + form((MODEL, b"theirs")),
        form((MODEL, b"mine")).replace(b"--edge--", b"--edge---"),
        form((MODEL, b"mine"), (MODEL, b"theirs")).replace(b"mine\r\n--edge", b"mine\r\n--edge "),
        form((MODEL, b"mine"), (FILE, b"--edge\r\n%b\r\n\r\ntheirs" % MODEL)),
        b"x" + form((MODEL, b"mine"), (FILE, b"")),
        form((MODEL, b"mine"))[:-12],
        form(*[(FILE, b"")] * (MAX_FIELDS + 1)),
    ],
    ids=[
        "epilogue",
        "more dashes",
        "padded boundary",
        "no value",
        "preamble",
        "cut off",
        "many fields",
    ],
)
def test_a_form_whose_parts_are_in_doubt_is_refused(raw):
    with pytest.raises(BadRequest, match="The form"):
        model_of(raw)


@pytest.mark.parametrize(
    "head",
    [
        b"Content-Disposition: form-data; name=file; filename=a.wav; filename*=utf-8''a.wav",
        b'Content-Disposition: form-data; name="file"; filename="C:\\a; \\"b\\" \xc3\xa9.wav"',
        b'Content-Disposition: form-data; name="timestamp_granularities[]"',
        b'Content-Disposition: form-data; name="MODEL"\r\nContent-Length: 1',
    ],
)
def test_what_real_clients_send_is_read(head):
    raw = (b"\r\n" + form((head, b"a"), (MODEL, b"mine"))).replace(b"edge", b"--=_Part_0.1")
    assert model_of(raw, b"multipart/form-data;charset=UTF-8;boundary=--=_Part_0.1") == b"mine"


@pytest.mark.parametrize(
    "content_type", [b"application/json", b"multipart/form-data", b"\xff", TYPE + b"; boundary=b"]
)
def test_audio_must_come_as_a_form(content_type):
    with pytest.raises(BadRequest, match="multipart/form-data"):
        model_of(form((MODEL, b"mine")), content_type)


def test_many_parameters_are_left_to_a_helper():
    with pytest.raises(TooManyValues):
        find_field(form((MODEL + b";a=b" * 100, b"mine")), TYPE, "model", max_values=100)


@pytest.mark.parametrize("audio", [b"\0", b"\0" * (3 << 20)], ids=["small", "large"])
async def test_the_engine_gets_only_the_model_that_the_key_may_use(cluster, audio):
    keys = [named_key("ann", models=["sim"])]
    gateway, [engine] = await cluster.start(1, keys=keys, aliases={"alias": "sim"})

    async def post(*models):
        body = form((FILE, audio), *((MODEL, model) for model in models))
        headers = using("ann") | {"content-type": TYPE.decode()}
        return await gateway.post(body, "/v1/audio/transcriptions", headers)

    assert "more than one `model`" in (await post(b"sim", b"theirs")).message
    assert (await post(b"alias")).status == 200
    assert [sent.body for sent in engine.received] == [form((FILE, audio), (MODEL, b"sim"))]
