/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Each thread's held locks, the orders that they make, and glibc's and C++'s locks. */
#pragma once

#define ADDRESS_MASK 0xffffffffffffULL
#define RWLOCK_SIZE 56
#define ONCE_IN_PROGRESS 1

struct mutex_state { /* the head of pthread_mutex_t */
	u32 word;
	u32 count;
	u32 owner;
	u32 users;
	u32 kind;
};
enum { MUTEX_TYPE = 3, MUTEX_RECURSIVE = 1, MUTEX_ERRORCHECK = 2 };

/* ---- Identity: an address is not one, since the next object may take it ---- */

INLINE struct lock *known_lock(struct here *here, u64 address)
{
	struct lock_key key = { address, here->thread->image };

	return find_lock(&key);
}

INLINE struct lock *new_lock(struct here *here, u64 address)
{
	struct lock_key key = { address, here->thread->image };
	struct lock lock = { .birth = mix(0, here->now) | 1, .born_in = here->target->window };

	put_lock(&key, &lock);
	return find_lock(&key);
}

INLINE u64 tagged(u64 address, struct lock *lock)
{
	return lock ? address | (u64)lock->birth << 48 : address;
}

INLINE void identify(struct here *here, struct hold *hold, struct lock *lock)
{
	if (!lock)
		return;
	hold->lock = tagged(hold->lock, lock);
	hold->birth = lock->birth;
	if (lock->born_in == here->target->window)
		hold->flags |= FLAG_PROVEN;
}

/* ---- The held set ---- */

INLINE void push_hold(struct here *here, struct hold *hold)
{
	struct thread *thread = here->thread;
	u64 depth = thread->order.depth;

	PIN(depth);
	if (depth >= MAX_HELD) {
		thread->excess++;
		return;
	}
	thread->held[depth] = *hold;
	thread->order.depth = depth + 1;
	thread->held_hash += mix(hold->lock, hold->birth);
	thread->site_hash += hold->site;
}

INLINE void drop_hold(struct thread *thread, struct hold *hold)
{
	u64 last = thread->order.depth - 1;

	PIN(last);
	if (last >= MAX_HELD)
		return;
	thread->held_hash -= mix(hold->lock, hold->birth);
	thread->site_hash -= hold->site;
	*hold = thread->held[last];
	thread->order.depth = last;
}

/* Searches from the top, where it nearly always is. */
INLINE struct hold *find_hold(struct thread *thread, u64 address)
{
	/* The index goes through memory, so that the verifier sees one result, whichever turn found it. */
	thread->cursor = thread->order.depth;
#pragma nounroll
	for (int i = 0; i < MAX_HELD; i++) {
		u64 index;

		FORGET();
		index = --thread->cursor;
		PIN(index);
		if (index >= MAX_HELD)
			break;
		if ((thread->held[index].lock & ADDRESS_MASK) == address)
			return &thread->held[index];
	}
	return 0;
}

INLINE void release(struct here *here, struct hold *hold, u64 address, u32 kind, u32 flags)
{
	struct thread *thread = here->thread;

	if (hold) {
		emit(here, TYPE_RELEASE, hold->kind, hold->lock, flags | (hold->flags & FLAG_SHARED));
		drop_hold(thread, hold);
		return;
	}
	emit(here, TYPE_RELEASE, kind, tagged(address, known_lock(here, address)), flags);
	if (thread->excess)
		thread->excess--;
}

INLINE int still_held(struct here *here, struct hold *hold)
{
	u64 address = hold->lock & ADDRESS_MASK;
	struct lock *lock;

	switch (hold->kind) {
	case KIND_MUTEX:
		return user32(address + MUTEX_OWNER) == here->thread->ns_tid;
	case KIND_ONCE:
		/* The word also tells of an initializer that threw, which passes no return. */
		if (user32(address) & ONCE_IN_PROGRESS)
			return 1;
		emit(here, TYPE_RELEASE, KIND_ONCE, hold->lock, 0);
		here->thread->onces--;
		return 0;
	case KIND_RWLOCK:
	case KIND_GUARD:
		return 1;
	}
	lock = known_lock(here, address);
	return lock && lock->birth == hold->birth && lock->holder == here->thread->tid;
}

