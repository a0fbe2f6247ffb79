"""Chooses the instructions to probe: one that a call passes exactly once, and all where it returns."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ....binary.disassembly import JUMPS, Disassembly
from ....binary.instruction import Flow, Instruction, Trap
from ...ops import Hint, Op, Probe

# How many argument registers the BPF program reads, where that isn't one.
_ARGUMENT_COUNTS = {
    **dict.fromkeys((Op.ENSURE, Op.ENSURE_RELEASE, Op.THREAD_EXIT, Op.IMPORT), 0),
    **dict.fromkeys((Op.COND_WAIT, Op.THROW, Op.PYTHREAD_ACQUIRE), 2),
    **dict.fromkeys((Op.WARN_FORMAT, Op.LOCK_ACQUIRE, Op.RLOCK_ACQUIRE), 4),
}
_MAKE_BOOL = "PyBool_FromLong"


class ProbedFunction(NamedTuple):
    """A function to be probed, and what a call of it means."""

    entry: int
    op: Op
    hint: Hint = Hint.NONE
    result: bool = False  # whether its returns are probed too


def probe_functions(code: Disassembly, functions: Iterable[ProbedFunction]) -> list[Probe]:
    """Returns probes for the functions, except for one that calls another of them and would count twice."""
    distinct = list(dict.fromkeys(functions))
    probes = []
    for function in distinct:
        peers = {other.entry for other in distinct if other.op is function.op} - {function.entry}
        if not (peers and peers & _callees(code, function.entry)):
            probes += probe_function(code, function)
    return probes


def probe_function(code: Disassembly, function: ProbedFunction) -> list[Probe]:
    """Returns the probes for one function: those on its returns, if wanted, and then that on its entry."""
    results = result_probes(code, function.entry) if function.result else []
    return [*results, entry_probe(code, code.straight_line(function.entry), function.op, function.hint)]


def _callees(code: Disassembly, entry: int) -> set[int | None]:
    own = code.piece(entry)
    transfers = (each for each in code.neighbourhood(entry) if each.flow is not Flow.NEXT)
    return {code.destination(each) for each in transfers if each.target not in own}


def entry_probe(
    code: Disassembly, path: list[Instruction], op: Op, hint: Hint = Hint.NONE, skip: int = 0
) -> Probe:
    """Returns the cheapest sound probe on a path from a function's entry, past `skip` instructions."""
    arguments = 1 if Hint.NO_ARGUMENTS in hint else _ARGUMENT_COUNTS.get(op, 1)
    arguments += Hint.ONLY_TRIES in hint
    # A post retries its compare-and-swap in a loop, and the BPF program drops the repeats.
    joins = set() if op is Op.SEM_POST else _joins(code, path)
    stepped, pushed = None, 0
    for index, instruction in enumerate(path):
        if instruction.address in joins:
            break
        trap = code.trap(instruction) if index >= skip else Trap.REFUSED
        if trap is Trap.EMULATED:
            return probe_at(code, instruction, op, hint, pushed)
        if trap is Trap.STEPPED and stepped is None:
            stepped = probe_at(code, instruction, op, hint, pushed)
        effect = code.cpu.effect(instruction)
        if effect is None or effect.stores or (effect.argument is not None and effect.argument < arguments):
            break
        pushed += effect.pushes
    if stepped is None:
        raise code.refusal(f"no instruction at {path[0].address:#x} can take a probe for {op.name}")
    return stepped


def _joins(code: Disassembly, path: list[Instruction]) -> set[int | None]:
    """Returns the addresses that jumps lead to from outside the path, which a call may pass twice."""
    entry = path[0].address
    jumps = {each for each in code.neighbourhood(entry) if each.flow in JUMPS} - set(path[:-1])
    joins = {jump.target for jump in jumps}
    if any(each.flow is Flow.SWITCH for each in code.piece(entry).values()) and len(path) > 1:
        joins.add(path[-1].address)  # a table may lead back to the head of a loop, though not to a prologue
    return joins


def probe_at(code: Disassembly, at: Instruction, op: Op, hint: Hint = Hint.NONE, pushed: int = 0) -> Probe:
    """Returns a probe on this very instruction, or raises if the kernel would refuse it."""
    trap = code.trap(at)
    if trap is Trap.REFUSED:
        raise code.refusal(f"the kernel takes no probe on the `{at.mnemonic}` at {at.address:#x}")
    return Probe(offset=code.offset(at), op=op, hint=hint, pushed=pushed, emulated=trap is Trap.EMULATED)


def result_probes(code: Disassembly, entry: int, op: Op = Op.RESULT) -> list[Probe]:
    """Returns a probe for each place where the function returns."""
    return [
        probe_at(code, each, op, Hint.NONE if each.flow is Flow.RETURN else Hint.IN_ARGUMENT)
        for each in _returns(code, entry)
    ]


def _returns(code: Disassembly, entry: int) -> Iterator[Instruction]:
    """Yields the returns, and the tail calls of PyBool_FromLong, which is too busy to be probed itself."""
    make_bool = code.binary.exported(_MAKE_BOOL)
    seen: set[int] = set()
    pending = [entry]
    while pending:
        if (address := pending.pop()) in seen:
            continue
        piece = code.piece(address)
        seen.update(piece)
        yield from (each for each in piece.values() if each.flow is Flow.RETURN)
        for jump in code.exits(piece):
            destination = code.destination(jump)
            makes_bool = code.imported(jump) == _MAKE_BOOL or (destination and destination == make_bool)
            if makes_bool and jump.flow is Flow.JUMP:  # a probe on a conditional one fires either way
                yield jump
            elif destination is None:
                raise code.refusal(f"the tail call at {jump.address:#x} can't be followed")
            else:
                pending.append(destination)


def keeps_first_argument(code: Disassembly, entry: int) -> bool:
    """Returns whether the function's first argument is still in its register wherever it returns."""
    piece = code.piece(entry)
    effects = (code.cpu.effect(each) for each in piece.values())
    return not any(code.exits(piece)) and all(each is not None and each.argument != 0 for each in effects)
