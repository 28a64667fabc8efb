"""Who is to blame for an engine fault.

Every sequence of a failed step goes on probation: it runs in steps of its own until it is past
the tokens at which the fault struck. One that fails there again, alone and in the same way, is
accused. That takes two restarts however many shared the step.

A "step" is any work that several sequences share: a caller that sees no steps passes the requests
in flight.
"""

from dataclasses import dataclass
from typing import Protocol

# Restarts that no request explains, with no client served in between: more than this many in the
# window, and the server gives up.
MAX_RESTARTS = 12
RESTART_WINDOW = 300.0
# Faults alone, wherever they struck, after which a sequence is accused even so.
MAX_LONE_FAULTS = 4
MAX_CHARGES = 1024
# Two requests may together bring on a kill, for lack of memory. It then comes back as soon as they
# share steps again, within this many tokens, and their time apart grows by this factor.
KILL_TOKENS = 4

Site = tuple[int, int]  # the tokens [start, stop) that a sequence was working on
Charge = tuple[Site, str]  # where a fault struck, and its cause


class Suspect(Protocol):
    seq: int

    def fingerprint(self) -> bytes:
        """Equal for a request that is sent again."""


@dataclass
class _Record:
    site: Site | None = None  # set while on probation
    cause: str = ""
    alone: bool = False  # in the latest fault
    outside: bool = False
    shared_faults: int = 0  # these two leave out kills and freezes
    lone_faults: int = 0
    term: int = 0  # the tokens that it spent apart after its latest shared kill
    term_end: int | None = None
    serving: bool = False  # that term is not over

    def killed(self, site: Site) -> None:
        again = self.term_end is not None and site[0] < self.term_end + KILL_TOKENS
        self.term = KILL_TOKENS * max(1, self.term) if again else 0
        self.term_end, self.serving = site[1] + self.term, True


@dataclass
class _Case:
    time: float
    suspects: frozenset[int]
    countable: bool


class Blame:
    def __init__(self) -> None:
        self._records: dict[int, _Record] = {}
        self._cases: list[_Case] = []
        self._served = False  # since the latest fault
        # By fingerprint, for suspects that ended uncleared: a client that gives up on a hang and
        # tries again must not start with a clean record each time.
        self._charges: dict[bytes, Charge] = {}

    def fault(
        self, now: float, sites: dict[int, Site], cause: str, *, outside: bool, in_step: bool
    ) -> int | None:
        """Note a fault, and return the sequence that it accuses, if any.

        `outside` marks a cause that the machine or an operator can bring about as well (a kill,
        a freeze). It accuses only when it strikes the same lone sequence twice. `in_step` says
        that the engine was working on these very sequences.
        """
        self._cases = [case for case in self._cases if now - case.time < RESTART_WINDOW]
        for case in self._cases:
            case.countable &= not self._served
        self._served = False
        # Any other fault in a step may be the work of requests, in a way that a restart hides (a
        # cache hit, a pair). Counting those would let a client stop the server.
        self._cases.append(_Case(now, frozenset(sites), outside or not in_step))
        alone = len(sites) == 1
        accused = None
        for seq, site in sites.items():
            again = self.expects(seq, site, cause)
            record = self._records.setdefault(seq, _Record())
            if not outside:
                record.lone_faults += alone
                record.shared_faults += not alone
            elif not alone:
                record.killed(site)
            if (alone and again and (record.alone or not outside)) or (
                alone and not outside and record.lone_faults >= MAX_LONE_FAULTS
            ):
                accused = seq
            record.site, record.cause, record.alone, record.outside = site, cause, alone, outside
        return accused

    def expects(self, seq: int, site: Site, cause: str) -> bool:
        """Whether this would be the very fault for which the sequence is on probation."""
        record = self._records.get(seq)
        return record is not None and record.cause == cause and _overlap(record.site, site)

    def convict(self, seq: int) -> None:
        """Its faults are explained, so they count against neither the server nor its neighbours."""
        for case in self._cases:
            if seq in case.suspects:
                for other in case.suspects & self._records.keys():
                    record = self._records[other]
                    record.shared_faults = max(0, record.shared_faults - 1)
                    if record.shared_faults == 0 and not record.alone:
                        record.site, record.serving = None, False
        self._dismiss(seq)

    def advanced(self, seq: int, position: int) -> bool:
        """A sequence is computed up to `position`. True if that ends its probation or its term."""
        if (record := self._records.get(seq)) is None:
            return False
        before = record.site, record.serving
        if record.site is not None and position >= record.site[1]:
            record.site = None
        record.serving &= position < (record.term_end or 0)
        return record.site is None and before != (None, record.serving)

    def served(self) -> None:
        """A client got output, so the restarts until now have not stopped the server."""
        self._served = True

    def forget(self, seq: int) -> Charge | None:
        """A sequence has ended. If it was never cleared, its faults may have been its own."""
        record = self._records.pop(seq, None)
        if record is None or record.site is None:
            return None
        self._dismiss(seq)
        return None if record.outside else (record.site, record.cause)

    def reopen(self, seq: int, charge: Charge) -> None:
        """Put a sequence on the probation that `forget` cut short."""
        self._records[seq] = _Record(*charge)

    def adjourn(self, suspect: Suspect) -> None:
        """`forget` it, but for the day that it is sent again."""
        if charge := self.forget(suspect.seq):
            self._charges[suspect.fingerprint()] = charge
            if len(self._charges) > MAX_CHARGES:
                del self._charges[next(iter(self._charges))]

    def recall(self, suspect: Suspect) -> None:
        """`reopen` its probation, if one like it was adjourned."""
        if self._charges and (charge := self._charges.pop(suspect.fingerprint(), None)):
            self.reopen(suspect.seq, charge)

    def on_probation(self, seq: int) -> bool:
        return seq in self._records and self._records[seq].site is not None

    def isolated(self, seq: int) -> bool:
        """Whether it runs in steps that overlap no other work.

        Beyond a probation, it does so to the end after two shared faults, as some faults need two
        requests. So it does when one more lone fault would accuse it: an engine that looks ahead
        plans for other requests during an ordinary step, and may die of one of those.
        """
        record = self._records.get(seq)
        return record is not None and (
            record.site is not None
            or record.serving
            or record.shared_faults >= 2
            or record.lone_faults >= MAX_LONE_FAULTS - 1
        )

    def too_many_restarts(self) -> bool:
        settled = [
            case
            for case in self._cases
            if case.countable and not any(map(self.on_probation, case.suspects))
        ]
        return len(settled) > MAX_RESTARTS

    def _dismiss(self, seq: int) -> None:
        self._cases = [case for case in self._cases if seq not in case.suspects]


def _overlap(a: Site | None, b: Site) -> bool:
    return a is not None and a[0] < b[1] and b[0] < a[1]
