import asyncio

import pytest

from engines import supervisor as supervision
from engines.errors import SetupError
from engines.supervisor import Supervisor
from engines.tasks import background, now
from loadtests import virtual_time


async def crash():
    raise RuntimeError("boom")


def test_a_crashed_task_runs_again_and_is_shown_for_a_minute():
    async def main():
        supervisor, starts = Supervisor(), []

        async def flaky():
            starts.append(now())
            if len(starts) < 4:
                await crash()

        await supervisor.start("flaky", flaky)
        assert [round(start - starts[0], 3) for start in starts] == [0, 0.1, 0.3, 0.7]
        [problem] = supervisor.problems
        assert "'flaky' has crashed 3 time(s), last with RuntimeError: boom" in problem
        await asyncio.sleep(supervision.CRASH_MEMORY_SECONDS)
        assert supervisor.problems == []

    virtual_time.run(main())


def test_only_an_essential_task_that_keeps_crashing_is_fatal():
    async def crash_rarely():
        await asyncio.sleep(supervision.CRASH_MEMORY_SECONDS + 1)
        await crash()

    async def main():
        supervisor = Supervisor()
        tasks = [
            supervisor.start("extra", crash),
            supervisor.start("rare", crash_rarely, essential=True),
        ]
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(supervisor.until_fatal(), 3600)
        assert not any(task.done() for task in tasks)
        supervisor.start("core", crash, essential=True)
        with pytest.raises(SetupError, match="'core' keeps crashing: RuntimeError: boom"):
            await asyncio.wait_for(supervisor.until_fatal(), 60)

    virtual_time.run(main())


async def test_crashes_of_short_jobs_and_of_timers_are_shown():
    supervisor = Supervisor()
    with supervisor.watching_callbacks():
        asyncio.get_running_loop().call_later(0.001, lambda: 1 / 0)
        supervisor.start_once("job", crash())
        await asyncio.sleep(0.05)
    shown = " ".join(supervisor.problems)
    assert ("'job'" in shown, "ZeroDivisionError" in shown) == (True, True)


async def test_a_crash_in_the_background_of_a_block_ends_the_block():
    with pytest.raises(RuntimeError, match="boom"):
        async with background(asyncio.sleep(60), crash()):
            await asyncio.sleep(60)
