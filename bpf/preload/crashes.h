/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Records crashes. The library's handler stands in for the job's own handler, or for the default action, and
 * sigaction shows the job only what the job has set.
 */
#pragma once

#include "hits.h"
#include "real.h"
#include "state.h"

typedef void signal_handler(int, siginfo_t *, void *);

static struct {
	signal_handler *handler; /* the job's, or 0 for the default action */
	int flags;
} crash_actions[LAST_CRASH_SIGNAL + 1];

static int catches_crashes;

static void abandon_hit(struct own_thread *me);

static void copy_registers(u64 *registers, mcontext_t *context)
{
#if defined(GILSCOPE_x86_64)
	static const u8 order[] = { REG_R15, REG_R14, REG_R13, REG_R12, REG_RBP, REG_RBX, REG_R11, REG_R10,
				    REG_R9,  REG_R8,  REG_RAX, REG_RCX, REG_RDX, REG_RSI, REG_RDI };

	for (int i = 0; i < sizeof(order); i++)
		registers[i] = context->gregs[order[i]];
	registers[REG_IP] = context->gregs[REG_RIP];
	registers[REG_SP] = context->gregs[REG_RSP];
#else
	memcpy(registers, context->regs, sizeof(context->regs));
	registers[REG_IP] = context->pc;
	registers[REG_SP] = context->sp;
#endif
}

/* Tells the recorder how a process has ended, or is about to. */
static void send_exit(u32 pid, int status)
{
	struct note *note = begin_note(WHAT_EXIT, status);

	if (note)
		note->pid = pid;
	end_note();
}

static NOT_INLINED void record_crash(int number, ucontext_t *context, int is_fatal)
{
	struct own_thread *me = self;

	if (is_fatal && has_self(me) && me->busy_at) /* as when the job passes a bad pointer for a mutex */
		abandon_hit(me);
	me = enter(CALL_OF(0), 0);
	if (!me)
		return;
	if (system_call(SYS_getpid) == process.pid) { /* A child of vfork shares all this. */
		me->live_stack.size = 0; /* It may have overflowed. */
		copy_registers(me->registers, &context->uc_mcontext);
		end_interrupted_wait(me);
		begin_step(&me->hit);
		check_finalizing(&me->hit);
		set_step_position(plan_rare_event(&me->hit, TYPE_SIGNAL, number, is_fatal ? FLAG_FATAL : 0), own_registers());
		run_rare_step(me);
		if (is_fatal)
			send_exit(process.pid, number);
	}
	leave(me);
}

/* Sends the signal again with its default action. It arrives once the handler returns, as it first did. */
static NOT_INLINED void die_of(int number, siginfo_t *information)
{
	long pid = system_call(SYS_getpid), tid = system_call(SYS_gettid);

	real.sigaction(number, &(struct sigaction){ .sa_handler = SIG_DFL }, 0);
	if (system_call(SYS_rt_tgsigqueueinfo, pid, tid, number, information))
		system_call(SYS_tgkill, pid, tid, number);
}

static void on_crash(int number, siginfo_t *information, void *context)
{
	signal_handler *handler = load_acquire(crash_actions[number].handler);

	record_crash(number, context, !handler);
	if (handler)
		__attribute__((musttail)) return handler(number, information, context);
	die_of(number, information);
}

/* Does what sigaction does, for a crash signal. */
static int set_crash_action(int number, const struct sigaction *new, struct sigaction *old)
{
	__typeof__(*crash_actions) before = crash_actions[number];
	struct sigaction ours;

	if (new && new->sa_handler != SIG_IGN) {
		ours = *new;
		if (new->sa_sigaction != on_crash) { /* The job may have found ours in some other way. */
			crash_actions[number].flags = new->sa_flags;
			store_release(crash_actions[number].handler, new->sa_sigaction);
		}
		ours.sa_sigaction = on_crash;
		ours.sa_flags = SA_SIGINFO | (new->sa_handler == SIG_DFL ? SA_ONSTACK : new->sa_flags);
		new = &ours;
	}
	if (real.sigaction(number, new, old)) {
		crash_actions[number] = before;
		return -1;
	}
	if (old && old->sa_sigaction == on_crash) {
		old->sa_sigaction = before.handler;
		old->sa_flags = before.handler ? (old->sa_flags & ~SA_SIGINFO) | (before.flags & SA_SIGINFO) : before.flags;
	}
	return 0;
}

/* Puts the library's handlers in, or takes them out again. */
static void catch_crashes(int wanted)
{
	struct sigaction action;

	for (int number = 1; number <= LAST_CRASH_SIGNAL && wanted != catches_crashes; number++) {
		if (!is_crash_signal(number) || set_crash_action(number, 0, &action))
			continue;
		if (wanted)
			set_crash_action(number, &action, 0);
		else
			real.sigaction(number, &action, 0);
	}
	catches_crashes = wanted;
}

/* Returns whether the library's handler stands in for the job's. Finalization sets handlers early on, too. */
static int stands_in(struct call *call, unsigned number)
{
	observe(call, OP_SIGACTION, 0, 0, 0);
	return catches_crashes && is_crash_signal(number) && system_call(SYS_getpid) == process.pid;
}

EXPORTED int sigaction(int number, const struct sigaction *new, struct sigaction *old)
{
	if (unforked && stands_in(CALL_OF(real.sigaction), number))
		return set_crash_action(number, new, old);
	return REAL(sigaction)(number, new, old);
}

EXPORTED sighandler_t signal(int number, sighandler_t handler)
{
	struct sigaction new = { .sa_handler = handler, .sa_flags = SA_RESTART }, old;

	if (!unforked || handler == SIG_ERR || !stands_in(CALL_OF(real.signal), number))
		return REAL(signal)(number, handler);
	sigaddset(&new.sa_mask, number);
	return set_crash_action(number, &new, &old) ? SIG_ERR : old.sa_handler;
}