/* Forgets holds that ended without this thread's release. */
INLINE void prune_holds(struct here *here)
{
	struct thread *thread = here->thread;

	if (thread->handovers == here->target->handovers && !thread->onces)
		return;
	thread->handovers = here->target->handovers;
	thread->cursor = thread->order.depth;
#pragma nounroll
	for (int i = 0; i < MAX_HELD; i++) {
		u64 index;

		FORGET();
		index = --thread->cursor; /* from the top, since drop_hold fills a hole with the last */
		PIN(index);
		if (index >= MAX_HELD)
			break;
		if (!still_held(here, &thread->held[index]))
			drop_hold(thread, &thread->held[index]);
	}
}

/* Sends a blocking request with all that is held at it: when new, on a second thread, and as it recurs. */
INLINE void send_order(struct here *here, struct hold *request)
{
	struct thread *thread = here->thread;
	struct order *order = &thread->order;
	u64 depth = order->depth, gil = order->gil.lock, key;
	struct seen *seen, fresh = { 1, thread->tid };

	if (!depth && !gil)
		return;
	if (thread->excess) {
		/* One of the locks that we had no room for may be a gate. */
		lose(here->settings, CAUSE_NESTING, here->now);
		return;
	}
	key = mix(mix(request->site, request->lock), thread->held_hash ^ request->birth ^ gil);
	/* It matters whether the GIL was held without a break since the first of them was taken. */
	key = mix(key, request->flags ^ (depth ? (u64)(order->gil.since - thread->held[0].since) >> 63 << 16 : 0));
	seen = find_seen(&key);
	if (seen) {
		fresh.count = ++seen->count;
		if (seen->tid && seen->tid != thread->tid)
			seen->tid = 0;
		else if (fresh.count != 8 && fresh.count != 64)
			return;
	}
	order->request = *request;
	order->gil.kind = KIND_GIL;
	order->tid = thread->tid;
	order->image = thread->image;
	order->count = fresh.count;
	PIN(depth);
	if (depth > MAX_HELD || output_order(order, sizeof(*order) + depth * sizeof(struct hold)))
		lose(here->settings, CAUSE_RING, here->now);
	else if (!seen)
		put_seen(&key, &fresh);
}

/* ---- Requests ---- */

/* One that returns only with the lock. No probe on its return is needed: see FLAG_PENDING. */
INLINE struct step *plan_acquire(struct here *here, u32 kind, u64 address, u32 flags)
{
	return plan(here, TYPE_ACQUIRE, kind, address, flags | FLAG_PENDING,
		    TODO_SITE | TODO_ORDER | TODO_EMIT | TODO_HOLD | TODO_WANT);
}

/* One that may fail. OP_RESULT tells. */
INLINE struct step *plan_attempt(struct here *here, u32 op, u32 kind, u64 address, u32 flags)
{
	here->thread->wanted_op = op;
	here->thread->wanted_sp = here->thread->step.entry_sp;
	return plan(here, TYPE_ACQUIRE, kind, address, flags,
		    TODO_SITE | TODO_WANT | (flags & FLAG_TRY ? 0 : TODO_ORDER));
}

