"""Finds the probes for glibc's locks, which are in libc, or before 2.34 in libpthread."""

from __future__ import annotations

from collections.abc import Iterator

from .....tracefile.levels import Level
from ....binary.disassembly import JUMPS, Disassembly
from ....binary.instruction import Flow, Instruction
from ...ops import Hint, Op, Probe
from .choice import (
    ProbedFunction,
    entry_probe,
    keeps_first_argument,
    probe_function,
    probe_functions,
    result_probes,
)

_ALWAYS_SUCCEED = {
    Op.MUTEX_LOCK: ["pthread_mutex_lock"],
    Op.MUTEX_UNLOCK: ["pthread_mutex_unlock"],
    Op.COND_WAIT: ["pthread_cond_wait", "pthread_cond_timedwait", "pthread_cond_clockwait"],
    Op.INIT: ["pthread_mutex_init", "pthread_rwlock_init", "sem_init"],
    Op.DESTROY: ["pthread_mutex_destroy", "pthread_rwlock_destroy", "sem_destroy"],
    Op.RW_READ: ["pthread_rwlock_rdlock"],
    Op.RW_WRITE: ["pthread_rwlock_wrlock"],
    Op.RW_UNLOCK: ["pthread_rwlock_unlock"],
    Op.SEM_POST: ["sem_post"],
}
_MAY_FAIL = {
    Op.MUTEX_TRY: ["pthread_mutex_trylock", "pthread_mutex_timedlock", "pthread_mutex_clocklock"],
    Op.RW_TRY_READ: ["pthread_rwlock_tryrdlock", "pthread_rwlock_timedrdlock", "pthread_rwlock_clockrdlock"],
    Op.RW_TRY_WRITE: ["pthread_rwlock_trywrlock", "pthread_rwlock_timedwrlock", "pthread_rwlock_clockwrlock"],
    Op.SEM_WAIT: ["sem_wait"],
    Op.SEM_TRY: ["sem_timedwait", "sem_clockwait"],
}


def find(code: Disassembly, level: Level) -> list[Probe]:
    """Returns the probes that one of glibc's libraries needs at this level."""
    a64l = code.binary.exported("a64l")
    functions = [] if a64l is None else [ProbedFunction(a64l, Op.MESSAGE)]
    # Before 2.34, libc's functions of the other names only forward to libpthread's.
    if code.binary.exported("pthread_create") is None:
        return probe_functions(code, functions)
    always = {"pthread_exit": Op.THREAD_EXIT, "sigaction": Op.SIGACTION}
    functions += [ProbedFunction(code.required(name), op) for name, op in always.items()]
    if level is Level.GIL:
        functions.append(ProbedFunction(code.required("pthread_cond_signal"), Op.COND_SIGNAL))
    if level is not Level.LOCKS:
        return probe_functions(code, functions)
    return [*probe_functions(code, [*functions, *_locks(code)]), *_sem_trywait(code), *once_probes(code)]


def _locks(code: Disassembly) -> Iterator[ProbedFunction]:
    for table in (_ALWAYS_SUCCEED, _MAY_FAIL):
        for op, names in table.items():
            for name in names:
                # The functions that take a clock came with 2.30.
                entry = code.binary.exported(name) if "_clock" in name else code.required(name)
                if entry is not None:
                    hint = Hint.TIMEOUT if op is Op.SEM_TRY else Hint.NONE
                    yield ProbedFunction(entry, op, hint, result=table is _MAY_FAIL)


def _sem_trywait(code: Disassembly) -> list[Probe]:
    entry = code.required("sem_trywait")
    if keeps_first_argument(code, entry):
        return result_probes(code, entry, Op.SEM_TRIED)
    return probe_function(code, ProbedFunction(entry, Op.SEM_TRY, result=True))


def once_probes(code: Disassembly) -> list[Probe]:
    """Returns probes on the slow path of pthread_once alone, or none if that path can't be told apart."""
    entry = code.required("pthread_once")
    check = code.straight_line(entry)
    branch = check[-1]
    if branch.flow is not Flow.BRANCH or branch.target is None:
        return []
    fast, slow = code.straight_line(branch.end), code.straight_line(branch.target)
    if fast[-1].flow is not Flow.RETURN:
        fast, slow = slow, fast
    if fast[-1].flow is not Flow.RETURN:
        return []

    own = code.piece(entry)
    callee = slow[-1].target if slow[-1].flow is Flow.JUMP else slow[0].address
    if callee is not None and callee not in own and code.starts_piece(callee):
        return [
            *result_probes(code, callee, Op.ONCE_DONE),
            entry_probe(code, code.straight_line(callee), Op.ONCE),
        ]

    # The slow path lies inline. Only the branch may lead to either path, or they could share a return.
    if not (_only_way_in(code, branch, fast) and _only_way_in(code, branch, slow[:1])):
        return []
    fast_return = code.offset(fast[-1])
    done = [probe for probe in result_probes(code, entry, Op.ONCE_DONE) if probe.offset != fast_return]
    return [*done, entry_probe(code, check + slow, Op.ONCE, skip=len(check))]


def _only_way_in(code: Disassembly, branch: Instruction, line: list[Instruction]) -> bool:
    """Returns whether these instructions are reached only through the branch."""
    addresses = {each.address for each in line}
    others = [each for each in code.neighbourhood(branch.address) if each != branch]
    if any(each.flow in JUMPS and each.target in addresses for each in others):
        return False
    own = code.piece(line[0].address).values()
    earlier = [each for each in own if each.address < line[0].address and "nop" not in each.mnemonic]
    return not earlier or earlier[-1] == branch or earlier[-1].flow in (Flow.JUMP, Flow.RETURN)
