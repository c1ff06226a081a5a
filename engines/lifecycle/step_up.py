"""Starts or wakes the wanted workers that fit, and chooses whom to evict for those that don't."""

from collections.abc import Iterable
from typing import cast

from engines.lifecycle.eviction import Eviction, MemoryObstacle, choose_victim, must_give_way
from engines.lifecycle.launched import LaunchedWorker
from engines.lifecycle.orders import order
from engines.lifecycle.peers import Peers
from engines.lifecycle.phases import RUNNING, SLEEPING, Goal, Phase
from engines.lifecycle.rights import Right, WakeClaim
from engines.lifecycle.room import Room
from engines.lifecycle.traffic import Traffic
from engines.lifecycle.worker import Worker


class StepUp:
    def __init__(self, room: Room, peers: Peers, prewarming: set[Worker]) -> None:
        self._prewarming = prewarming
        self._room = room
        self._peers = peers
        # The starts of extra replicas and for --prewarm. They are aborted if a request needs the
        # GPU.
        self._optional_starts: dict[Worker, Right] = {}

    def admit(self, claims: Iterable[WakeClaim], traffic: Traffic) -> dict[Worker, Eviction]:
        self._update_optional_starts(traffic)
        room, evictions, seen = self._room, dict[Worker, Eviction](), set[Worker]()
        # Claims come most urgent first. Once one has chosen a GPU, later ones must leave it alone.
        reserved_gpus: set[str] = set()
        is_ram_reserved = False
        for claim in claims:
            worker = claim.worker
            if worker in seen or worker in evictions or self._peers.are_waking(worker):
                continue
            if not worker.is_resting or (is_ram_reserved and worker.phase not in SLEEPING):
                continue
            seen.add(worker)
            if worker.phase is Phase.DORMANT:
                gpus = room.cheapest_gpus(claim, traffic, reserved_gpus)
                cast(LaunchedWorker, worker).move_to(gpus)
            if reserved_gpus.intersection(worker.gpus):
                continue
            if claim.is_optional and room.is_blocked(claim, traffic):
                order(worker, Goal.REST, "waiting for a GPU that other models can spare")
                continue
            in_ram = room.ram.obstacle_to_start(worker)
            self._call_off_starts_for(claim, in_ram)
            obstacle = room.gpu.obstacle(worker, worker.gpus) or in_ram
            if obstacle is None:
                reserved_gpus.update(worker.gpus)
                if room.gpu.is_quiet(worker):
                    self._start_or_wake(claim)
                continue
            victims, reason = claim.victims(obstacle, traffic), obstacle.reason
            if claim.right is Right.ALL_BUT_PEOPLE and obstacle.evictable() and not victims:
                reason += ", which people are using"
            order(worker, Goal.REST, reason)
            if victims:
                reserved_gpus.update(worker.gpus)
                is_ram_reserved = is_ram_reserved or obstacle is in_ram
                victim = choose_victim(victims, traffic)
                eviction = Eviction(worker, obstacle.step, claim.is_for_people)
                if must_give_way(victim, eviction, traffic):
                    evictions.setdefault(victim, eviction)
        return evictions

    def _start_or_wake(self, claim: WakeClaim) -> None:
        worker = claim.worker
        if worker.phase is Phase.DORMANT and claim.is_optional and not claim.rival_load:
            self._optional_starts[worker] = claim.right
        if claim.right is Right.WHOEVER_MAY_SLEEP:
            self._prewarming.add(worker)
        order(worker, Goal.SERVE)

    def _call_off_starts_for(self, claim: WakeClaim, in_ram: MemoryObstacle | None) -> None:
        """Abort the less urgent starts in this claim's way, as each blocks its GPU for a minute."""
        for other, right in self._optional_starts.items():
            is_prewarming = right is Right.WHOEVER_MAY_SLEEP
            outranks = claim.right < right and (claim.is_essential or is_prewarming)
            needs_ram = is_prewarming and in_ram is not None
            is_in_the_way = needs_ram or set(other.gpus) & set(claim.worker.gpus)
            if outranks and is_in_the_way and other.phase is Phase.STARTING:
                order(other, Goal.STOP, f"to make room for {claim.worker.name}")

    def _update_optional_starts(self, traffic: Traffic) -> None:
        for worker in list(self._optional_starts):
            replicas = traffic.workers.same_model_as(worker)
            is_only_hope = all(other.phase not in RUNNING for other in replicas)
            if (is_only_hope and worker in traffic.wanted) or not _is_starting(worker):
                del self._optional_starts[worker]


def _is_starting(worker: Worker) -> bool:
    is_told_to = worker.phase is Phase.DORMANT and worker.desired.goal is Goal.SERVE
    return is_told_to or worker.phase is Phase.STARTING
