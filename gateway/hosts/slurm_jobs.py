"""Submits and ends Slurm jobs, so that each model has as many replicas as it needs."""

import asyncio
import hashlib
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

from engines.errors import SetupError
from engines.lifecycle.phases import RUNNING
from engines.lifecycle.remote import Vacancy
from engines.tasks import now, until_set
from engines.trust import make_private_folder, require_trusted
from gateway.access.auth import Authenticator
from gateway.config.live import LiveSettings
from gateway.fleet.run_dir import generated_key_in
from gateway.fleet.worker_spec import safe_name
from gateway.hosts import slurm
from gateway.hosts.hosted import HostedModel
from gateway.hosts.job_policy import Followed, JobPolicy, Limits
from gateway.hosts.members import Members
from gateway.hosts.slurm import Job, SlurmError

log = logging.getLogger(__name__)

# squeue runs at the first interval while a job starts or ends, and else at the second, since
# clusters ask their users to poll it seldom.
LISTING_SECONDS = (5.0, 60.0)
# A job exits by itself after this long without a front, unless `idle_stop` is longer.
ORPHAN_SECONDS = 300


class SlurmJobs:
    """A job's name identifies its front and model, so a restarted front can find its jobs."""

    # Once the HTTP server listens, it sets this to the URL at which other hosts reach the front.
    own_url: str | None = None

    def __init__(
        self,
        settings: LiveSettings,
        models: Mapping[str, HostedModel],
        members: Members,
        authenticator: Authenticator,
    ) -> None:
        self._settings = settings
        self._models = models
        self._members = members
        self._authenticator = authenticator
        self._policies: defaultdict[str, JobPolicy] = defaultdict(JobPolicy)
        self._lasting_key: str | None = None
        self._listed_at = -math.inf
        self._problem: str | None = None
        self._submission: asyncio.Task[None] | None = None
        self._review_wanted = asyncio.Event()
        settings.subscribe_to_reloads(self._forgive)

    @property
    def problems(self) -> Iterator[str]:
        if self._problem:
            yield f"Slurm is unusable: {self._problem}"
        for name, model in self.models_by_job_name().items():
            if failure := self._failure_of(self._policies[name]):
                yield f"Slurm runs no new job of {model.name}: {failure}"

    def models_by_job_name(self) -> dict[str, HostedModel]:
        return {self._job_name(each): each for each in self._models.values() if each.entry.slurm}

    def describe(self) -> list[dict[str, Any]]:
        models = self.models_by_job_name()
        return [
            {
                "id": each.job.id,
                "model": models[name].name if name in models else None,
                "state": "ending" if each.ended_at else each.job.state.lower(),
                "reason": None if each.job.reason == "None" else each.job.reason,
                "is_serving": each.is_serving,
                "left_seconds": left if (left := each.left_seconds(now())) < math.inf else None,
            }
            for name, policy in self._policies.items()
            for each in policy.jobs.values()
        ]

    def explain(self, vacancy: Vacancy, model: HostedModel) -> None:
        policy = self._policies[self._job_name(model)]
        jobs = [each.job for each in policy.jobs.values() if each.ended_at is None]
        if jobs:
            job = max(jobs, key=lambda job: job.is_running)
            state = "is starting" if job.is_running else f"is {job.state.lower()}"
            reason = "" if job.is_running or job.reason == "None" else f" ({job.reason})"
            vacancy.explain(f"Slurm job {job.id} {state}{reason}", keeps_queue=True)
        elif failure := self._problem or self._failure_of(policy):
            vacancy.explain(failure, keeps_queue=False, has_failed=True)
        else:
            vacancy.explain("a request will submit a Slurm job", keeps_queue=True)

    def review_soon(self) -> None:
        self._review_wanted.set()

    async def open(self) -> None:
        """Load the join key, so that jobs from before a restart can rejoin, or raise SetupError."""
        if any(entry.slurm for entry in self._settings.current.deployments):
            await self._join_key()

    async def run(self) -> NoReturn:
        while True:
            # Keep polling while there are jobs, even if a reload has removed all their models.
            await until_set(self._review_wanted, LISTING_SECONDS[0] if self._jobs else None)
            try:
                await self._review()
            except (SlurmError, SetupError) as error:
                if str(error) != self._problem:
                    log.error("Slurm is unusable: %s", error)
                self._problem = str(error)
                await asyncio.sleep(LISTING_SECONDS[0])

    async def aclose(self) -> None:
        """Cancel the jobs. If the front has a fixed port, running ones stay, to rejoin it later."""
        if self._submission and not self._submission.done():
            log.info("Waiting for sbatch, so that its job can be cancelled")
            await asyncio.wait([self._submission])
        has_lasting_port = self._settings.current.port != 0
        for each in self._jobs:
            if not (has_lasting_port and (each.job.is_running or each.is_serving)):
                await self._end(slurm.cancel, each.job, "the gateway is stopping")

    @property
    def _jobs(self) -> list[Followed]:
        return [each for policy in self._policies.values() for each in policy.jobs.values()]

    async def _review(self) -> None:
        models = self.models_by_job_name()
        if not (models or self._jobs):
            return
        self._note_serving()
        if self._is_listing_due(models):
            await self._list(models)
            self._note_serving()
        for name, policy in list(self._policies.items()):
            if (model := models.get(name)) and model.entry.slurm:
                policy.note_options(model.entry.slurm.sbatch)
            steps = policy.steps(self._wanted_jobs(model, policy), self._limits(model), now())
            for job in steps.drain:
                await self._end(slurm.drain, job, "it is idle, or near its time limit")
            for job in steps.cancel:
                await self._end(slurm.cancel, job, "it is not needed, or does not serve")
            # Submit only after a fresh listing, since another front may have submitted a job.
            if model and steps.submits and now() - self._listed_at < LISTING_SECONDS[0]:
                # A front that stops during sbatch must still learn the job's id, to cancel it.
                self._submission = asyncio.create_task(self._submit(name, model, policy))
                await asyncio.shield(self._submission)

    def _is_listing_due(self, models: Mapping[str, HostedModel]) -> bool:
        is_changing = any(each.ended_at or not each.is_serving for each in self._jobs)
        for name, model in models.items():
            wanted = self._wanted_jobs(model, policy := self._policies[name])
            is_changing |= policy.lacks_jobs(wanted, self._limits(model), now())
        age_seconds = now() - self._listed_at
        if is_changing or self._problem:
            return age_seconds >= LISTING_SECONDS[0]
        return age_seconds >= LISTING_SECONDS[1] and (bool(self._jobs) or age_seconds == math.inf)

    async def _list(self, models: Mapping[str, HostedModel]) -> None:
        prefixes = {name.partition(".")[0] for name in (*models, *self._policies)}
        listed: defaultdict[str, list[Job]] = defaultdict(list)
        for job in await asyncio.to_thread(slurm.list_jobs, tuple(prefixes)):
            listed[job.name].append(job)
        self._listed_at, self._problem = now(), None
        for name in {*listed, *self._policies}:
            for job in self._policies[name].note_listing(listed[name], now()):
                log.info("Adopted Slurm job %s", job.id)

    def _note_serving(self) -> None:
        serving = {
            host.hello.job
            for host in self._members
            if host.hello.job and any(worker.phase in RUNNING for worker in host.workers)
        }
        for policy in self._policies.values():
            policy.note_serving(serving, now())

    def _wanted_jobs(self, model: HostedModel | None, policy: JobPolicy) -> int:
        if not (model and (options := model.entry.slurm)):
            return 0
        of_jobs, others = [1], 0
        for host in self._members:
            workers = sum(w.main_model == model.name and not w.is_spare for w in host.workers)
            if host.hello.job in policy.jobs:
                of_jobs.append(workers)
            else:
                others += workers
        wanted = math.ceil((model.wanted_replicas - others) / max(of_jobs))
        return min(max(wanted, options.min_jobs), options.max_jobs)

    def _limits(self, model: HostedModel | None) -> Limits:
        settings = self._settings.current
        if not model:
            return Limits(settings.start_timeout, settings.drain_timeout, idle_seconds=0)
        return Limits(model.entry.start_timeout, settings.drain_timeout, model.idle_seconds)

    async def _submit(self, name: str, model: HostedModel, policy: JobPolicy) -> None:
        entry = model.entry
        if not entry.slurm:
            return  # A reload has removed the section since the review decided to submit a job.
        url = self._join_url(model)
        seconds = max(ORPHAN_SECONDS, entry.idle_stop or 0)
        flags = f"--model={model.name}", "--port=0", f"--orphan-timeout={seconds}"
        key = await self._join_key()
        try:
            if not url:
                raise SlurmError("under uvicorn, `slurm` needs a `join_url`")
            job = await asyncio.to_thread(slurm.submit, name, entry.slurm.sbatch, url, flags, key)
        except SlurmError as error:
            log.error("Can't submit a Slurm job for %s: %s", model.name, error)
            policy.note_failure(str(error), now())
            # If sbatch gave no answer, the job may exist all the same.
            self._listed_at = -math.inf
        else:
            log.info("Submitted Slurm job %s for %s", job.id, model.name)
            policy.note_submission(job, now())

    async def _end(self, how: Callable[[Job], None], job: Job, why: str) -> None:
        log.info("Ending Slurm job %s, because %s", job.id, why)
        try:
            await asyncio.to_thread(how, job)
        except SlurmError as error:
            log.warning("Can't end Slurm job %s: %s", job.id, error)

    async def _join_key(self) -> str:
        settings = self._settings.current
        if settings.join_key:
            return settings.join_key.get_secret_value()
        if not self._lasting_key:
            self._lasting_key = await asyncio.to_thread(_lasting_key_in, settings.data_folder)
            self._authenticator.accept_hosts_with(self._lasting_key)
        return self._lasting_key

    def _failure_of(self, policy: JobPolicy) -> str | None:
        if now() >= policy.retry_at:
            return None
        said = (loss.cause for loss in self._members.losses if loss.job == policy.failed_job)
        details = next(said, "see its output.") if policy.failed_job else ""
        failure = f"{policy.failure}: {details}" if details else f"{policy.failure}."
        return f"{failure} The next try is after a wait, or after `kvgate reload`."

    def _forgive(self) -> None:
        for policy in self._policies.values():
            policy.forgive()

    def _job_name(self, model: HostedModel) -> str:
        """Name a model's jobs. The name must match `protocol.JOB_NAME`, which hosts check."""
        front, own = (_digest(text) for text in (self._join_url(model), model.name))
        return f"kvgate-{front}.{safe_name(model.name.rpartition('/')[2])}-{own[:4]}"

    def _join_url(self, model: HostedModel) -> str:
        assert model.entry.slurm
        return model.entry.slurm.join_url or self.own_url or ""


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def _lasting_key_in(data_folder: Path) -> str:
    """Return the key for jobs, which must still work after the front has restarted."""
    path = data_folder / "join-v1" / "key"
    try:
        make_private_folder(path.parent)
        key = generated_key_in(path)
        require_trusted(path)
        return key.strip()
    except OSError as error:
        cause = f"Can't keep the key of Slurm jobs in {path}: {error.strerror}."
        raise SetupError(cause, "Choose another --data-dir, or set KVGATE_JOIN_KEY.") from None
