"""Problems as metrics, and as posts to a webhook."""

import asyncio
import re
from types import SimpleNamespace

import pytest
from aiohttp import test_utils, web
from hypothesis import given
from hypothesis import strategies as st

from engines.errors import SetupError
from engines.tasks import background, cancel, now
from gateway.config import load_settings
from gateway.config.live import LiveSettings
from gateway.telemetry import alerts
from gateway.telemetry.alerts import Alerts, Announcements
from gateway.telemetry.problems import Kind, Problem
from loadtests import virtual_time
from tests.support.cluster import chat, text, until
from tests.support.processes import ROOT


@pytest.fixture(autouse=True)
def short_intervals(monkeypatch):
    for name in ("CHECK_SECONDS", "SETTLE_SECONDS", "MAX_RETRY_SECONDS"):
        monkeypatch.setattr(alerts, name, 0.02)
    monkeypatch.setattr("engines.lifecycle.health.HEALTHY_INTERVAL_SECONDS", 0.2)


@pytest.fixture
async def webhook():
    hook = SimpleNamespace(status=200, posts=[], may_answer=asyncio.Event())
    hook.may_answer.set()

    async def receive(request):
        if (status := hook.status) == 200:
            hook.posts.append(await request.json())
        await hook.may_answer.wait()
        return web.Response(status=status)

    app = web.Application()
    app.router.add_post("/hooks/a-secret", receive)
    async with test_utils.TestServer(app, access_log=None) as server:
        hook.url = str(server.make_url("/hooks/a-secret"))
        yield hook


async def series(gateway, name):
    page = (await gateway.get("/metrics")).body.decode()
    return {labels: float(n) for labels, n in re.findall(rf"(?m)^kvgate_{name}{{(.*)}} (.*)", page)}


async def test_a_failed_worker_is_counted_and_is_posted_when_it_fails_and_returns(cluster, webhook):
    gateway, [engine, _] = await cluster.start(2, alert_webhook=webhook.url)
    none = {f'kind="{kind}"': 0 for kind in Kind}
    assert await series(gateway, "problems") == none
    await engine.crash()
    await until(lambda: webhook.posts)
    assert await series(gateway, "problems") == none | {'kind="worker_failed"': 1}
    await engine.start()
    await until(lambda: len(webhook.posts) == 2)
    await gateway.stop()
    began, ended = webhook.posts
    assert re.fullmatch(rf"Problem in kvgate on \S+: `{engine.name} has failed: .*`", began["text"])
    assert ended == {"text": began["text"].replace("Problem", "Resolved", 1)}


async def test_a_failed_post_is_shown_and_tried_again_and_text_stays_text(cluster, webhook):
    webhook.status = 500
    gateway, _ = await cluster.start(1, alert_webhook=webhook.url)
    gateway.service.supervisor.report("job", ValueError("`\n<!channel> @all"))
    await until(lambda: gateway.service.alerts.problem)
    status = (await gateway.get("/status")).body.decode()
    assert ("it answers 500" in status, "a-secret" in status) == (True, False)
    webhook.status = 200
    await until(lambda: not gateway.service.alerts.problem)
    [post] = webhook.posts
    assert re.fullmatch(r"[^`]*`[^`<>\n]*@all[^`<>\n]*`", post["text"])


def test_a_failed_post_of_a_problem_that_has_passed_delays_no_later_alert(monkeypatch):
    for name, seconds in {"CHECK": 1, "SETTLE": 5, "MAX_RETRY": 300}.items():
        monkeypatch.setattr(alerts, f"{name}_SECONDS", seconds)
    problems, posted_at = [Problem(Kind.REDIS, "Down")], []

    async def post(function, url, text):
        posted_at.append(now())
        return "it answers 500" if "Down" in text else None

    async def seconds_until_the_second_problem_is_posted():
        settings = load_settings({"model": "m", "alert_webhook": "http://127.0.0.1/hook"})
        async with background(Alerts(LiveSettings(settings), lambda: problems).run()):
            await asyncio.sleep(60)
            assert 2 <= len(posted_at) <= 6
            problems.clear()
            await asyncio.sleep(3600)
            problems.append(Problem(Kind.CRASH, "Crashed"))
            began = now()
            await asyncio.sleep(3600)
        return posted_at[-1] - began

    monkeypatch.setattr(asyncio, "to_thread", post)
    seconds = virtual_time.run(seconds_until_the_second_problem_is_posted())
    assert 0 < seconds <= alerts.SETTLE_SECONDS + 2 * alerts.CHECK_SECONDS


async def test_a_stop_in_the_middle_of_a_post_does_not_repeat_it(webhook):
    settings = LiveSettings(load_settings({"model": "m", "alert_webhook": webhook.url}))
    poster = Alerts(settings, lambda: [Problem(Kind.REDIS, "Down")])
    webhook.may_answer.clear()
    running = asyncio.create_task(poster.run())
    await until(lambda: webhook.posts)
    await cancel([running])
    webhook.may_answer.set()
    await poster.aclose()
    assert len(webhook.posts) == 1


async def test_a_gateway_that_gives_up_says_so_and_keeps_the_url_secret(kvgate, webhook):
    constants = {"gateway.telemetry.alerts.SETTLE_SECONDS": 3600}
    flags = "--workers", "1", "--alert-webhook", webhook.url, "--log-level", "debug"
    gateway = kvgate("sim", "--engine-command", "/bin/false", *flags, constants=constants)
    assert "a-secret" not in await asyncio.to_thread(gateway.failure, 120)
    [post] = webhook.posts
    assert "sim-0 has failed" in post["text"]


@given(st.lists(st.tuples(st.booleans(), st.booleans()), max_size=40))
def test_posts_alternate_and_follow_only_changes_that_last(seconds):
    announcements, posts, seen = Announcements(), [], []
    for moment, (has_problem, webhook_works) in enumerate([*seconds, *[(False, True)] * 3]):
        seen.append(has_problem)
        problems = [Problem(Kind.REDIS, f"Down at {moment}")] * has_problem
        due = announcements.due(problems, moment, 2)
        for news in due if webhook_works else ():
            posts.append(begins := not announcements.is_open(news))
            assert seen[-3:] == [begins] * 3
            announcements.note_posted(news)
    assert posts == [True, False] * (len(posts) // 2)


async def test_tokens_are_counted_by_model(cluster):
    gateway, _ = await cluster.start(1)
    for stream in (False, True):
        await gateway.post(chat(text(1), stream=stream))
    [row] = (await gateway.get("/usage")).json["rows"]
    assert row["cached_tokens"]
    assert await series(gateway, "tokens_total") == {
        f'model="sim",type="{kind}"': row[f"{kind}_tokens"]
        for kind in ("input", "cached", "output")
    }


def test_a_wrong_url_is_refused_without_being_shown():
    with pytest.raises(SetupError, match="--alert-webhook is not valid") as caught:
        load_settings({"model": "m", "alert_webhook": "hooks.example/a-secret"})
    assert "a-secret" not in str(caught.value)


def test_the_manual_explains_every_kind():
    page = (ROOT / "docs/alerts.md").read_text()
    assert [kind for kind in Kind if f"| `{kind}` |" not in page] == []
