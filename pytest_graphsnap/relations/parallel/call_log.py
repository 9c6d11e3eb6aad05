"""Matches the calls of all ranks, and says when they conflict or can never be answered."""

from __future__ import annotations

from collections import defaultdict

from .rank_findings import Call, Channel, Conflict

#: The sender in the channel of a recv that takes any.
ANY = -1


class CallLog:
    def __init__(self) -> None:
        self._calls: dict[tuple[Channel, int], list[Call]] = defaultdict(list)
        #: Each rank's calls in order, with their positions on their channels.
        self._of_rank: dict[int, list[tuple[Call, int]]] = defaultdict(list)
        #: The ranks that receive from any sender. What is sent to them cannot be matched.
        self._open: set[int] = set()

    def add(self, call: Call) -> Conflict | None:
        own = self._calls[call.channel, call.rank]
        self._of_rank[call.rank].append((call, len(own)))
        own.append(call)
        if ANY in call.channel.ranks:
            self._open.add(call.rank)
        together = self._together(call.channel, len(own) - 1)
        if len(together) < len(call.channel.ranks) or self._is_open(call):
            return None
        return None if _are_compatible(together) else Conflict(tuple(together))

    def last(self, rank: int) -> Call | None:
        return self._of_rank[rank][-1][0] if self._of_rank[rank] else None

    def unanswered(self, rank: int) -> Call | None:
        """Return the first of a rank's calls that some other rank has yet to join."""
        return next((call for call, at in self._of_rank[rank] if self._lacks(call, at)), None)

    def is_blocked(self, rank: int) -> bool:
        """Return whether a rank is in a collective that some other rank has yet to join."""
        last = self._of_rank[rank][-1:]
        return any(call.channel.is_collective and self._lacks(call, at) for call, at in last)

    def _together(self, channel: Channel, at: int) -> list[Call]:
        ranks = sorted(channel.ranks)
        return [call for rank in ranks for call in self._calls[channel, rank][at : at + 1]]

    def _lacks(self, call: Call, at: int) -> bool:
        joined = len(self._together(call.channel, at))
        return joined < len(call.channel.ranks) and not self._is_open(call)

    def _is_open(self, call: Call) -> bool:
        return not call.channel.is_collective and call.channel.ranks[1] in self._open


def _are_compatible(calls: list[Call]) -> bool:
    """Return whether calls agree in kind, dtype, size, reduction, root and all_to_all's splits."""
    channel = calls[0].channel
    if channel.is_collective and len({call.kind for call in calls}) > 1:
        return False
    if len({(call.dtype, call.elements, call.reduction, call.root) for call in calls}) > 1:
        return False
    members = sorted(calls, key=lambda call: channel.ranks.index(call.rank))
    arriving = list(zip(*(call.sends for call in members)))  # At each member, from each member.
    return not arriving or arriving == [call.expects for call in members]