INLINE void on_mutex_lock(struct here *here, u32 op, u64 address)
{
	struct mutex_state mutex;
	struct step *step;

	if (inside_gil(here, address) || adopt_gil(here, address - GIL_MUTEX))
		return;
	if (read_user(&mutex, sizeof(mutex), address))
		mutex.kind = 0; /* in a page that nothing has touched yet, so all zeroes */
	mutex.kind &= MUTEX_TYPE;
	if (mutex.owner == here->thread->ns_tid && (mutex.kind == MUTEX_RECURSIVE || mutex.kind == MUTEX_ERRORCHECK))
		return;
	if (op == OP_MUTEX_LOCK)
		step = plan_acquire(here, KIND_MUTEX, address, 0);
	else
		step = plan_attempt(here, op, KIND_MUTEX, address, FLAG_TRY);
	step->request.recursive = mutex.kind == MUTEX_RECURSIVE;
	identify(here, &step->request, known_lock(here, address));
}

INLINE void on_mutex_unlock(struct here *here, u64 address)
{
	struct hold *hold;
	struct mutex_state mutex;

	if (inside_gil(here, address)) {
		on_gil_unlock(here, address);
		return;
	}
	hold = find_hold(here->thread, address);
	if (hold && !hold->recursive) {
		release(here, hold, address, KIND_MUTEX, 0);
		return;
	}
	read_user(&mutex, sizeof(mutex), address);
	mutex.kind &= MUTEX_TYPE;
	if (mutex.owner == here->thread->ns_tid) {
		if (mutex.kind != MUTEX_RECURSIVE || mutex.count <= 1)
			release(here, hold, address, KIND_MUTEX, 0);
	} else if (mutex.owner && mutex.kind != MUTEX_RECURSIVE && mutex.kind != MUTEX_ERRORCHECK) {
		/* glibc lets any thread unlock a plain mutex. */
		emit(here, TYPE_RELEASE, KIND_MUTEX, tagged(address, known_lock(here, address)), FLAG_SIGNAL);
		here->target->handovers++;
	}
}

/*
 * A condition wait unlocks and locks its mutex without passing the public functions. It returns with
 * the mutex, and starts to take it back when its futex wait ends.
 */
INLINE void on_cond_wait(struct here *here, u64 cond, u64 address)
{
	struct thread *thread = here->thread;
	struct hold *hold;
	struct step *step;

	if (inside_gil(here, address) || adopt_gil(here, address - GIL_MUTEX))
		return;
	hold = find_hold(thread, address);
	step = plan(here, TYPE_ACQUIRE, KIND_MUTEX, address, FLAG_PENDING | FLAG_CONDITION,
		    TODO_SITE | TODO_ORDER | TODO_WANT);
	step->request.recursive = 1; /* as far as we know */
	identify(here, &step->request, known_lock(here, address));
	release(here, hold, address, KIND_MUTEX, FLAG_CONDITION);
	thread->wanted_sp = 0;
	thread->cond = cond;
	thread->relocking = 0;
}

INLINE void start_relock(struct here *here)
{
	struct thread *thread = here->thread;

	thread->relocking = 1;
	thread->wanted.since = here->now;
	emit_for(here, thread->tid, TYPE_ACQUIRE, KIND_MUTEX, thread->wanted.lock, thread->wanted.site, 0,
		 thread->wanted.flags);
}

/* At the thread's next probe, its condition wait has returned, with or without a futex wait. */
INLINE void finish_relock(struct here *here)
{
	struct thread *thread = here->thread;

	if (!thread->cond)
		return;
	if (!thread->relocking)
		start_relock(here);
	thread->cond = 0;
	push_hold(here, &thread->wanted);
}

INLINE void on_rwlock(struct here *here, u32 op, u64 address)
{
	u32 shared = op == OP_RW_READ || op == OP_RW_TRY_READ ? FLAG_SHARED : 0;
	struct step *step;

	/* Its writer gets EDEADLK. */
	if (user32(address + 24) == here->thread->ns_tid)
		return;
	if (op == OP_RW_READ || op == OP_RW_WRITE)
		step = plan_acquire(here, KIND_RWLOCK, address, shared);
	else
		step = plan_attempt(here, op, KIND_RWLOCK, address, shared | FLAG_TRY);
	identify(here, &step->request, known_lock(here, address));
}
